import gzip
import json
import warnings

import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.cli import write_jsonl
from tests.experiments.data.common import assistant, load, prompts, user

# A file that is read rightly draws no warning, unless its test expects one.
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SYSTEM = {"role": "system", "content": "Be brief"}
DEVELOPER = SYSTEM | {"role": "developer"}
TOOLS = [{"type": "function", "function": {"name": "add"}}]
PARTS = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]


def call(arguments):
    return assistant("") | {"tool_calls": [{"id": "1", "function": {"name": "add", "arguments": arguments}}]}


def said(*pairs):
    return [{"from": who, "value": text} for who, text in pairs]


RESULT = {"role": "tool", "content": "3", "tool_call_id": "1"}
FORMS = {
    **{
        name: ({"id": 7, name: "a"}, [user("a")])
        for name in ("prompt", "question", "problem", "text", "Query")
    },
    "prompt over text": ({"text": "a b", "prompt": "a"}, [user("a")]),
    "string": ("a", [user("a")]),
    "messages": ({"messages": [SYSTEM, user("a")]}, [SYSTEM, user("a")]),
    "bare messages": ([SYSTEM, user("a")], [SYSTEM, user("a")]),
    "messages in prompt": ({"prompt": [user("a")]}, [user("a")]),
    "developer": ({"messages": [SYSTEM | {"role": "Developer"}, user("a")]}, [DEVELOPER, user("a")]),
    "system field": ({"system": "Be brief", "prompt": "a"}, [SYSTEM, user("a")]),
    "trailing answer": (
        {"messages": [user("a"), assistant("b"), user("c"), assistant("d")]},
        [user("a"), assistant("b"), user("c")],
    ),
    "parts": ({"messages": [user(PARTS)]}, [user(PARTS)]),
    "tool result": (
        {"messages": [user("a"), call('{"x": 1}') | {"content": None}, RESULT]},
        [user("a"), call('{"x": 1}') | {"content": None}, RESULT],
    ),
    "batch": ({"custom_id": "1", "body": {"model": "m", "messages": [user("a")]}}, [user("a")]),
    "sharegpt": (
        {"conversations": said(("system", "Be brief"), ("human", "a"), ("gpt", "b"))},
        [SYSTEM, user("a")],
    ),
    "turns": ({"turns": ["a", "b"]}, [user("a")]),
    "alpaca": ({"instruction": "a", "input": "b", "output": "c", "text": "a b c"}, [user("a\n\nb")]),
    "alpaca without input": ({"instruction": "a", "input": ""}, [user("a")]),
    "self-instruct": ({"instruction": "a", "instances": [{"input": "b"}]}, [user("a\n\nb")]),
    "ids": ({"prompt_token_ids": [3, 0, 5]}, [3, 0, 5]),
    "bare ids": ([3, 0, 5], [3, 0, 5]),
}


@pytest.mark.parametrize(("row", "prompt"), FORMS.values(), ids=FORMS)
def test_each_form_in_each_container(tmp_path, row, prompt):
    assert prompts(write_jsonl(tmp_path / "a.jsonl", [row, row])) == [prompt, prompt]
    for name, content in {"array.jsonl": [row, row], "wrapped.json": {"data": [row, row]}}.items():
        (tmp_path / name).write_text(json.dumps(content, indent=2))
        assert prompts(tmp_path / name) == [prompt, prompt]
    if isinstance(row, dict):
        parquet.write_table(pa.Table.from_struct_array(pa.array([row, row])), tmp_path / "a.parquet")
        (tmp_path / "a.parquet.gz").write_bytes(gzip.compress((tmp_path / "a.parquet").read_bytes()))
        assert prompts(tmp_path / "a.parquet") == prompts(tmp_path / "a.parquet.gz") == [prompt, prompt]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "a, b\n\n  \nc; d  \n"),
        ("a.csv", "prompt\na, b\nc; d"),
        ("a.CSV", 'sep=;\nid;Prompt\n1;a, b\n;\n2;"c; d"\n'),
        ("a.csv", 'Prompt\n\nid,question\n1,"a, b"\nid,question\n2,c; d\n'),
        ("a.csv", 'Exported,today\n,\nid, prompt,\n1, "a, b",\n2, c; d,\n'),
        ("a.tsv", "prompt\tkind\na, b\ttext\nc; d\ttext\n"),
        ("a.txt", "id\tprompt\n1\ta, b\n2\tc; d\n"),
        ("a.json", '[\n"a, b",\n"c; d",\n]\n'),
        ("a.txt", '{"prompt": "a, b"}\n{"prompt": "c; d"}'),
        ("a.json", '{"prompt": "a, b"},\n\n\ufeff{\n"prompt": "c; d"\n}'),
    ],
)
def test_files_as_people_save_them(tmp_path, name, text):
    warnings.filterwarnings("ignore", ".*left out as a title")
    (tmp_path / name).write_text(text, encoding="utf-8")
    assert prompts(tmp_path / name, chat=False) == ["a, b", "c; d"]


def test_cells_hold_lists_as_json(tmp_path):
    (tmp_path / "a.csv").write_text(
        'messages,input_ids\n"[{""role"": ""user"", ""content"": ""a""}]","[1, 2]"\n'
    )
    assert prompts(tmp_path / "a.csv") == [[user("a")]]
    assert prompts(tmp_path / "a.csv", field="input_ids") == [[1, 2]]


@pytest.mark.parametrize(
    ("page", "text"),
    [
        ("cp1252", "Où est la bibliothèque \u2013 près du café, s\u2019il vous plaît ?"),
        ("cp1251", "Объясни, почему небо голубое, и приведи три примера из повседневной жизни человека."),
    ],
)
def test_a_code_page_is_found_and_named(tmp_path, page, text):
    (tmp_path / "a.txt").write_bytes(text.encode(page))
    with pytest.warns(UserWarning, match=f"read as {page}"):
        assert prompts(tmp_path / "a.txt", chat=False) == [text]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_unicode_needs_no_mark_and_draws_no_warning(tmp_path, encoding):
    (tmp_path / "a.csv").write_bytes("id,prompt\n1,Explain 天空 in a café".encode(encoding))
    assert prompts(tmp_path / "a.csv", chat=False) == ["Explain 天空 in a café"]


@pytest.mark.parametrize("text", ["BM25 or embeddings?", "%PDF-1.7 is what?", "Why \x1b[31mé\x1b[0m?"])
def test_text_that_a_detector_takes_for_a_binary_file_is_read(tmp_path, text):
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    assert prompts(tmp_path / "a.txt", chat=False) == [text]


def test_data_encoding_overrides_the_guess(tmp_path):
    (tmp_path / "a.txt").write_bytes("proč".encode("cp1250"))
    assert prompts(tmp_path / "a.txt", chat=False, encoding="cp1250") == ["proč"]


def test_field_tools_and_turns(tmp_path):
    row = {"Ask": "a", "meta": {"q": "b"}, "turns": ["c", "d", "e"], "tools": TOOLS}
    file = write_jsonl(tmp_path / "a.jsonl", [row])
    assert [prompts(file, field=field) for field in ("ask", "meta.q")] == [[[user("a")]], [[user("b")]]]
    assert load(file)[0].tools == TOOLS
    assert [load(file, turns=n)[0].later_turns for n in (1, 2, None)] == [(), ("d",), ("d", "e")]


def test_sources_and_the_limit_per_file(tmp_path):
    names = ["gsm8k/test.jsonl", "mt/question.jsonl", "x/mine.v2.jsonl", "y/train.jsonl", "y/dev.jsonl"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_jsonl(tmp_path / name, ["a", "b"])
    examples = load([tmp_path / name for name in names], limit=1, sets=["gsm8k"])
    assert [example.source for example in examples] == ["gsm8k", "mt", "mine", "y/train", "y/dev"]
    assert {example.source for example in load()} == {"builtin"}


def test_the_files_that_the_shipped_drafter_learned_from_give_the_same_prompts(tmp_path):
    """Rows of our own, with the fields of GSM8K, GPTeacher and Self-Instruct."""
    math = write_jsonl(tmp_path / "train.jsonl", [{"question": "Ann\u2019s 3 pens?", "answer": "3\n#### 3"}])
    teacher = tmp_path / "codegen-instruct.json"
    tasks = [{"instruction": "Sort it.", "input": text, "response": "No."} for text in ("list: 2, 1", "")]
    teacher.write_text(json.dumps(tasks, indent=4))
    seeds = [
        {"id": "seed_task_0", "name": "rhyme", "instruction": "Rhyme.", "is_classification": False}
        | {"instances": [{"input": text, "output": "hat"}]}
        for text in ("cat ", "")
    ]
    expected = ["Ann\u2019s 3 pens?", "Sort it.\n\nlist: 2, 1", "Sort it.", "Rhyme.\n\ncat ", "Rhyme."]
    files = [math, teacher, write_jsonl(tmp_path / "seed_tasks.jsonl", seeds)]
    assert prompts(files) == [[user(text)] for text in expected]
