"""Logged requests against the code behind vLLM's chat and completions endpoints. No engine is started."""

import asyncio
import copy
import json

import pytest
from transformers import LlamaConfig

from ddtree.experiments.data import Encoder
from ddtree.prompts import encode
from tests.cli import write_jsonl
from tests.experiments.data.chat import AGENT, PLAIN, VOCAB, make_tokenizer
from tests.experiments.data.common import assistant, load, user

vllm = pytest.importorskip("vllm", reason="needs vLLM: run `make test-vllm`")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CONTEXT = 2048
# This shows every field that a template is given, in its order.
ECHO = """\
{{ tools | tojson }}{{ documents | tojson }}
{{ [enable_thinking, reasoning_effort, style] | map('string') | list }}
{{ add_generation_prompt }}{{ messages | tojson }}"""
UNUSED = "{% if false %}BODY{% endif %}" + ECHO
TEMPLATES = {
    "plain": PLAIN,
    "agent": AGENT,
    "echo": ECHO,
    **{
        name: UNUSED.replace("BODY", body)
        for name, body in {
            "knows developer": "{{ 'developer' }}",
            "loop": "{% for m in messages %}{% for p in m['content'] | list %}{% endfor %}{% endfor %}",
            "copied": "{% set a = messages[1:] %}{% set n = namespace(b=a) %}"
            "{% for m in n.b %}{% for p in m.content %}{% endfor %}{% endfor %}",
            "named content": "{% for p in content %}{% endfor %}",
            "keyword": "{% macro f(x) %}{% for p in x %}{% endfor %}{% endmacro %}"
            "{% for m in messages %}{{ f(x=m.content) }}{% endfor %}",
            "loop that vLLM misses": "{% for m in messages %}{% set c = m.content %}"
            "{% for p in c %}{% endfor %}{% endfor %}",
            "other macro": "{% macro f(content) %}{% for p in content %}{% endfor %}{% endmacro %}",
        }.items()
    },
}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def called(arguments):
    call = {"type": "function", "index": 0, "id": "c1", "function": {"name": "add", "arguments": arguments}}
    return [user("Add"), said("assistant", None, tool_calls=[call]), said("tool", "3", tool_call_id="c1")]


SCHEMA = {"type": "object", "properties": {"y": {"type": "integer", "default": None}, "x": {}}}
TOOLS = [
    {"function": {"parameters": SCHEMA, "strict": True, "name": "add", "description": "Adds", "owner": "me"}},
    {"type": "function", "defer_loading": True, "function": {"name": "now"}, "cache_control": {}},
]
HEADER = "x-anthropic-billing-header: cch=1"
MESSAGES = {
    "user": [user(" é 天\n")],
    "developer": [said("developer", "Be brief", name="boss"), user("Hi")],
    "system and developer": [said("system", parts("A", "", "B")), said("developer", "C"), user("Hi")],
    "late developer": [user("Hi"), assistant("Yes"), said("developer", "Stop"), user("Go")],
    "two systems": [said("system", "A"), said("system", "B"), user("Hi")],
    "billing header": [said("system", parts(HEADER, f"{HEADER}\nBe brief")), user("Hi")],
    "parts": [user(parts("a", "", "b"))],
    "refusal": [user("a"), said("assistant", None, refusal="No"), user("b")],
    "refusal part": [user("a"), assistant([{"type": "refusal", "refusal": "No"}]), user("b")],
    "reasoning": [user("a"), said("assistant", "b", reasoning="r", tool_calls=[]), user("c")],
    "reasoning_content": [user("a"), said("assistant", "", reasoning_content="r"), user("c")],
    "unknown keys": [said("user", "a", name="Ann", task="query", weight=1, reasoning="r", tool_call_id="c")],
    "call": called('{"y": 2, "x": "é"}'),
    "call without arguments": called(""),
    "call with broken arguments": called('{"x": '),
    "call with a list": called("[1]"),
    "result in parts": [*called("{}")[:2], said("tool", parts("1", "", "2"), tool_call_id="c1", name="add")],
    "tool reference": [
        *called("{}")[:2],
        said("tool", [{"type": "tool_reference", "name": "now"}], tool_call_id="c1"),
    ],
    "function role": [user("a"), assistant("b"), said("function", "3", name="add")],
}
HI = {"messages": [user("Hi")]}
PREFILLED = {"messages": [user("Hi"), assistant("Well")], "add_generation_prompt": False}
CHATS = {
    **{name: {"messages": messages} for name, messages in MESSAGES.items()},
    "tools": HI | {"tools": TOOLS},
    "tools not chosen": HI | {"tools": TOOLS, "tool_choice": "none"},
    "no tools": HI | {"tools": []},
    "arguments": HI | {"chat_template_kwargs": {"enable_thinking": False, "style": "auto"}},
    "no effort": HI | {"reasoning_effort": "none"},
    "effort": HI | {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}},
    "documents": HI | {"documents": [{"title": "T", "text": "D"}]},
    "special tokens": HI | {"add_special_tokens": True},
    "no generation prompt": PREFILLED,
    "continued": PREFILLED | {"continue_final_message": True},
    "cut": HI | {"truncate_prompt_tokens": 5},
    "cut right": HI | {"truncate_prompt_tokens": 5, "truncation_side": "right"},
}
COMPLETIONS = [
    {"prompt": "<start>user\nHi<end>"},
    {"prompt": "Once", "add_special_tokens": False},
    {"prompt": ["One", "Two"]},
    {"prompt": [5, 6]},
    {"prompt": [[5, 6], [7]]},
    {"prompt": "Once upon a time", "truncate_prompt_tokens": 4},
    {"prompt": "Once upon a time", "truncate_prompt_tokens": 4, "truncation_side": "left"},
    {"prompt": "a" * CONTEXT + "b", "truncate_prompt_tokens": -1, "max_tokens": 48},
]


class Endpoints:
    def __init__(self, folder):
        from vllm.config import ModelConfig, VllmConfig
        from vllm.renderers import renderer_from_config

        config = LlamaConfig(vocab_size=VOCAB, max_position_embeddings=CONTEXT, num_hidden_layers=1)
        config.architectures = ["LlamaForCausalLM"]
        config.save_pretrained(folder)
        make_tokenizer(PLAIN).save_pretrained(folder)
        self.model_config = ModelConfig(str(folder), dtype="float32")
        self.renderer = renderer_from_config(VllmConfig(model_config=self.model_config))

    def server(self, template):
        from vllm.renderers.online_renderer import OnlineRenderer

        return OnlineRenderer(
            self.model_config,
            self.renderer,
            request_logger=None,
            chat_template=template,
            chat_template_content_format="auto",
            enable_auto_tools=True,
            tool_parser="hermes",
        )

    def chat(self, template, body):
        """The prompt's token ids, or None if the template refuses it."""
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
        from vllm.exceptions import VLLMValidationError

        request = ChatCompletionRequest(**copy.deepcopy(body))
        try:
            _, (prompt,) = asyncio.run(self.server(template).render_chat(request))
        except VLLMValidationError:
            return None
        return prompt["prompt_token_ids"]

    def completions(self, body):
        from vllm.entrypoints.openai.completion.protocol import CompletionRequest

        prompts = asyncio.run(self.server(None).render_completion(CompletionRequest(**body)))
        return [prompt["prompt_token_ids"] for prompt in prompts]


@pytest.fixture(scope="module")
def endpoints(tmp_path_factory):
    return Endpoints(tmp_path_factory.mktemp("target"))


def from_log(folder, tokenizer, url, body):
    examples = load(write_jsonl(folder / "log.jsonl", [{"url": url, "body": body}]), row_settings=True)
    return [Encoder(tokenizer, {}, VOCAB, CONTEXT).request(example).ids for example in examples]


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_logs_and_the_api_get_the_chat_endpoints_tokens(endpoints, tmp_path, template):
    tokenizer = make_tokenizer(template)
    refused = []
    for name, body in CHATS.items():
        untouched = json.dumps(body)
        expected = endpoints.chat(template, body)
        if expected is None:
            refused.append(name)
            with pytest.raises(ValueError, match="chat template refuses"):
                from_log(tmp_path, tokenizer, "/v1/chat/completions", body)
            continue
        (found,) = from_log(tmp_path, tokenizer, "/v1/chat/completions", body)
        assert tokenizer.decode(found) == tokenizer.decode(expected) and found == expected, name
        if body.keys() <= {"messages", "tools"}:
            assert encode(body["messages"], tokenizer, tools=body.get("tools")) == expected, name
        assert json.dumps(body) == untouched
    assert set(refused) <= {"two systems", "continued"}


@pytest.mark.parametrize("body", COMPLETIONS)
def test_logs_get_the_completions_endpoints_tokens(endpoints, tmp_path, body):
    found = from_log(tmp_path, make_tokenizer(PLAIN), "/v1/completions", body)
    assert found == endpoints.completions(body)
