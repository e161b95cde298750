"""Rendering through the Python API. tests/serving/test_rendering.py compares it with vLLM's."""

import pytest

from ddtree import DDTreeError
from ddtree.prompts import encode
from tests.experiments.data.chat import AGENT, PLAIN, make_tokenizer
from tests.experiments.data.common import assistant, user

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TOOLS = [{"function": {"parameters": {}, "name": "add"}, "type": "function"}]
CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"x": 1}'}}
CALLED = [user("a"), assistant(None) | {"tool_calls": [CALL]}, {"role": "tool", "content": "3"}]


def text(template, messages, **template_kwargs):
    tokenizer = make_tokenizer(template)
    return tokenizer.decode(encode(messages, tokenizer, **template_kwargs))


def test_system_and_developer_messages_become_one_unless_the_template_knows_both():
    messages = [{"role": "system", "content": "A"}, user("b"), {"role": "developer", "content": "C"}]
    assert text(AGENT, messages).startswith(
        "<start>system\nA\n\nC<end>\n<start>user\nb<end>\n<start>assistant"
    )
    assert "<start>developer\nC" in text("{% set known = 'developer' %}" + PLAIN, messages)


def test_a_call_with_no_content_and_arguments_as_text_is_rendered():
    assert "<start>assistant\n[add x=1]<end>\n<start>tool\n3" in text(AGENT, CALLED)
    assert CALL["function"]["arguments"] == '{"x": 1}'


def test_parts_are_joined_by_the_template_if_it_can_and_else_by_line_breaks():
    parts = [{"type": "text", "text": "a"}, {"type": "input_text", "text": "b"}]
    assert text(AGENT, [user(parts)]).startswith("<start>user\nab<end>")
    assert text(PLAIN, [user(parts)]).startswith("<start>user\na\nb<end>")


def test_tools_are_printed_with_the_servers_keys():
    printed = '{"type": "function", "function": {"name": "add", "description": null, "parameters": {}}}'
    assert text(AGENT, [user("a")], tools=TOOLS).startswith(printed)


def test_only_raw_text_gets_the_tokenizers_own_special_tokens():
    assert text(PLAIN, "a") == "<bos>a"
    assert text(PLAIN, [user("a"), assistant("b")], continue_final_message=True).endswith("assistant\nb")
    assert not text(PLAIN, [user("a")]).startswith("<bos>")


@pytest.mark.parametrize(
    ("template", "messages", "arguments", "cause"),
    [
        (PLAIN, [user("add")], {"tools": TOOLS}, "ignores `tools`"),
        ("{% if false %}{{ tools }}{% endif %}" + PLAIN, [user("a")], {"tools": TOOLS}, "ignores `tools`"),
        (PLAIN, [user("a")], {"enable_thinking": False}, "ignores `enable_thinking`"),
        (AGENT, [user("a")], {"enable_thnking": False}, "ignores `enable_thnking`"),
        (PLAIN, CALLED, {}, "ignores the `tool_calls`"),
        (AGENT, [user("a"), {"role": "function", "content": "77"}], {}, "the role `function`"),
        (AGENT, [user("a") | {"tool_calls": [CALL]}], {}, "`tool_calls` in a message from the user"),
    ],
)
def test_what_the_template_drops_is_named(template, messages, arguments, cause):
    with pytest.warns(UserWarning, match=cause):
        text(template, messages, **arguments)


def test_one_thinking_switch_of_two_is_enough():
    assert text(AGENT, [user("a")], reasoning_effort="none", enable_thinking=False).endswith("</think>")


@pytest.mark.parametrize(
    ("messages", "arguments", "cause"),
    [
        ([user("a"), user([{"type": "image_url"}])], {}, "message 2: .* not image_url"),
        ([user("a"), assistant("") | {"tool_calls": "add"}], {}, "message 2: `tool_calls` must be"),
        ([user("a")], {"tools": TOOLS[0]}, "tools must be a list"),
        ([user("a"), {"role": "system", "content": "b"}], {}, "refuses these messages: system comes first"),
    ],
)
def test_what_cannot_be_rendered_is_refused(messages, arguments, cause):
    with pytest.raises(DDTreeError, match=cause):
        text(AGENT, messages, **arguments)
