"""Requests with a grammar or a thinking budget, on a target with a reasoning parser."""

import re
import string
from itertools import product

import pytest
import transformers as tf
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

from tests import tiny
from tests.serving.harness import BUDGET, Served, greedy, vllm

VOCAB, DEPTH, ANSWER = 288, 4, 12
CLASSES = [string.digits, string.ascii_lowercase, string.ascii_uppercase]
PATTERN = "([0-9][a-z][A-Z])+"  # Its mask differs from one position to the next.


def save_tokenizer(folder, words):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(BPE({piece: i for i, piece in enumerate(["<pad>", "<end>", *alphabet])}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_tokens(words)
    template = "{{ messages[-1].content }}:"
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=template)
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.fixture(scope="module", params=[True, False], ids=["async", "sync"])
def served(request, models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("grammars")
    model = tiny.save_target(folder / "target", "qwen3", vocab_size=VOCAB)
    save_tokenizer(folder / "target", ["<think>", "</think>", "<tool_call>", "</tool_call>"])
    drafter = tiny.save_drafter(folder / "drafter", tiny.drafter_config(vocab_size=VOCAB))
    settings = dict(reasoning_parser="qwen3", async_scheduling=request.param)
    sizes = dict(
        num_speculative_tokens_per_batch_size=[(1, 1, BUDGET), (2, 4, DEPTH)],
        speculator_options=dict(size="auto"),
    )
    speculation = sizes | dict(model=str(drafter), enable_adaptive_verification=True)
    arguments = models.arguments("dense", speculation=speculation, **settings)
    llm = vllm.LLM(**arguments | dict(model=str(folder / "target")))
    yield Served(llm, folder / "target", model, drafter)
    llm.llm_engine.engine_core.shutdown()


def answer(served, start, thinking):
    """Check a request that reasons for `thinking` tokens, or not at all, and return its rounds."""
    encode = served.llm.get_tokenizer().encode
    allowed = encode("".join(CLASSES))
    prompt = encode(f"{start}</think>" if thinking is None else f"{start}<think>")
    choices = [] if thinking is None else [allowed] * thinking + [encode("</think>")]
    choices += [encode(CLASSES[place % 3]) for place in range(ANSWER)]
    text = list(prompt)
    for tokens in choices:
        text.append(tokens[served.logprobs(text)[-1, tokens].argmax()])

    served.expect([text])
    grammar = vllm.sampling_params.StructuredOutputsParams(regex=PATTERN)
    keys = dict(structured_outputs=grammar, allowed_token_ids=allowed, thinking_token_budget=thinking)
    (output,) = served.generate([prompt], greedy(len(choices), logprobs=None, **keys))
    assert prompt + list(output.outputs[0].token_ids) == text
    answer_start = len(text) - ANSWER - 1  # the position of the marker that ends reasoning
    reasoning = [r for r in served.rounds if r.context < answer_start]
    return reasoning, served.rounds[len(reasoning) :]


def test_reasoning_keeps_its_tree_and_may_end_anywhere_in_one(served):
    end, places = served.llm.get_tokenizer().encode("</think>")[0], set()
    for thinking in range(5, 10):
        reasoning, answering = answer(served, "Go", thinking)
        assert any(r.branched for r in reasoning)
        assert any(len(r.path) > 1 for r in answering) and not any(r.branched for r in answering)
        last = reasoning[-1]
        if end in last.tokens:
            places.add(last.parent[last.tokens.index(end) + 1] == last.tokens.index(end))
    assert places == {True, False}  # The marker was drafted on the leading chain, and beside it.


def test_once_masks_apply_a_chain_costs_only_its_own_rows(served):
    _, answering = answer(served, "Hi", None)
    assert len(answering) > 2
    for done in answering:
        assert len(done.tokens) <= DEPTH < BUDGET
        assert done.parent == list(range(-1, len(done.tokens)))


def test_masks_follow_the_rows_that_each_request_gets(served):
    """Only the device knows them. A mask for a node that was left out would fall on the next request."""
    encode = served.llm.get_tokenizer().encode
    texts = [served.greedy(encode("Go"), ANSWER), encode("Hi</think>"), encode("Ho</think>")]
    for text, position in product(texts[1:], range(ANSWER)):
        allowed = encode(CLASSES[position % 3])
        text.append(allowed[served.logprobs(text)[-1, allowed].argmax()])
    served.expect(texts)
    served.vary_the_doubt()
    grammar = vllm.sampling_params.StructuredOutputsParams(regex=PATTERN)
    params = [greedy(ANSWER), *[greedy(ANSWER, logprobs=None, structured_outputs=grammar)] * 2]
    outputs = served.generate([text[:-ANSWER] for text in texts], params)
    served.llm.collective_rpc(lambda worker: worker.probe.doubt.zero_())
    assert [o.prompt_token_ids + list(o.outputs[0].token_ids) for o in outputs] == texts
    steps = [sizes for sizes in served.sizes_by_step() if len(sizes) == 3]  # The tree is last.
    assert any(min(chains) < DEPTH < tree for *chains, tree in steps), steps


def test_only_the_verified_rows_masks_are_sent(served, monkeypatch):
    """One request decodes while the other's prompt ends, so their rows differ."""
    make_masks, sent = served.scheduler.get_grammar_bitmask, []

    def watched(step):
        if masks := make_masks(step):
            drafts = step.scheduled_spec_decode_tokens
            rows = [len(drafts.get(name, ())) + 1 for name in masks.structured_output_request_ids]
            sent.append((rows, len(masks.grammar_bitmask)))
        return masks

    monkeypatch.setattr(served.scheduler, "get_grammar_bitmask", watched)
    tokenizer = served.llm.get_tokenizer()
    grammar = vllm.sampling_params.StructuredOutputsParams(regex=PATTERN)
    prompts = [tokenizer.encode(text) for text in ("Hi</think>", "A long way to go" * 3 + "</think>")]
    outputs = served.generate(prompts, greedy(ANSWER, logprobs=None, structured_outputs=grammar))
    assert all(re.fullmatch(PATTERN, output.outputs[0].text) for output in outputs)
    assert all(masks == sum(rows) for rows, masks in sent)
    assert any(len(set(rows)) > 1 for rows, _ in sent) and max(max(rows) for rows, _ in sent) <= BUDGET


def test_the_log_names_the_first_fall_back_and_the_others_are_counted(served, logged):
    served.runner.fallbacks["grammar"] = served.scheduler.tally.fallbacks["grammar"] = 0
    answer(served, "A", None)
    answer(served, "B", 2)
    served.generate([[5, 6]], greedy(2, presence_penalty=1.0))
    (warning,) = (line for line in logged if "gets a chain" in line)
    assert "a grammar" in warning and served.scheduler.tally.fallbacks["grammar"] == 2
