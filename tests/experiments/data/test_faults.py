import gzip
import sys
import tracemalloc

import pyarrow as pa
import pytest
from pyarrow import parquet
from pydantic import ValidationError

from ddtree import DDTreeError
from ddtree.experiments.data import DataSettings, faults, files
from tests.cli import write_jsonl
from tests.experiments.data.common import load

GOOD = b'{"prompt": "a"}\n'
BROKEN = [
    ("a.jsonl", GOOD + b'\n{"prompt": "b', "line 3: broken JSON: Unterminated string"),
    ("a.jsonl", GOOD + b'{"prompt": "b"\n' + GOOD, "line 2: broken JSON"),
    ("a.json", b"[\n" + GOOD, "line 1: broken JSON: .* at line 3"),
    ("a.jsonl", b'["a", "b"]\n["c"]', "line 2: more follows the array"),
    ("a.jsonl", GOOD + b'{"prompt": " "}', "line 2: the prompt is empty"),
    ("a.jsonl", b'{"prompt": null}', "line 1: the prompt is empty"),
    ("a.jsonl", b'{"turns": ["a", ""]}', "line 1: a later turn is empty"),
    ("a.jsonl", b'{"prompt": 5}', "line 1: `prompt` must hold text.* not int"),
    ("a.jsonl", b'{"prompt": [1, "a"]}', "line 1: .* not int and str"),
    ("a.jsonl", b'{"ask": "a"}', "line 1: .* only `ask`.*data.field"),
    ("a.jsonl", b'{"question": "a", "problem": "b"}', "line 1: .* both `question` and `problem`"),
    ("a.jsonl", b'{"prompt": "a", "prompt": "b"}', "line 1: `prompt` appears twice"),
    ("a.jsonl", b'{"role": "user", "content": "a"}', "line 1: this is one message"),
    ("a.jsonl", b'[{"role": "cook", "content": "a"}]', "line 1: message 1: .* not 'cook'"),
    ("a.jsonl", b'[{"role": "assistant", "content": "a"}]', "line 1: .* no user message"),
    ("a.jsonl", b'[{"role": "user", "content": [{"type": "image_url"}]}]', "line 1: .* not image_url"),
    ("a.jsonl", b'{"prompt": "a", "tools": [1]}', "line 1: `tools` must be"),
    ("a.jsonl", GOOD + b'{"prompt": "a", "x": ' + b"[" * 70 + b"]" * 70 + b"}", "line 2: .* nests deeper"),
    ("a.jsonl", GOOD + b"[" * 100_000, "line 2: .* nests deeper"),
    ("a.csv", b"ask,kind\na,text\nb,code\n", "line 1: no header"),
    ("a.csv", b"prompt,Prompt\na,b\n", "line 1: two columns"),
    ("a.csv", b'id,prompt\n1,"a\nb"\n2,c, d\n', "line 4: the header has 2 cells and this row 3"),
    ("a.csv", b'id,prompt\n1,a\n2,"b\n3,c\n', "line 3: unbalanced quotes"),
    ("a.txt", b"a\n" + b"b" * files.SAMPLE_BYTES + b"\n\xff", "line 3: this is not utf-8 text"),
    ("a.txt", "a\nb".encode("utf-16")[:-1], "line 2: this is not utf-16 text"),
    ("a.xlsx", b"PK\x03\x04\x14\0\0\0\xff", "isn't text"),
    ("a.yaml", b"prompt: a", ".yaml files are not read"),
    ("a.jsonl.gz", gzip.compress(GOOD * 9)[:-9], "can't read it: Compressed file ended"),
    ("a.parquet", b"PAR1 and no more", "broken Parquet"),
    ("a.csv", b"prompt\n\n", "holds no prompts"),
    ("a.json", b"[]", "holds no prompts"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=[row[2] for row in BROKEN])
def test_a_broken_file_is_named_with_its_line_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DDTreeError, match=message) as caught:
        load(tmp_path / name)
    assert str(caught.value).startswith(str(tmp_path / name))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"field": "ask"}, "line 1: the row has no `ask`, only `turns`"),
        ({"turns": 2, "chat": False}, "line 1: later turns need a chat template"),
    ],
)
def test_options_that_do_not_suit_the_file(tmp_path, options, message):
    with pytest.raises(DDTreeError, match=message):
        load(write_jsonl(tmp_path / "a.jsonl", [{"turns": ["a", "b"]}]), **options)


@pytest.mark.parametrize(
    "options",
    [
        {"limit": -1},
        {"limit": True},
        {"turns": 0},
        {"chat": "no"},
        {"encoding": "klingon"},
        {"chat_template_kwargs": {"enable_thinking": "off"}},
        {"limt": 1},
    ],
)
def test_a_bad_setting_is_refused_by_its_key(options):
    with pytest.raises(ValidationError) as caught:
        DataSettings(**options)
    assert {error["loc"][0] for error in caught.value.errors()} == set(options)


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "start", "unit", "limit", "message"),
    [
        ("a.txt.gz", b"", b"a", "MAX_FILE_BYTES", "more than the limit of 1,000 bytes"),
        ("a.txt.gz", b"", b"a\n", "MAX_ROWS", "more than the limit of 1,000 rows; set data.limit"),
        ("a.txt.gz", b"a\n", b"a", "MAX_ROW_CHARS", "line 2: the row is longer"),
        ("a.csv.gz", b"prompt\n", b"a", "MAX_ROW_CHARS", "line 2: the row is longer"),
        ("a.jsonl.gz", GOOD + b'{"prompt": "', b"a", "MAX_ROW_CHARS", "line 2: the row is longer"),
        ("a.jsonl.gz", GOOD + b'{"prompt": [', b"1,", "MAX_ROW_CHARS", "line 2: the row is longer"),
    ],
)
def test_a_file_past_a_limit_is_refused_without_being_held(
    tmp_path, monkeypatch, name, start, unit, limit, message
):
    monkeypatch.setattr(faults, limit, 1000)
    (tmp_path / name).write_bytes(gzip.compress(start + unit * (12_000_000 // len(unit)), 1))

    def refuse():
        with pytest.raises(DDTreeError, match=message):
            load(tmp_path / name)

    assert peak_bytes(refuse) < 8_000_000


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '{"prompt": 5}\n' * 11),
        ("a.json", str([{"prompt": 5}] * 11).replace("'", '"')),
        ("a.tsv", "id\tprompt\n" + '1\t" \n"\n' * 11),
    ],
)
def test_too_many_rows_are_refused_before_any_is_read(tmp_path, monkeypatch, name, text):
    """Every row is broken, so reading one gives another error."""
    (tmp_path / name).write_text(text)
    for limit, message in {10: "more than the limit of 10 rows", 11: "must hold text|is empty"}.items():
        monkeypatch.setattr(faults, "MAX_ROWS", limit)
        with pytest.raises(DDTreeError, match=message):
            load(tmp_path / name)


def test_a_small_parquet_file_of_repeated_rows_counts_at_its_full_size(tmp_path, monkeypatch):
    monkeypatch.setattr(faults, "MAX_FILE_BYTES", 100_000)
    parquet.write_table(pa.table({"prompt": ["a" * 1000] * 1000}), tmp_path / "a.parquet")
    assert len(load(tmp_path / "a.parquet", limit=50)) == 50
    with pytest.raises(DDTreeError, match="more than the limit of 100,000 bytes"):
        load(tmp_path / "a.parquet")


@pytest.mark.parametrize(
    ("name", "start", "row", "end"),
    [
        ("a.jsonl", "", '{"prompt": "a"}\n', ""),
        ("a.json", "[", '"a",', '"a"]'),
        ("a.csv", "id,prompt\n", "1,a\n", ""),
    ],
)
def test_ten_times_the_rows_take_ten_times_the_work(tmp_path, name, start, row, end):
    def calls(rows):
        (tmp_path / name).write_text(start + row * rows + end)
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            assert len(load(tmp_path / name)) >= rows
        finally:
            sys.setprofile(None)
        return len(events)

    calls(1)  # fills caches
    fixed = calls(50)
    assert 9 < (calls(1050) - fixed) / (calls(150) - fixed) < 11
