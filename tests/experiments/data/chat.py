"""A tokenizer that keeps every byte, and chat templates in the styles that real ones have."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

SPECIAL = ["<bos>", "<start>", "<end>"]
VOCAB = 256 + len(SPECIAL)

# It prints only strings, knows no tools, and passes any role through.
PLAIN = """\
{% for message in messages %}<start>{{ message['role'] + '\\n' + message['content'] }}<end>
{% endfor %}{% if add_generation_prompt %}<start>assistant
{% endif %}"""

# It reads parts in a macro, wants one system message first, and keeps only the last turn's reasoning.
AGENT = """\
{%- macro text_of(body) %}
    {%- if body is string %}{{ body }}{% else %}{% for part in body %}{{ part.text }}{% endfor %}{% endif %}
{%- endmacro %}
{%- for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{%- for turn in messages %}
    {%- if turn.role == 'system' and not loop.first %}{{ raise_exception('system comes first') }}{% endif %}
    {%- if turn.role in ('system', 'user', 'assistant', 'tool') %}
        {{- '<start>' + turn.role + '\\n' }}
        {%- if turn.role == 'assistant' and loop.last %}<think>{{ turn.reasoning_content }}</think>{% endif %}
        {{- text_of(turn.content) }}
        {%- for call in turn.tool_calls or [] %}
            {{- '[' + call.function.name }}
            {%- for name, value in call.function.arguments | items %} {{ name }}={{ value }}{% endfor %}]
        {%- endfor %}
        {{- '<end>\\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<start>assistant\\n<think>' }}{% if enable_thinking is false %}</think>{% endif %}
{%- endif %}"""


def make_tokenizer(template):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(SPECIAL + alphabet)}, []))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=template, bos_token="<bos>", eos_token="<end>"
    )


def byte_fallback_tokenizer():
    """As Llama 2's: a word holds the space before it, which is dropped at the start of a text."""
    vocabulary = {"▁a": 0, "<0xC3>": 1, "<0xA9>": 2, "<0xFF>": 3}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)
