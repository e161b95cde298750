"""Logs of servers and proxies that have no dialect of their own are read right, or the trouble is named."""

import json

import pytest

from ddtree import DDTreeError
from ddtree.recordings.splits import field_labels
from tests.cli import write_jsonl
from tests.experiments.data.common import assistant, load, user
from tests.experiments.data.test_dialects import GOOD, HI, chunk, decode, read, stream  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
# ruff: noqa: F811

PARTS = {"role": "model", "parts": [{"text": "Hm", "thought": True}, {"text": "Ye"}]}
CUT_REPLIES = {
    "ollama": ({"message": assistant("Ye") | {"thinking": "Hm"}, "done_reason": "length"}, "Hm</think>Ye"),
    "gemini": ({"candidates": [{"content": PARTS, "finishReason": "MAX_TOKENS"}]}, "Hm</think>Ye"),
    "bedrock": (
        {"output": {"message": assistant([{"text": "Ye"}])}, "stopReason": "max_tokens"},
        "</think>Ye",
    ),
    "an ending that is repeated": (stream(chunk("length", content="Ye"), chunk("length")), "</think>Ye"),
}


@pytest.mark.parametrize(("reply", "written"), CUT_REPLIES.values(), ids=CUT_REPLIES)
def test_a_reply_keeps_its_reasoning_and_its_cut(read, reply, written):
    for form in (reply, reply if isinstance(reply, str) else json.dumps(reply)):
        (request,) = read(HI | {"response": form}, answers="logged")
        assert decode(request.answer) == written


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "Hi", "output": "Y", "finish_reason": {"type": "abort"}}, "`finish_reason` is abort"),
        ({"request": HI, "output": "Timeout", "status": "FAILURE"}, "`status` is failure"),
        ({"request": HI, "response": "Bad Gateway", "statusCode": 502}, "`statusCode` is 502"),
        (HI | {"output": "", "answer": "42"}, "the logged answer is empty"),
        (HI | {"response": "ChatCompletion(id='1', choices=[])"}, "no whole answer"),
        (HI | {"response": '{"response": "Y", "done_reason": "stop"}'}, "no whole answer"),
        (
            HI | {"response": stream(chunk(content="a"))[:-8] + '{"cho\n' + stream(chunk("stop"))},
            "ends before",
        ),
        ({"url": "/v1/embeddings", "body": {"model": "m", "input": "A page"}}, "generates no text"),
        ({"url": "/v1/messages/count_tokens?beta=true", "body": HI}, "generates no text"),
    ],
)
def test_what_no_model_wrote_is_left_out(read, row, cause):
    with pytest.warns(UserWarning, match=f"line 2: the row is left out, since .*{cause}"):
        assert len(read(GOOD, row, answers="logged")) == 1


def test_a_right_answer_beside_the_models_text_draws_a_warning(read):
    with pytest.warns(UserWarning, match="`answer` is scored, and not `generated_text`"):
        read({"question": "Hi", "generated_text": "It is 42", "answer": "42"}, answers="logged")


def test_ollamas_options_are_used_or_named_and_its_images_refused(read):
    with pytest.warns(UserWarning, match="the rows' options.num_ctx are not used"):
        (request,) = read(HI | {"options": {"temperature": 0.5, "num_ctx": 9}}, row_settings=True)
    assert request.sampling == {"temperature": 0.5}
    with pytest.raises(DDTreeError, match="must be text, not `images`"):
        read({"messages": [user("What is this?") | {"images": ["aGk="]}]})


def test_bedrocks_system_and_langfuses_input_are_chat_messages(read, tmp_path):
    (request,) = read({"system": [{"text": "Be brief"}], "messages": [user([{"text": "Hi"}])]})
    assert "system\nBe brief" in decode(request.ids)
    messages = [user("Hi"), assistant("Yes") | {"reasoning_content": "Hm"}, user("More")]
    assert load(write_jsonl(tmp_path / "b.jsonl", [{"model": "m", "input": messages}]))[0].prompt == messages


def test_a_salt_counts_wherever_the_log_keeps_it(tmp_path):
    salt = {"cache_salt": "s"}
    holders = [
        {"extra_body": json.dumps(salt)},
        {"model_parameters": {"extra_body": salt}},
        {"cache_salt": ""},
    ]
    with pytest.warns(UserWarning, match="model_parameters"):
        examples = load(write_jsonl(tmp_path / "a.jsonl", [HI | holder for holder in holders]))
    assert [example.is_salted for example in examples] == [True, True, False]


@pytest.mark.parametrize("has_reply", [True, False])
def test_a_turn_is_scored_once_in_either_order_of_the_rows(read, has_reply):
    messages = [user("a"), assistant("b"), user("c"), assistant("d")]
    replied = [HI | {"messages": messages[:end], "response": messages[end]} for end in (1, 3)]
    rows = replied if has_reply else [HI | {"messages": messages[:end]} for end in (2, 4)]
    assert len(read(*rows, answers="logged", turns=None)) == 2
    assert len(read(*rows[::-1], answers="logged")) == 2
    with pytest.warns(UserWarning, match="line 2: .*put the oldest requests first"):
        assert len(read(*rows[::-1], answers="logged", turns=None)) == 2


@pytest.mark.parametrize("text", ["Ask Dr Lee about my biopsy", "call 555-0134"])
def test_a_sentence_under_a_categorys_name_splits_no_report(text):
    rows = [{"subject": subject, "topic": subject[0]} for subject in (text, text, "Number Theory")]
    assert list(field_labels(rows, None)[0]) == ["topic"]
