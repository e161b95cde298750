"""Applying a chat template, and warning of what it leaves out."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..errors import DDTreeError
from .messages import Message, joined_text, normalise_message, normalise_tool, without_developer_role
from .syntax import TemplateSyntax, read_syntax

# transformers acts on these arguments itself, whatever the template reads.
APPLIED_BY_TRANSFORMERS = {"add_generation_prompt", "continue_final_message", "chat_template"}
THINKING_SWITCHES = {"enable_thinking", "reasoning_effort"}


def render(
    messages: Sequence[Message], tokenizer: Any, /, dialect: str = "chat", **template_kwargs: Any
) -> str:
    """The text of a conversation, up to where the model's answer begins. `tools` is one of the arguments.

    With a `dialect` of "anthropic" or "responses", it is what vLLM renders at that API's endpoint.
    """
    if not tokenizer.chat_template:
        raise DDTreeError("the target has no chat template; pass raw text (data.chat=false)")
    arguments = {name: value for name, value in template_kwargs.items() if value is not None}
    arguments.setdefault("add_generation_prompt", not arguments.get("continue_final_message"))
    if tools := arguments.pop("tools", None):
        if not isinstance(tools, list | tuple):
            raise DDTreeError(f"tools must be a list, not {type(tools).__name__}")
        arguments["tools"] = [normalise_tool(tool) for tool in tools]
    if dialect == "anthropic":
        messages = _with_system_first(messages, tokenizer)
        if arguments.get("reasoning_effort") == "none" and not _can_stop_thinking(tokenizer):
            arguments |= {"reasoning_effort": "low", "enable_thinking": True}

    try:
        source = tokenizer.get_chat_template(arguments.get("chat_template"), arguments.get("tools"))
        syntax = read_syntax(source)
        conversation = _conversation(messages, syntax)
        if dialect == "responses":  # Some templates print a call as JSON, and here its name comes first.
            for call in (call for message in conversation for call in message.get("tool_calls", ())):
                call["function"] = {"name": None} | call["function"]
        text: str = tokenizer.apply_chat_template(conversation, tokenize=False, **arguments)
    except DDTreeError:
        raise
    except Exception as error:  # A template can raise anything.
        raise DDTreeError(f"the target's chat template refuses these messages: {error}") from error
    for cause in (*_ignored_arguments(arguments, syntax, text), *_ignored_roles(conversation, syntax, text)):
        warnings.warn(f"the target's chat template ignores {cause}", stacklevel=1)
    return text


def _with_system_first(messages: Sequence[Message], tokenizer: Any) -> Sequence[Message]:
    """All system messages in one, if there are later ones and the template fails vLLM's trial of those."""
    if not any(message["role"] == "system" for message in messages[1:]):
        return messages
    trial = [{"role": role, "content": "Hi"} for role in ("system", "user") * 2]
    with suppress(Exception):  # A template can raise anything.
        bare = ImmutableSandboxedEnvironment(extensions=["jinja2.ext.loopcontrols"])
        bare.from_string(tokenizer.get_chat_template()).render(messages=trial, add_generation_prompt=False)
        return messages
    text = "".join(joined_text(message["content"]) for message in messages if message["role"] == "system")
    return [{"role": "system", "content": text}, *(each for each in messages if each["role"] != "system")]


def _can_stop_thinking(tokenizer: Any) -> bool:
    """Whether the template takes the effort `none`, and tells it from the others."""
    texts = {}
    for effort in ("none", "low", "medium", "high", "xhigh", "max"):
        arguments = {"reasoning_effort": effort, "enable_thinking": effort != "none", "tokenize": False}
        with suppress(Exception):
            messages = [{"role": "user", "content": "Hi"}]
            texts[effort] = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **arguments)
    return "none" in texts and texts.pop("none") not in texts.values()


def _conversation(messages: Sequence[Message], syntax: TemplateSyntax) -> list[dict[str, Any]]:
    conversation = []
    for number, message in enumerate(messages, 1):
        try:
            normal = normalise_message(message, syntax.loops_over_content)
        except DDTreeError as error:
            raise DDTreeError(f"message {number}: {error}") from None
        for key in sorted(message.keys() - normal.keys() - {"refusal"}):  # That became the content.
            if message[key] and (key in syntax.message_keys or key == "function_call"):
                cause = f"`{key}` in a message from the {message['role']} is left out, as vLLM leaves it out"
                warnings.warn(cause, stacklevel=1)
        conversation.append(normal)
    if "developer" not in syntax.strings and any(message["role"] == "developer" for message in messages):
        return without_developer_role(conversation)
    return conversation


def _ignored_arguments(arguments: Mapping[str, Any], syntax: TemplateSyntax, text: str) -> list[str]:
    ignored = arguments.keys() - syntax.variables - APPLIED_BY_TRANSFORMERS
    if arguments.keys() & THINKING_SWITCHES & syntax.variables:
        ignored -= THINKING_SWITCHES  # A request sets both, and a template needs only one.
    # Some templates print the tools only beside a system message.
    functions = [tool.get("function", tool) for tool in arguments.get("tools", ()) if isinstance(tool, dict)]
    names = [str(function.get("name", "")) for function in functions if isinstance(function, dict)]
    if names and not any(name in text for name in names):
        ignored.add("tools")
    return [f"`{name}`, so the prompts go without it" for name in sorted(ignored)]


def _ignored_roles(conversation: Sequence[Message], syntax: TemplateSyntax, text: str) -> list[str]:
    ignored = set()
    for message in conversation:
        if message["role"] in ("user", "assistant"):
            if message.get("tool_calls") and "tool_calls" not in syntax.message_keys:
                ignored.add("the `tool_calls` of messages")
        elif message["role"] not in syntax.strings:
            first_line = joined_text(message["content"]).strip().partition("\n")[0]
            if first_line not in text:
                ignored.add(f"messages with the role `{message['role']}`")
    return sorted(ignored)
