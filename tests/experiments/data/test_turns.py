"""Every turn of a logged conversation, with work in proportion to its length."""

import pytest

from ddtree.experiments.data import Encoder
from tests.cli import write_jsonl
from tests.experiments.data.chat import AGENT, VOCAB, make_tokenizer
from tests.experiments.data.common import assistant, load, user

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

# As Qwen's does, this keeps the reasoning of the turns since the user last spoke.
SINCE_USER = """\
{%- set asked = namespace(at=0) %}
{%- for turn in messages %}{% if turn.role == 'user' %}{% set asked.at = loop.index %}{% endif %}{% endfor %}
""" + AGENT.replace("and loop.last", "and loop.index > asked.at")
TEMPLATES = {
    "keeps no reasoning": AGENT,
    "keeps recent reasoning": SINCE_USER,
    "numbers its turns": SINCE_USER.replace(
        "{{- '<end>", "{{- loop.index if turn.role == 'tool' else '' }}{{- '<end>"
    ),
    "changes its opening late": "{{ 'long' if messages | length > 15 else 'tiny' }}" + SINCE_USER,
}


def trajectory(steps, user_every=4):
    messages = [{"role": "system", "content": "Work"}, user("Fix it")]
    for step in range(1, steps + 1):
        call = {"id": "1", "function": {"name": "run", "arguments": {"step": step}}}
        messages.append(assistant(f"Step {step}") | {"reasoning": f"Think {step}", "tool_calls": [call]})
        messages.append({"role": "tool" if step % user_every else "user", "content": f"Result {step}"})
    return messages


def requests(folder, tokenizer, rows, context=10**6, **options):
    examples = load(write_jsonl(folder / "a.jsonl", rows), answers="logged", **options)
    return [each for example in examples for each in Encoder(tokenizer, {}, VOCAB, context).requests(example)]


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_each_turn_has_the_tokens_that_it_has_alone(tmp_path, template):
    tokenizer, messages = make_tokenizer(template), trajectory(14)
    together = requests(tmp_path, tokenizer, [{"messages": messages, "answer": "42"}], turns=None)
    alone = requests(tmp_path, tokenizer, [{"messages": messages[:end]} for end in range(3, 30, 2)])
    assert [(each.ids, each.answer) for each in together] == [(each.ids, each.answer) for each in alone]
    assert [each.turn for each in together] == list(range(1, 15)) and len(
        {each.key for each in together}
    ) == 14
    assert tokenizer.decode(together[2].answer) == "Think 3</think>Step 3[run step=3]<end>"


@pytest.mark.parametrize("user_every", [1, 4, 1000])
def test_four_times_the_turns_take_four_times_the_rendering_and_memory(tmp_path, user_every):
    def work(steps):
        tokenizer, characters = make_tokenizer(SINCE_USER), []
        apply = tokenizer.apply_chat_template

        def counted(*arguments, **options):
            characters.append(len(text := apply(*arguments, **options)))
            return text

        tokenizer.apply_chat_template = counted
        turns = requests(tmp_path, tokenizer, [{"messages": trajectory(steps, user_every)}], turns=None)
        return sum(characters), sum(len(each.new_ids) for each in turns)

    assert all(long < 5 * short for short, long in zip(work(32), work(128), strict=True))


def test_data_turns_takes_the_last_turns(tmp_path):
    tokenizer, rows = make_tokenizer(AGENT), [{"messages": trajectory(3)}]
    everything = [each.answer for each in requests(tmp_path, tokenizer, rows, turns=None)]
    for count in (1, 2, 5):
        assert [each.answer for each in requests(tmp_path, tokenizer, rows, turns=count)] == everything[
            -count:
        ]


def test_a_turn_that_later_requests_repeat_is_scored_once(tmp_path):
    messages = trajectory(4)
    log = [{"request": {"messages": messages[:end]}, "response": messages[end]} for end in (4, 6, 8)]
    tokenizer = make_tokenizer(AGENT)
    whole = requests(tmp_path, tokenizer, [{"messages": messages}], turns=None)
    assert [each.ids for each in requests(tmp_path, tokenizer, log, turns=None)] == [
        each.ids for each in whole
    ]


def test_turns_past_the_context_are_named(tmp_path):
    with pytest.warns(UserWarning, match="line 1: turns from 5 on are left out"):
        assert (
            len(requests(tmp_path, make_tokenizer(AGENT), [{"messages": trajectory(9)}], 230, turns=None))
            == 4
        )
