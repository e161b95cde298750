"""A row's keys beside its prompt. Each of a request's is used, known to be harmless, or warned of."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ddtree.recordings.splits import CATEGORIES

from .answers import ANSWER_FIELDS
from .dialects.base import Dialect
from .envelopes import Entry
from .fault import Fault
from .others import CONTEXT_FIELDS, TEXT_FIELDS
from .row import is_blank, plain_key, read_cell, read_list, words

WHOLE_NUMBERS = words("max_tokens max_completion_tokens min_tokens top_k seed")
SAMPLING = WHOLE_NUMBERS + words("""temperature top_p min_p presence_penalty frequency_penalty
    repetition_penalty stop stop_token_ids ignore_eos logit_bias""")
SWITCHES = ("add_generation_prompt", "continue_final_message", "add_special_tokens")
RENDERING = SWITCHES + words("""chat_template_kwargs reasoning_effort documents truncate_prompt_tokens
    truncation_side""")
# These change a server's output, and ddtree has nothing like them. They are named even outside a request.
UNSUPPORTED = words("""n response_format structured_outputs guided_json guided_regex guided_choice suffix
    guided_grammar tool_choice tool_config bad_words allowed_token_ids thinking_token_budget enable_thinking
    repetition_detection use_beam_search chat_template skip_special_tokens include_stop_str_in_output""")
# Other servers and clients spell the names in camel case, or have their own.
SPELLINGS = {name.replace("_", ""): name for name in (*SAMPLING, *RENDERING, *UNSUPPORTED)}
SPELLINGS |= {"maxoutputtokens": "max_tokens", "maxnewtokens": "max_tokens", "stopsequences": "stop"}
HOLDERS = ("extra_body", "sampling_params", "generation_config", "generationconfig")  # objects of settings
# These change neither the prompt nor the tokens that follow it, or are a log's notes on the request.
HARMLESS = words("""stream stream_options stream_interval user metadata store service_tier priority logprobs
    top_logprobs prompt_logprobs return_token_ids return_tokens_as_token_ids include_reasoning cache_salt
    prompt_cache_key prompt_cache_retention safety_identifier cache_control kv_transfer_params headers
    id custom_id request_id session_id conversation_id method url endpoint path time timestamp created
    usage status status_code error finish_reason stop_reason""")
KNOWN = {*HARMLESS, *CATEGORIES, *ANSWER_FIELDS, *CONTEXT_FIELDS, *TEXT_FIELDS}
# With these values a setting changes nothing. vLLM renders the tools with either choice.
NEUTRAL = {"n": [1], "response_format": [{"type": "text"}], "tool_choice": ["auto", "none"]}
NEUTRAL |= {"use_beam_search": [False], "skip_special_tokens": [True], "parallel_tool_calls": [True]}
# vLLM lets no request choose the template or how its text is tokenized.
SERVER_ARGUMENTS = words("chat_template tokenize padding max_length tokenizer_kwargs return_tensors")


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


def sort_keys(entry: Entry, dialect: Dialect) -> tuple[dict[str, tuple[str, Any]], list[str]]:
    """The row's settings by their keys, each with vLLM's name and its value, and the keys that go unread."""
    is_api = dialect.name in ("chat", "completions", "responses", "anthropic")
    in_request = entry.request.keys if entry.request else entry.row.keys if is_api else {}
    settings, unread = {}, []
    for key, name, cell in _keys(entry.row.values, dialect):
        if name in KNOWN or name in dialect.keys or name == plain_key(entry.field):
            continue
        name = dialect.renamed.get(name) or SPELLINGS.get(name.replace("_", ""), name)
        is_setting = name in SAMPLING or name in RENDERING
        if is_setting or "." in key or plain_key(key) in in_request or _holds_settings({name: cell}):
            value = _value(name, cell)
            if is_setting and value is not None:
                settings[key] = name, value
            elif value is not None and value not in NEUTRAL.get(name, []):
                unread.append(key)
    return settings, unread


def _keys(values: Mapping[str, Any], dialect: Dialect) -> Iterator[tuple[str, str, Any]]:
    """Each key as the row spells it, its plain name and its value. Objects of settings are opened."""
    opened = {path.partition(".")[0] for path in (*dialect.keys, *dialect.renamed) if "." in path}
    for key, value in values.items():
        name = plain_key(key)
        if (name in HOLDERS or name in opened) and isinstance(holder := read_cell(value), dict):
            start = "" if name in HOLDERS else f"{name}."
            yield from ((f"{key}.{inner}", start + plain_key(inner), item) for inner, item in holder.items())
        else:
            yield key, name, value


def _holds_settings(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    names = (plain_key(key).replace("_", "") for key in value)
    return any(name in SPELLINGS or name == "tools" for name in names) or any(
        map(_holds_settings, value.values())
    )


def _value(name: str, cell: Any) -> Any:
    """None is no setting. Tables hold values as text, turn whole numbers to floats, and pad with nulls."""
    if name == "stop" and isinstance(cell, str):
        is_list = cell.startswith(('["', "['", "[]"))
        return (read_list(name, cell) if is_list else cell) or None  # A stop string may be a line break.
    value = read_cell(cell)
    if name in (*WHOLE_NUMBERS, "truncate_prompt_tokens") and isinstance(value, float) and value.is_integer():
        return cell if str(cell).endswith(".000") else int(value)  # That may be thousands; text is refused.
    if isinstance(value, dict):
        value = {key: item for key, item in value.items() if item is not None}
    return None if is_blank(value) else value


def read_settings(given: Mapping[str, Any]) -> RowSettings:
    """The settings as vLLM takes them. `SamplingParams` checks the sampling ones later."""
    sampling = {name: given[name] for name in SAMPLING if name in given}
    if "max_completion_tokens" in sampling:
        sampling["max_tokens"] = sampling.pop("max_completion_tokens")
    kwargs = given.get("chat_template_kwargs", {})
    if not isinstance(kwargs, dict):
        raise Fault("`chat_template_kwargs` must be an object")
    if refused := sorted(kwargs.keys() & SERVER_ARGUMENTS):
        raise Fault(f"`chat_template_kwargs` can't set `{refused[0]}`")
    for name in (*SWITCHES, "ignore_eos", "enable_thinking"):
        if not isinstance(switch := given.get(name, kwargs.get(name, False)), bool):
            raise Fault(f"`{name}` must be true or false, not {switch!r}")
    kept_tokens, side = given.get("truncate_prompt_tokens"), given.get("truncation_side")
    if kept_tokens is not None and not (type(kept_tokens) is int and (kept_tokens > 0 or kept_tokens == -1)):
        raise Fault(f"`truncate_prompt_tokens` must be a whole number above 0, or -1, not {kept_tokens!r}")
    if side not in (None, "left", "right"):
        raise Fault(f"`truncation_side` must be left or right, not {side!r}")

    # The switches count only at the top of a request.
    encoding = {name: value for name, value in kwargs.items() if value != "auto" and name not in SWITCHES}
    encoding |= {name: given[name] for name in (*SWITCHES, "documents", "reasoning_effort") if name in given}
    if "reasoning_effort" in given:
        encoding.setdefault("enable_thinking", given["reasoning_effort"] != "none")
    return RowSettings(sampling, encoding, kept_tokens, side)
