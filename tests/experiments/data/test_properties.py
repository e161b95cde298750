import csv
import gzip
import io
import json

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from ddtree import DDTreeError
from ddtree.experiments.data.row import PROMPT_FIELDS
from tests.experiments.data.common import prompts

ODD = st.sampled_from([*'",;\t\n\\{}[]=$é中😀\u2028 ', "${x}", "<b>", "prompt", "text"])
TEXTS = st.lists(
    st.lists(ODD, max_size=6).map(lambda parts: "a".join([*parts, ""]) + "a"), min_size=1, max_size=5
)
KEYS = st.sampled_from(
    [
        *PROMPT_FIELDS,
        "role",
        "content",
        "from",
        "body",
        "tools",
        "tool_calls",
        "system",
        "data",
        "history",
        "request",
        "response",
        "choices",
        "stop",
        "chat_template_kwargs",
        "url",
        "columns",
        "0",
    ]
)
VALUES = st.recursive(
    st.sampled_from([None, True, 1, 0.5, "", "a", "user", "assistant", "[1]"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SEEDED = settings(max_examples=120, deadline=None, database=None)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")

    def write_and_read(name, content, **options):
        (folder / name).write_bytes(content)
        return prompts(folder / name, **{"chat": False} | options)

    return write_and_read


def as_text(texts, form, key, title):
    if form in ("lines", "array"):
        rows = [json.dumps({"id": i, key: text}, ensure_ascii=False) for i, text in enumerate(texts)]
        return "\n\n".join(rows) if form == "lines" else "[\n" + ",\n".join(rows) + "\n]"
    table = io.StringIO()
    rows = [*([["My prompts"], []] if title else []), ["id", key], [], *enumerate(texts)]
    csv.writer(table, delimiter=form, lineterminator="\n").writerows(rows)
    return table.getvalue()


@seed(0)
@SEEDED
@given(
    TEXTS,
    st.sampled_from(["lines", "array", ",", ";", "\t"]),
    st.sampled_from(["prompt", "Question", "TEXT"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.booleans(),
    st.booleans(),
)
def test_every_way_to_save_gives_the_same_prompts(read, texts, form, key, encoding, end, title, zipped):
    content = as_text(texts, form, key, title).replace("\n", end).encode(encoding)
    name = "a.csv" if len(form) == 1 else "a.jsonl"
    assert read(name, gzip.compress(content) if zipped else content) == texts


@seed(0)
@SEEDED
@given(
    TEXTS, st.sampled_from(["lines", "array", ","]), st.integers(0, 200), st.binary(max_size=3), st.booleans()
)
def test_a_damaged_file_is_read_or_refused_by_name(read, texts, form, at, junk, cut):
    content, name = as_text(texts, form, "prompt", False).encode(), "a.csv" if form == "," else "a.json"
    at %= len(content)
    try:
        assert all(text.strip() for text in read(name, content[:at] + junk + (b"" if cut else content[at:])))
    except DDTreeError as error:
        assert name in str(error)


@seed(0)
@SEEDED
@given(
    st.dictionaries(KEYS, VALUES, max_size=4),
    st.fixed_dictionaries(
        {
            "chat": st.booleans(),
            "row_settings": st.booleans(),
            "answers": st.sampled_from(["generated", "logged"]),
            "field": st.sampled_from([None, None, "data", "body.prompt"]),
        }
    ),
)
def test_any_row_gives_a_prompt_or_an_error_that_names_its_file(read, row, options):
    for copies in (1, 2):  # A file's only object may be a whole table.
        try:
            assert all(
                len(prompt) for prompt in read("a.jsonl", json.dumps(row).encode() * copies, **options)
            )
        except DDTreeError as error:
            assert ("a.jsonl" if copies == 1 or "no prompts" in str(error) else "a.jsonl, line 1") in str(
                error
            )
