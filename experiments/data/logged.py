"""What a logged request holds beside its prompt: its settings and its answer."""

from dataclasses import dataclass, field
from typing import Any

from .fault import Fault
from .messages import is_message, read_message
from .row import Row, is_blank, read_cell, read_list

WHOLE_NUMBERS = (
    "max_tokens",
    "max_completion_tokens",
    "min_tokens",
    "top_k",
    "seed",
    "truncate_prompt_tokens",
)
SAMPLING = (
    "max_tokens",
    "max_completion_tokens",
    "min_tokens",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "seed",
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "logit_bias",
)
SWITCHES = ("add_generation_prompt", "continue_final_message", "add_special_tokens")
RENDERING = (
    "chat_template_kwargs",
    "reasoning_effort",
    "documents",
    *SWITCHES,
    "truncate_prompt_tokens",
    "truncation_side",
)
# These change a server's output, and ddtree has nothing like them.
UNSUPPORTED = (
    "n",
    "response_format",
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "tool_choice",
    "bad_words",
    "allowed_token_ids",
    "thinking_token_budget",
    "repetition_detection",
    "use_beam_search",
    "chat_template",
    "suffix",
)
SETTING_NAMES = (*SAMPLING, *RENDERING, *UNSUPPORTED)
# Clients and batch scripts keep some of the settings in an object of their own.
SETTING_HOLDERS = ("extra_body", "sampling_params")
# With these values a setting changes nothing.
NEUTRAL: dict[str, list[Any]] = {
    "n": [1],
    "response_format": [{"type": "text"}],
    "tool_choice": ["auto", "none"],  # vLLM renders the tools with either.
    "use_beam_search": [False],
}
# vLLM lets no request choose the template or how its text is tokenized.
SERVER_ARGUMENTS = {
    "chat_template",
    "tokenize",
    "padding",
    "max_length",
    "tokenizer_kwargs",
    "return_tensors",
}

ANSWER_TOKENS = ("output_token_ids", "completion_token_ids", "response_token_ids")
ANSWER_FIELDS = (*ANSWER_TOKENS, "response", "completion", "output", "answer", "chosen")


@dataclass(frozen=True, slots=True)
class RowSettings:
    sampling: dict[str, Any] = field(default_factory=dict)  # by the names of `SamplingParams`
    encoding: dict[str, Any] = field(default_factory=dict)  # arguments of `ddtree.prompts.encode`
    kept_tokens: int | None = None  # The server cut the prompt to this length, or to its context if -1.
    truncation_side: str | None = None  # the end that it cut off; by default the left

    @property
    def ends_open(self) -> bool:
        """Whether the prompt ends with its last message, even if that is the assistant's."""
        continues = self.encoding.get("continue_final_message", False)
        return bool(continues or not self.encoding.get("add_generation_prompt", True))


@dataclass(frozen=True, slots=True)
class LoggedAnswer:
    content: list[int] | dict[str, Any]  # token ids, or the assistant's message
    is_cut: bool = False  # A limit or a stop string ended it, so the model wrote no end token.


def given_settings(row: Row) -> dict[str, Any]:
    """The row's settings under vLLM's names, unchecked."""
    given = {}
    holders = [read_cell(row.get(name)) for name in row.filled(SETTING_HOLDERS)]
    for holder in (row, *(Row(holder) for holder in holders if isinstance(holder, dict))):
        for name in filter(holder.keys.__contains__, SETTING_NAMES):
            value = _setting(name, holder.values[holder.keys[name][0]])
            if value is not None and value not in NEUTRAL.get(name, []):
                given[name] = value
    return given


def _setting(name: str, cell: Any) -> Any:
    """A table holds every setting as text. None is no setting."""
    if name == "stop" and isinstance(cell, str):
        is_list = cell.startswith(('["', "['", "[]"))
        return (read_list(name, cell) if is_list else cell) or None  # A stop string may be a line break.
    if name in WHOLE_NUMBERS and isinstance(cell, str) and cell.endswith(".000"):
        return cell  # Some spreadsheets write thousands so. As text, it is refused.
    value = read_cell(cell)
    return None if is_blank(value) else value


def read_settings(given: dict[str, Any]) -> RowSettings:
    """The settings as vLLM takes them. `SamplingParams` checks the sampling ones later."""
    given = {name: _unpad(name, value) for name, value in given.items()}
    sampling = {name: given[name] for name in SAMPLING if name in given}
    if "max_completion_tokens" in sampling:
        sampling["max_tokens"] = sampling.pop("max_completion_tokens")
    for name in (*SWITCHES, "ignore_eos"):
        if not isinstance(given.get(name, False), bool):
            raise Fault(f"`{name}` must be true or false, not {given[name]!r}")

    kept_tokens = given.get("truncate_prompt_tokens")
    if kept_tokens is not None and not (type(kept_tokens) is int and (kept_tokens > 0 or kept_tokens == -1)):
        raise Fault(f"`truncate_prompt_tokens` must be a whole number above 0, or -1, not {kept_tokens!r}")
    side = given.get("truncation_side")
    if side not in (None, "left", "right"):
        raise Fault(f"`truncation_side` must be left or right, not {side!r}")
    return RowSettings(sampling, _encoding_arguments(given), kept_tokens, side)


def _encoding_arguments(given: dict[str, Any]) -> dict[str, Any]:
    kwargs = given.get("chat_template_kwargs", {})
    if not isinstance(kwargs, dict):
        raise Fault("`chat_template_kwargs` must be an object")
    if refused := sorted(kwargs.keys() & SERVER_ARGUMENTS):
        raise Fault(f"`chat_template_kwargs` can't set `{refused[0]}`")
    if not isinstance(kwargs.get("enable_thinking", False), bool):
        raise Fault(f"`enable_thinking` must be true or false, not {kwargs['enable_thinking']!r}")
    # The switches count only at the top of a request.
    arguments = {name: value for name, value in kwargs.items() if value != "auto" and name not in SWITCHES}
    arguments |= {name: given[name] for name in (*SWITCHES, "documents", "reasoning_effort") if name in given}
    if "reasoning_effort" in given and "enable_thinking" not in kwargs:
        arguments["enable_thinking"] = given["reasoning_effort"] != "none"
    return arguments


def _unpad(name: str, value: Any) -> Any:
    """A table turns whole numbers into floats if their column has gaps, and fills objects up with nulls."""
    if name in WHOLE_NUMBERS and isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, dict):
        return {key: item for key, item in value.items() if item is not None}
    return value


def read_answer(row: Row, last_message: dict[str, Any] | None) -> LoggedAnswer:
    """The answer that a row logs. `last_message` is the assistant's, if its conversation ends with one."""
    is_cut = row.get("finish_reason") == "length"
    names = row.filled(ANSWER_FIELDS)
    if names and names[0] in ANSWER_TOKENS:
        return _answer_in(names[0], read_list(names[0], row.get(names[0])), is_cut)
    if last_message is not None:
        return LoggedAnswer(last_message, is_cut)
    if names:
        return _answer_in(names[0], row.get(names[0]), is_cut)
    raise Fault(
        "data.answers=logged needs an answer in each row: a last message from the assistant, "
        f"or a `response`, `completion`, `output` or `answer`; this row has {row.listing()}"
    )


def _answer_in(name: str, value: Any, is_cut: bool) -> LoggedAnswer:
    if isinstance(value, str) and value.startswith(("{", "[{")):
        # A table holds a response or a message as text, but an answer may be other JSON.
        parsed = read_cell(value)
        first = parsed[0] if isinstance(parsed, list) and parsed else parsed
        if is_message(first) or (isinstance(first, dict) and first.keys() & {"choices", "status_code"}):
            value = parsed
    if isinstance(value, dict) and isinstance(value.get("body"), dict):
        value = value["body"]  # a batch's output

    match value:
        case str():
            return LoggedAnswer({"role": "assistant", "content": value}, is_cut)
        case list() if all(type(item) is int for item in value):
            return LoggedAnswer(value)
        case [*_, dict() as message] | (dict() as message) if message.keys() & {"role", "from"}:
            message = read_message(message)
            if message["role"] == "assistant":
                return LoggedAnswer(message, is_cut)
        case {"choices": [dict() as choice, *_]}:
            is_cut = choice.get("finish_reason") == "length" or isinstance(choice.get("stop_reason"), str)
            if answer := choice.get("token_ids") or choice.get("message") or choice.get("text"):
                return _answer_in(name, answer, is_cut)
    raise Fault(f"`{name}` must hold the answer as text, token ids, the assistant's message or a response")
