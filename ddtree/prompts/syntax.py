"""What a chat template reads, told from its syntax tree."""

import re
from dataclasses import dataclass
from functools import lru_cache

from jinja2 import Environment, nodes

# transformers adds these tags to Jinja. They only mark the assistant's text.
GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")


@dataclass(frozen=True)
class TemplateSyntax:
    variables: frozenset[str]
    strings: frozenset[str]  # its constants, among which are the roles that it knows
    message_keys: frozenset[str]  # every name that it may look up in a message
    loops_over_content: bool  # If so, vLLM gives it each message's content as a list of parts.


@lru_cache(maxsize=8)
def read_syntax(template: str) -> TemplateSyntax:
    root = Environment(extensions=["jinja2.ext.loopcontrols"]).parse(GENERATION_TAG.sub("", template))
    strings = frozenset(node.value for node in root.find_all(nodes.Const) if isinstance(node.value, str))
    return TemplateSyntax(
        variables=frozenset(node.name for node in root.find_all(nodes.Name) if node.ctx == "load"),
        strings=strings,
        message_keys=strings | {node.attr for node in root.find_all(nodes.Getattr)},
        loops_over_content=_loops_over_content(root),
    )


def _loops_over_content(root: nodes.Template) -> bool:
    """It finds the loops that vLLM finds and no others, or a message's parts would be joined otherwise."""
    conversations = _names_of_the_conversation(root)
    loops = list(root.find_all(nodes.For))
    contents = {f"{_path(loop.target)}.content" for loop in loops if _path(loop.iter) in conversations}
    if any(_path(loop.iter) in contents for loop in loops):
        return True

    in_macros = set()
    for macro in root.find_all(nodes.Macro):
        parameters = _parameters_given(root, macro, contents)
        for loop in macro.find_all(nodes.For):
            in_macros.add(id(loop))
            if isinstance(loop.iter, nodes.Name) and loop.iter.name in parameters:
                return True
    outside = (loop.iter for loop in loops if id(loop) not in in_macros)
    return any(isinstance(looped, nodes.Name) and looped.name == "content" for looped in outside)


def _names_of_the_conversation(root: nodes.Template) -> set[str]:
    """`messages`, and every variable that is set to it or to a part of it."""
    copies = []
    for assignment in root.find_all(nodes.Assign):
        target = _path(assignment.target)
        value = assignment.node
        copies.append((target, _path(value)))
        if isinstance(value, nodes.Call) and _path(value.node) == "namespace":
            copies += [(f"{target}.{keyword.key}", _path(keyword.value)) for keyword in value.kwargs]
    names = {"messages"}
    while more := {target for target, origin in copies if origin in names} - names:
        names |= more
    return names


def _parameters_given(root: nodes.Template, macro: nodes.Macro, paths: set[str]) -> set[str]:
    """The parameters of `macro` to which some call passes one of `paths`."""
    parameters = set()
    for call in root.find_all(nodes.Call):
        if _path(call.node) == macro.name:
            given = {parameter.name: value for parameter, value in zip(macro.args, call.args, strict=False)}
            given |= {keyword.key: keyword.value for keyword in call.kwargs}
            parameters |= {name for name, value in given.items() if _path(value) in paths}
    return parameters


def _path(node: nodes.Node | None) -> str:
    """An expression such as `message['content'][1:] | list` as "message.content", and any other as "?"."""
    match node:
        case nodes.Name(name=name):
            return name
        case nodes.NSRef(name=name, attr=key):
            return f"{name}.{key}"
        case nodes.Getattr(node=inner, attr=key) | nodes.Getitem(node=inner, arg=nodes.Const(value=key)):
            return f"{_path(inner)}.{key}"
        case nodes.Filter(node=inner) | nodes.Getitem(node=inner, arg=nodes.Slice()):
            return _path(inner)
    return "?"
