"""Logs of each API: no key and no answer is misread in silence. tests/serving compares tokens with vLLM's."""

import json

import pytest

from ddtree import DDTreeError, SamplingParams
from ddtree.experiments.data import Encoder
from ddtree.recordings.splits import field_labels
from tests.cli import write_jsonl
from tests.experiments.data.chat import AGENT, VOCAB, make_tokenizer
from tests.experiments.data.common import assistant, load, user

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TOKENIZER = make_tokenizer(AGENT)
decode = TOKENIZER.decode
HI = {"model": "m", "messages": [user("Hi")]}
GOOD = HI | {"response": "Yes"}
SCHEMA = {"type": "object", "properties": {"x": {"type": "integer"}}}
CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"x": 1}'}}
SAID = assistant("Yes") | {"reasoning": "Hm", "tool_calls": [CALL]}
BLOCKS = [
    {"type": "thinking", "thinking": "Hm", "signature": "s"},
    {"type": "text", "text": "Yes"},
    {"type": "tool_use", "id": "1", "name": "add", "input": {"x": 1}},
]
ITEMS = [
    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Yes"}]},
    {"type": "function_call", "call_id": "1", "name": "add", "arguments": '{"x": 1}'},
]


@pytest.fixture
def read(tmp_path):
    def read(*rows, **options):
        examples = load(write_jsonl(tmp_path / "a.jsonl", rows), **options)
        return [each for example in examples for each in Encoder(TOKENIZER, {}, VOCAB, 900).requests(example)]

    return read


def test_one_conversation_in_each_api_gives_one_prompt_and_the_same_settings(read):
    chat = {
        "messages": [{"role": "system", "content": "S"}, user("Hi"), SAID, {"role": "tool", "content": "3"}],
        "tools": [{"type": "function", "function": {"name": "add", "parameters": SCHEMA}}],
        "max_tokens": 9,
        "stop": ["x"],
        "reasoning_effort": "none",
    }
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "3"}]}
    anthropic = {
        "system": [{"type": "text", "text": "S", "cache_control": {"type": "ephemeral", "ttl": "1h"}}],
        "messages": [user("Hi"), assistant(BLOCKS), user([result])],
        "tools": [{"name": "add", "input_schema": SCHEMA}],
        "tool_choice": {"type": "auto"},
        "max_tokens": 9,
        "stop_sequences": ["x"],
        "thinking": {"type": "disabled"},
    }
    responses = {
        "instructions": "S",
        "input": [user("Hi"), *ITEMS, {"type": "function_call_output", "call_id": "1", "output": "3"}],
        "tools": [{"type": "function", "name": "add", "parameters": SCHEMA}],
        "text": {"format": {"type": "text"}},
        "max_output_tokens": 9,
        "stop": ["x"],
        "reasoning": {"effort": "none", "summary": "auto"},
    }
    requests = read(chat, anthropic, {"request": json.dumps(responses)}, row_settings=True)
    assert [request.dialect for request in requests] == ["chat", "anthropic", "responses"]
    assert len({decode(request.ids).removeprefix("<bos>") for request in requests}) == 1
    assert decode(requests[0].ids).endswith(
        "[add x=1]<end>\n<start>tool\n3<end>\n<start>assistant\n<think></think>"
    )
    assert all(request.sampling == {"max_tokens": 9, "stop": ["x"]} for request in requests)


@pytest.mark.parametrize(
    ("row", "named"),
    [
        (HI | {"a_knob_of_tomorrow": 2, "stream": True, "user": "u", "category": "c"}, "a_knob_of_tomorrow"),
        ({"request": {"prompt": [5], "echo": True}, "latency": 3}, "echo"),
        ({"prompt": "Hi", "skip_special_tokens": False, "score": 3}, "skip_special_tokens"),
        ({"prompt": "Hi", "options": None, "config": {"decoding": {"topP": 0.5}}}, "config"),
        ({"prompt": "Hi", "generationConfig": {"candidateCount": 2}}, "generationConfig.candidateCount"),
        ({"request": HI, "proxy": {"tools": [CALL]}}, "proxy"),
        ({"prompt": "Hi", "attempts": [{"temperature": 0.5}]}, "attempts"),
        ({"prompt": "Hi", "options": {"temperature": 0.5, "mirostat": 1}}, "options.mirostat"),
        (HI | {"thinking": {"type": "enabled", "budget_tokens": 2000}}, "thinking.budget_tokens"),
        (HI | {"stop_sequences": ["x"], "tool_choice": {"type": "any"}}, "tool_choice.type"),
        ({"model": "m", "input": "Hi", "text": {"format": {"type": "json_object"}}}, "text.format"),
    ],
)
def test_a_key_that_is_not_used_is_named_and_no_other(read, row, named):
    with pytest.warns(UserWarning, match=f"^the rows' {named} are not used; ddtree has no such") as caught:
        read(row, row, row_settings=True)
    assert len(caught) == 1


def test_settings_under_geminis_names_are_used(read):
    config = {"temperature": 0.5, "maxOutputTokens": 7, "topK": 3, "stopSequences": ["x"]}
    row = {"contents": [{"role": "user", "parts": [{"text": "Hi"}]}], "generationConfig": config}
    (request,) = read(row, row_settings=True)
    assert request.params(SamplingParams()) == SamplingParams(7, 0.5, top_k=3, stop=["x"])


def stream(*events):
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"


def chunk(finish_reason=None, **delta):
    return {"id": "chatcmpl-1", "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def block(index, start, *deltas):
    added = [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
    return [{"type": "content_block_start", "index": index, "content_block": start}, *added]


CHUNKS = [
    chunk(role="assistant", content="", reasoning="H"),
    chunk(reasoning="m"),
    chunk(
        content="Yes", tool_calls=[{"index": 0, "id": "1", "function": {"name": "add", "arguments": '{"x'}}]
    ),
    chunk("tool_calls", tool_calls=[{"index": 0, "function": {"arguments": '": 1}'}}]),
    {"choices": [], "usage": {"total_tokens": 9}},
]
EVENTS = [
    {"type": "message_start", "message": {"role": "assistant", "content": []}},
    *block(0, {"type": "thinking", "thinking": ""}, {"type": "thinking_delta", "thinking": "Hm"}),
    *block(1, {"type": "text", "text": ""}, *({"type": "text_delta", "text": text} for text in ("Y", "es"))),
    *block(2, BLOCKS[2] | {"input": {}}, {"type": "input_json_delta", "partial_json": '{"x": 1}'}),
    {"type": "message_delta", "delta": {"stop_reason": "tool_use", "stop_sequence": None}},
]
RESPONSE = {"id": "resp_1", "status": "completed", "error": None, "output": ITEMS}
REPLIES = {
    "chat stream": stream(*CHUNKS),
    "chunks": CHUNKS,
    "anthropic": {"type": "message", "role": "assistant", "content": BLOCKS, "stop_reason": "tool_use"},
    "anthropic stream": "event: message_start\n" + stream(*EVENTS),
    "responses": json.dumps(RESPONSE),
    "responses stream": stream(
        {"type": "response.created"}, {"type": "response.completed", "response": RESPONSE}
    ),
    "stream in a body": {"status_code": 200, "body": stream(*CHUNKS)},
}


@pytest.mark.parametrize("reply", REPLIES.values(), ids=REPLIES)
def test_a_reply_in_any_api_is_the_models_own_text(read, reply):
    (request,) = read({"request": HI, "response": reply}, answers="logged")
    assert decode(request.answer) == "Hm</think>Yes[add x=1]<end>"


@pytest.mark.parametrize(
    ("more", "written"),
    [
        ({"response": {"role": "assistant", "content": BLOCKS[:1], "stop_reason": "max_tokens"}}, "Hm"),
        ({"response": RESPONSE | {"status": "incomplete", "output": ITEMS[:2]}}, "Hm</think>Yes"),
        ({"messages": [user("Hi"), assistant("Yes")], "finish_reason": "length"}, "</think>Yes"),
    ],
)
def test_an_answer_that_was_cut_gets_no_ending(read, more, written):
    assert decode(read(HI | more, answers="logged")[0].answer) == written


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (HI | {"response": stream(*CHUNKS[:2])}, "its stream ends before"),
        (HI | {"response": stream(*CHUNKS)[:150]}, "its stream ends before"),
        (HI | {"response": stream(*EVENTS[:-1])}, "its stream ends before"),
        (HI | {"response": stream({"type": "response.output_text.delta", "delta": "Y"})}, "whole answer"),
        (HI | {"response": '{"id": "chatcmpl-1", "object": "chat.comp'}, "JSON that is cut short"),
        (HI | {"response": "", "answer": "42"}, "the logged answer is empty"),
        (HI | {"response": None, "answer": "42"}, "the logged answer is empty"),
        ({"messages": [user("Hi"), assistant("")]}, "the logged answer is empty"),
        (
            HI | {"response": {"choices": [{"text": "Y", "finish_reason": "abort"}]}},
            "`finish_reason` is abort",
        ),
        (HI | {"response": '{"error": {"message": "busy"}}'}, "it logs an `error`"),
        (HI | {"response": "Bad Gateway", "status": 502}, "`status` is 502"),
        ({"input": "More", "previous_response_id": "resp_1", "response": "Yes"}, "`previous_response_id`"),
        ({"input": [{"type": "item_reference", "id": "1"}], "response": "Yes"}, "`item_reference`"),
    ],
)
def test_a_row_without_the_models_own_text_is_named_and_left_out(read, row, cause):
    with pytest.warns(UserWarning, match=f"a.jsonl, line 2: the row is left out, since .*{cause}"):
        assert len(read(GOOD, row, answers="logged")) == 1
    with pytest.warns(UserWarning), pytest.raises(DDTreeError, match="no prompts that can be used"):
        read(row, answers="logged")


def test_a_prefill_belongs_to_the_prompt_and_a_copy_of_the_reply_does_not(read):
    prefilled = HI | {"messages": [user("Hi"), assistant("Well,")], "response": " yes"}
    switches = {"continue_final_message": True, "add_generation_prompt": False}
    copied = prefilled | {"response": "Well,"}
    continued, closed, plain = read(prefilled | switches, prefilled, copied, answers="logged")
    assert decode(continued.ids).endswith("Well,") and decode(continued.answer) == " yes"
    assert "Well," in decode(closed.ids) and decode(closed.answer) == " yes<end>"
    assert "Well," not in decode(plain.ids) and decode(plain.answer) == "</think>Well,<end>"


@pytest.mark.parametrize("mask", [{"loss_mask": [0, 0, 1, 1, 0, 1]}, {"labels": [-100, -100, 7, 8, -100, 4]}])
def test_a_mask_parts_the_prompt_from_the_answers(read, mask):
    row = {"input_ids": [5, 6, 7, 8, 9, 4], **mask}
    requests = read(row, answers="logged", turns=None)
    assert [(each.ids, each.answer) for each in requests] == [([5, 6], [7, 8]), ([5, 6, 7, 8, 9], [4])]
    assert read(row)[0].ids == [5, 6, 7, 8, 9]
    with pytest.raises(DDTreeError, match="`loss_mask` must hold a 0 or a 1 for each of the 6 tokens"):
        read(row | {"loss_mask": [0, 1]})


def test_a_spreadsheets_true_and_an_object_on_the_machine_are_read(read, tmp_path):
    (tmp_path / "a.csv").write_text("prompt,ignore_eos\nHi,TRUE\nHo,FALSE\n")
    examples = load(tmp_path / "a.csv", row_settings=True)
    assert [example.settings.sampling["ignore_eos"] for example in examples] == [True, False]
    with pytest.warns(UserWarning, match="`system` is left out of the prompt"):
        with_machine, bare = read(HI | {"system": {"os": "Linux"}, "max_tokens": 5}, HI, row_settings=True)
    assert with_machine.ids == bare.ids


def test_only_categories_split_a_report_unless_a_field_is_named(read):
    rows = [
        {"prompt": "Hi", "category": f"c{n}", "meta": {"language": f"l{n}"}, "user": f"ann{n}@example.com"}
        | {"client_ip": f"192.0.2.{n}", "source": f"192.0.2.{n}", "name": f"Ann{n}", "bearer": f"abc{n}"}
        for n in (0, 0, 1, 1)
    ]
    fields = [request.fields for request in read(*rows)]
    assert field_labels(fields, None)[0] == {"category": "c0", "meta.language": "l0"}
    assert field_labels(fields, ["name"])[0] == {"name": "Ann0"}
    with pytest.raises(DDTreeError, match="no row of the prompts has a short field 'bearer'"):
        field_labels(fields, ["bearer"])


def test_a_row_knows_its_conversation_and_its_salt(tmp_path):
    later = HI | {"messages": [user("Hi"), assistant("Yes"), user("More")], "extra_body": {"cache_salt": "s"}}
    first, second, other = load(write_jsonl(tmp_path / "a.jsonl", [HI, later, {"prompt": "Bye"}]))
    assert first.conversation == second.conversation != other.conversation
    assert (first.is_salted, second.is_salted) == (False, True) and second.fields == {"model": "m"}
