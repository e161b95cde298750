"""Request logs: nested requests, their own settings, and their answers."""

import json

import pandas
import pytest

from ddtree import DDTreeError, SamplingParams
from ddtree.experiments.data import Encoder
from tests.cli import write_jsonl
from tests.experiments.data.chat import AGENT, PLAIN, VOCAB, make_tokenizer
from tests.experiments.data.common import assistant, load, user

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

HI = {"messages": [user("Hi")]}
TOOLS = [{"type": "function", "function": {"name": "add"}}]
CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"x": 1}'}}
SETTINGS = {"max_tokens": 5, "presence_penalty": 1.5, "chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture
def read(tmp_path):
    """read(*rows, **options) gives the requests, and a function that decodes tokens."""

    def read(*rows, template=AGENT, template_kwargs=None, **options):
        encoder = Encoder(make_tokenizer(template), template_kwargs or {}, VOCAB, 200)
        examples = load(write_jsonl(tmp_path / "a.jsonl", rows), **options)
        encoder.warn_of_rendered_text(examples)
        return [encoder.requests(example)[-1] for example in examples]

    return read


decode = make_tokenizer(PLAIN).decode


@pytest.mark.parametrize(
    ("row", "field"),
    [
        ({"request": HI | {"tools": TOOLS}}, "request"),
        ({"request": HI | {"tools": TOOLS}}, "request.messages"),
        ({"request": HI | {"tools": TOOLS}}, None),
        ({"request": {"body": json.dumps(HI | {"tools": TOOLS})}}, None),
        ({"call": {"sent": json.dumps(HI | {"tools": TOOLS})}}, "call.sent"),
        ({"request": HI | {"tools": TOOLS}, "response": {"text": "Yes"}}, None),
        ({"body": HI | {"tools": TOOLS}}, "messages"),
    ],
)
def test_a_nested_request_is_the_row(tmp_path, row, field):
    for rows in ([row], [row, row]):
        example = load(write_jsonl(tmp_path / "a.jsonl", rows), field=field)[-1]
        assert (example.prompt, example.tools) == ([user("Hi")], TOOLS)


def test_one_warning_names_the_settings_that_are_not_used(read):
    with pytest.warns(UserWarning) as caught:
        first, _ = read(HI | SETTINGS, HI | {"extra_body": {"top_k": 20}, "n": 1, "stop": None})
    (warning,) = caught
    assert "chat_template_kwargs, extra_body.top_k, max_tokens, presence_penalty are not" in str(
        warning.message
    )
    assert "data.row_settings=true" in str(warning.message)
    assert not first.sampling and decode(first.ids).endswith("<think>")


def test_a_rows_settings_replace_the_runs(read):
    more = {"max_completion_tokens": 7, "stop": "\n", "logit_bias": {"9": -5}, "temperature": 0}
    rows = HI | SETTINGS, {"body": HI | SETTINGS | more}, HI
    own, nested, bare = read(*rows, row_settings=True, template_kwargs={"enable_thinking": True})
    run = SamplingParams(max_tokens=99, temperature=0.7, seed=3)
    assert own.params(run) == SamplingParams(max_tokens=5, temperature=0.7, seed=3, presence_penalty=1.5)
    assert nested.params(run) == SamplingParams(
        7, 0, presence_penalty=1.5, seed=3, stop=["\n"], logit_bias={9: -5}
    )
    assert bare.params(run) == run
    assert decode(own.ids).endswith("<think></think>") and decode(bare.ids).endswith("<think>")


@pytest.mark.parametrize("method", ["to_csv", "to_parquet"])
def test_settings_survive_a_table_with_gaps(tmp_path, method):
    rows = [SETTINGS | {"prompt": "a", "stop": ["x"], "ignore_eos": True}, {"prompt": "b"}]
    file = tmp_path / method.replace("_", ".")
    getattr(pandas.DataFrame(rows), method)(file)
    own, bare = (example.settings for example in load(file, row_settings=True))
    assert own.sampling == {"max_tokens": 5, "presence_penalty": 1.5, "stop": ["x"], "ignore_eos": True}
    assert type(own.sampling["max_tokens"]) is int and own.encoding == {"enable_thinking": False}
    assert not bare.sampling and not bare.encoding


def test_settings_that_cannot_be_used_are_named(read):
    row = HI | {"response_format": {"type": "json_object"}, "n": 2, "tool_choice": "auto", "seed": 1}
    with pytest.warns(UserWarning, match="the rows' n, response_format are not used; ddtree has no such"):
        assert read(row, row_settings=True)[0].sampling == {"seed": 1}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"temperature": -1}, "temperature must be"),
        ({"max_tokens": "many"}, "max_tokens must be"),
        ({"max_tokens": "2.000"}, "max_tokens must be"),
        ({"stop": "['a' 'b']"}, "as NumPy prints it"),
        ({"ignore_eos": "no"}, "`ignore_eos` must be true or false"),
        ({"logit_bias": {"999": 1}}, "token 999"),
        ({"truncate_prompt_tokens": 0}, "`truncate_prompt_tokens` must be"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "can't set `chat_template`"),
        ({"chat_template_kwargs": {"enable_thinking": "no"}}, "`enable_thinking` must be true or false"),
    ],
)
def test_a_bad_setting_is_refused_with_its_line(read, settings, cause):
    with pytest.raises(DDTreeError, match=f"a.jsonl, line 2: .*{cause}"):
        read(HI, HI | settings, row_settings=True)


def test_a_completions_request_gets_no_template(read):
    requests = read({"url": "/v1/completions", "body": {"model": "m", "prompt": ["<start>a", "b"]}})
    assert [decode(request.ids) for request in requests] == ["<bos><start>a", "<bos>b"]


@pytest.mark.parametrize(
    "row", [{"model": "m", "prompt": "Once"}, {"text": "<start>user\nHi<end>"}, "Hi\nAnswer: "]
)
def test_text_that_may_be_rendered_already_draws_a_warning(read, row):
    template = PLAIN if isinstance(row, dict) else "{{ messages[0].content }}\nAnswer:"
    with pytest.warns(UserWarning, match="line 2: .*data.chat=false passes it as it is"):
        read("Hi", row, template=template)
    assert decode(read(row, chat=False)[0].ids).count("user") <= 1


def response(finish_reason="stop", **choice):
    return HI | {"response": {"choices": [choice | {"finish_reason": finish_reason}]}}


THOUGHT = assistant("Yes") | {"reasoning_content": "Hm"}
ANSWERS = {
    "last message": ({"messages": [user("Hi"), assistant("Yes")]}, PLAIN, "Yes<end>"),
    "alpaca": ({"instruction": "Hi", "output": " Yes\n"}, PLAIN, " Yes\n<end>"),
    "json as an answer": ({"prompt": "Hi", "response": '{"a": 1}'}, PLAIN, '{"a": 1}<end>'),
    "completion": ({"prompt": [user("Hi")], "completion": [assistant("Yes")]}, PLAIN, "Yes<end>"),
    "reasoning": (response(message=THOUGHT), AGENT, "Hm</think>Yes<end>"),
    "call": (response(message=assistant(None) | {"tool_calls": [CALL]}), AGENT, "</think>[add x=1]<end>"),
    "cut": (response("length", message=assistant("Ye")), PLAIN, "Ye"),
    "batch": (HI | {"response": {"body": response(message=assistant("Yes"))["response"]}}, PLAIN, "Yes<end>"),
    "response as text": (HI | {"response": json.dumps(response(text="Yes")["response"])}, PLAIN, "Yes<end>"),
    "token ids": (response(message=THOUGHT, token_ids=[1, 2]), PLAIN, "<start><end>"),
    "raw": ({"url": "/v1/completions", "prompt": "Hi", "completion": " there"}, PLAIN, " there"),
    "other opening": (
        HI | {"answer": "Yes"},
        PLAIN + "{% if add_generation_prompt %}(no thought){% endif %}",
        "Yes<end>",
    ),
}


@pytest.mark.parametrize(("row", "template", "written"), ANSWERS.values(), ids=ANSWERS)
def test_a_logged_answer_is_what_the_model_wrote(read, row, template, written):
    (logged,) = read(row, template=template, answers="logged")
    (generated,) = read(row, template=template)
    assert decode(logged.answer) == written
    assert logged.ids == generated.ids and generated.answer is None


@pytest.mark.filterwarnings("ignore:.*chat template ignores")
@pytest.mark.parametrize(
    ("row", "options", "cause"),
    [
        (HI, {}, "needs an answer in each row"),
        (HI | {"response": "a" * 200}, {}, "with its answer it has 222 tokens"),
        (HI | {"output_token_ids": [999]}, {}, "token ids must be from"),
        (response(message=THOUGHT), {}, "can't write this answer"),
        ({"turns": ["a", "b"], "answer": "c"}, {"turns": 2}, "later turns have no logged answers"),
    ],
)
def test_an_answer_that_cannot_be_scored_is_refused(read, row, options, cause):
    with pytest.raises(DDTreeError, match=f"a.jsonl, line 1: .*{cause}"):
        read(row, template=PLAIN, answers="logged", **options)


def test_a_request_carries_its_rows_short_values_but_no_text_or_secret(read):
    labels = {"Category": "math", "level": 3, "meta": {"lang": "en", "api_key": "k"}, "notes": "n" * 99}
    (request,) = read({"request": HI | {"model": "m"}, "answer": "4", "headers": {"x": "y"}} | labels)
    assert request.fields == {"category": "math", "level": "3", "meta.lang": "en", "model": "m"}


def test_a_requests_key_follows_its_row_and_not_its_template(read):
    thinking, other = read(HI, "Bye")
    (plain,) = read(HI, template=PLAIN)
    assert thinking.key == plain.key != other.key
