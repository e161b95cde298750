"""A row's keys beside its prompt. Each of a request's is used, known to be harmless, or warned of."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ddtree.recordings.splits import CATEGORIES

from .answers import ANSWER_FIELDS
from .dialects import Reading
from .envelopes import Entry
from .faults import Fault
from .row import PROMPT_FIELDS, TOKEN_IDS, WRAPPERS, is_blank, plain_key, read_cell, read_list, words

WHOLE_NUMBERS = words("max_tokens max_completion_tokens min_tokens top_k seed")
SAMPLING = WHOLE_NUMBERS + words("""temperature top_p min_p presence_penalty frequency_penalty
    repetition_penalty stop stop_token_ids ignore_eos logit_bias""")
SWITCHES = ("add_generation_prompt", "continue_final_message", "add_special_tokens")
RENDERING = SWITCHES + words("""chat_template_kwargs reasoning_effort documents truncate_prompt_tokens
    truncation_side""")
# These change a server's output, and ddtree has nothing like them. They are named even outside a request.
UNSUPPORTED = words("""n response_format structured_outputs guided_json guided_regex guided_choice suffix
    guided_grammar tool_choice tool_config bad_words allowed_token_ids thinking_token_budget enable_thinking
    repetition_detection use_beam_search chat_template skip_special_tokens include_stop_str_in_output think
    cached_content""")
# Other servers and clients spell the names in camel case, or have their own.
SPELLINGS = {name.replace("_", ""): name for name in (*SAMPLING, *RENDERING, *UNSUPPORTED)}
SPELLINGS |= {"maxoutputtokens": "max_tokens", "maxnewtokens": "max_tokens", "stopsequences": "stop"}
HOLDERS = ("extra_body", "sampling_params", "generation_config", "generationconfig")  # objects of settings
# With these values a setting changes nothing. vLLM renders the tools with either choice.
NEUTRAL: dict[str, list[Any]] = {"n": [1], "use_beam_search": [False], "skip_special_tokens": [True]}
NEUTRAL |= {"parallel_tool_calls": [True], "response_format": [{"type": "text"}]}
NEUTRAL |= {"tool_choice": ["auto", "none"]}
# vLLM lets no request choose the template or how its text is tokenized.
SERVER_ARGUMENTS = words("chat_template tokenize padding max_length tokenizer_kwargs return_tensors")

SYSTEM_FIELDS = words("system system_prompt system_message system_instruction systeminstruction")
# These belong in the prompt even where data.field names another field.
CONTEXT_FIELDS = SYSTEM_FIELDS + words("history tools functions image images audios videos")
# In well-known sets, each of these holds text that the model is meant to read.
TEXT_FIELDS = [name for name in PROMPT_FIELDS if name not in TOKEN_IDS]
TEXT_FIELDS += words("instructions context passage article document choices options")
# These change neither the prompt nor the tokens that follow it, or are a log's notes on the request.
HARMLESS = words("""stream stream_options stream_interval user metadata store service_tier priority logprobs
    top_logprobs prompt_logprobs return_token_ids return_tokens_as_token_ids include_reasoning cache_salt
    prompt_cache_key prompt_cache_retention safety_identifier cache_control kv_transfer_params headers
    id custom_id request_id session_id conversation_id method url endpoint path time timestamp created
    usage status status_code error finish_reason stop_reason done_reason sessionid""")
KNOWN = {*HARMLESS, *CATEGORIES, *ANSWER_FIELDS, *CONTEXT_FIELDS, *TEXT_FIELDS}
NOT_LABELS = {*PROMPT_FIELDS, *SYSTEM_FIELDS, *ANSWER_FIELDS, "headers"}
MAX_LABEL_CHARS = 80
SECRET_NAME = re.compile(r"authorization|bearer|secret|password|cookie|salt|api.?key|(^|[._-])(token|key)$")


@dataclass(frozen=True, slots=True)
class RowSettings:
    sampling: dict[str, Any] = field(default_factory=dict)  # by the names of `SamplingParams`
    encoding: dict[str, Any] = field(default_factory=dict)  # arguments of `ddtree.prompts.encode`
    kept_tokens: int | None = None  # The server cut the prompt to this length, or to its context if -1.
    truncation_side: str | None = None  # the end that it cut off; by default the left

    @property
    def ends_open(self) -> bool:
        """Whether the prompt ends with its last message, even if that is the assistant's."""
        continues = self.encoding.get("continue_final_message")
        return continues or not self.encoding.get("add_generation_prompt", True)


def sort_keys(entry: Entry, reading: Reading) -> tuple[dict[str, tuple[str, Any]], list[str]]:
    """The row's settings by their keys, each with vLLM's name and its value, and the keys that go unread."""
    in_request = entry.enveloped or (entry.keys if reading.is_api else ())
    settings, unread = {}, []
    for key, plain, cell in _keys(entry, reading):
        name = reading.keys.get(plain, SPELLINGS.get(plain.replace("_", ""), plain))
        if name is None or plain in KNOWN or plain == plain_key(entry.field):
            continue
        is_setting = name in SAMPLING or name in RENDERING
        if is_setting or "." in key or plain_key(key) in in_request or _holds_settings({name: cell}):
            value = _value(name, cell)
            if is_setting and value is not None:
                settings[key] = name, value
            elif value is not None and value not in NEUTRAL.get(name, []):
                unread.append(key)
    return settings | dict(reading.settings), unread


def _keys(entry: Entry, reading: Reading) -> Iterator[tuple[str, str, Any]]:
    """Each key as the row spells it, its plain name and its value. Objects of settings are opened."""
    opened = {path.partition(".")[0] for path in reading.keys if "." in path}
    is_ollamas = entry.is_request or _holds_settings(read_cell(entry.get("options")))  # or else a question's
    holders = (*HOLDERS, "options") if is_ollamas else HOLDERS
    for key, value in entry.values.items():
        name = plain_key(key)
        if (name in holders or name in opened) and isinstance(holder := read_cell(value), dict):
            start = "" if name in holders else f"{name}."
            yield from ((f"{key}.{inner}", start + plain_key(inner), item) for inner, item in holder.items())
        else:
            yield key, name, value


def _holds_settings(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_holds_settings, value))
    inner = {plain_key(key).replace("_", ""): value[key] for key in value} if isinstance(value, dict) else {}
    return any(name in SPELLINGS or name == "tools" or _holds_settings(item) for name, item in inner.items())


def has_salt(values: dict[str, Any]) -> bool:
    """At any depth, since each proxy keeps a request's extra settings somewhere else."""
    inner = (read_cell(value) if plain_key(key) in HOLDERS else value for key, value in values.items())
    return bool(values.get("cache_salt")) or any(has_salt(each) for each in inner if isinstance(each, dict))


def _value(name: str, cell: Any) -> Any:
    """None is no setting. Tables hold values as text, turn whole numbers to floats, and pad with nulls."""
    if name == "stop" and isinstance(cell, str):  # A stop string may be a line break.
        return (read_list(name, cell) if cell.startswith(('["', "['", "[]")) else cell) or None
    value = read_cell(cell)
    if name in (*WHOLE_NUMBERS, "truncate_prompt_tokens") and isinstance(value, float) and value.is_integer():
        return cell if str(cell).endswith(".000") else int(value)  # That may be thousands; text is refused.
    if isinstance(value, dict):
        value = {key: item for key, item in value.items() if item is not None}
    return None if is_blank(value) else value


def read_settings(given: Mapping[str, Any]) -> RowSettings:
    """The settings as vLLM takes them. `SamplingParams` checks the sampling ones later."""
    sampling = {name.replace("completion_", ""): given[name] for name in SAMPLING if name in given}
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


def left_out_fields(entry: Entry, reading: Reading, prompt: Any, is_chosen: bool) -> Iterator[str]:
    """The fields with text that the prompt doesn't have. `is_chosen` is whether data.field named it."""
    names = entry.filled(CONTEXT_FIELDS)
    if not is_chosen:
        names += entry.filled(TEXT_FIELDS)
        names += [name for name in entry.filled(WRAPPERS) if isinstance(entry.get(name), list)]
    names = [name for name in names if name != plain_key(entry.field) and name not in reading.keys]
    if not names or isinstance(prompt[0], int):  # Token ids were made of the row's text.
        return
    asked = list(_texts(entry.get(entry.field)))
    read = [*asked, *_texts(prompt)]
    for name in names:
        value = entry.values[entry.keys[name][0]]
        texts = list(_texts(read_cell(value) if name == "history" else value))
        # A `text` often holds the prompt and its answer, as they were rendered for training.
        is_rendered = name == "text" and any("".join(asked[:1]) in text for text in texts)
        is_used = is_rendered or (name == "tools" and reading.tools)
        if not is_used and not all(any(text in known for known in read) for text in texts):
            yield name


def _texts(value: Any) -> Iterator[str]:
    """The strings in a value, other than the roles and types that give messages their form."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in ("role", "from", "type")]
    if isinstance(value, str):
        yield value.strip()
    elif isinstance(value, list):
        yield from (text for item in value for text in _texts(item))


def labels_of(entry: Entry) -> dict[str, str]:
    """The short values of the row and of the objects in it, as text, by names such as `meta.language`."""
    labels = {}
    for key in entry.keys.keys() - NOT_LABELS - {plain_key(entry.field)}:
        value = entry.values[entry.keys[key][0]]
        for inner, item in value.items() if isinstance(value, dict) else [("", value)]:
            name = f"{key}.{plain_key(inner)}" if inner else key
            label = str(item).strip() if isinstance(item, str | int | float) else ""
            if 0 < len(label) <= MAX_LABEL_CHARS and label.isprintable() and not SECRET_NAME.search(name):
                labels[name] = label
    return dict(sorted(labels.items()))
