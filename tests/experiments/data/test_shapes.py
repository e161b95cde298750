"""Files as pandas, `datasets` and fine-tuning tools export them. No text is dropped in silence."""

import json

import datasets
import pandas
import pytest

from ddtree import DDTreeError
from ddtree.experiments.data import faults
from tests.cli import write_jsonl
from tests.experiments.data.common import assistant, load, prompts, user

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SYSTEM = {"role": "system", "content": "Be brief"}
TEXTS = ["Add 1, 2", 'Say "hi"\n twice']


def tool(name, parameter):
    return {"function": {"name": name, "parameters": {"properties": {parameter: {"type": "string"}}}}}


# Their messages and tools have different keys, which tables pad or save as JSON.
CHATS = [
    {"messages": [user("it's a") | {"name": "Ann"}, assistant("b"), user("c")], "tools": [tool("f", "x")]},
    {"messages": [user("d")], "tools": [tool("g", "y")]},
]


def write(folder, content):
    (folder / "a.json").write_text(json.dumps(content, indent=1))
    return folder / "a.json"


@pytest.mark.parametrize("index", [[0, 1], ["x", "y"]])
@pytest.mark.parametrize("orient", ["columns", "index", "split", "records", "table"])
def test_each_json_layout_of_pandas(tmp_path, orient, index):
    pandas.DataFrame({"kind": ["p", "q"], "prompt": TEXTS}, index).to_json(tmp_path / "a.json", orient=orient)
    examples = load(tmp_path / "a.json", chat=False)
    assert [(example.prompt, example.fields["kind"]) for example in examples] == [
        *zip(TEXTS, "pq", strict=True)
    ]


def test_columns_as_lists_are_rows(tmp_path):
    assert prompts(write(tmp_path, {"prompt": ["A", "B"], "id": [1, 2]}), chat=False) == ["A", "B"]
    assert prompts(write(tmp_path, {"messages": [[user("a")], [user("b")]]})) == [[user("a")], [user("b")]]
    assert prompts(write(tmp_path, {"0": "A", "1": "B"}), chat=False) == ["A", "B"]


def test_a_list_that_may_be_turns_or_prompts_is_named(tmp_path):
    file = write(tmp_path, {"prompt": ["A", "B"], "id": 1})
    with pytest.warns(UserWarning, match="`prompt` is read as one conversation's turns"):
        assert prompts(file) == [[user("A")]]
    assert load(file, turns=None)[0].later_turns == ("B",)
    assert load(write(tmp_path, {"turns": ["A", "B"], "reference": ["a", "b"]}))[0].cut_turns == 1


def test_a_missing_value_from_pandas_is_no_text(tmp_path):
    rows = pandas.DataFrame([{"instruction": "a"}, {"instruction": "b", "input": 2.5}]).to_dict("records")
    assert prompts(write(tmp_path, rows), chat=False) == ["a", "b\n\n2.5"]


@pytest.mark.parametrize(
    ("maker", "method", "name"),
    [
        ("pandas", "to_csv", "a.csv"),
        ("pandas", "to_parquet", "a.parquet"),
        ("from_list", "to_json", "a.jsonl"),
        ("from_list", "to_parquet", "a.parquet"),
        ("from_json", "to_parquet", "a.parquet"),
    ],
)
def test_conversations_and_tools_survive_an_export(tmp_path, maker, method, name):
    make = {
        "pandas": lambda: pandas.DataFrame(CHATS),
        "from_list": lambda: datasets.Dataset.from_list(CHATS),
        "from_json": lambda: datasets.Dataset.from_json(
            str(write_jsonl(tmp_path / "in.jsonl", CHATS)), cache_dir=str(tmp_path)
        ),
    }
    getattr(make[maker](), method)(tmp_path / name)
    assert [{"messages": e.prompt, "tools": e.tools} for e in load(tmp_path / name)] == CHATS


@pytest.mark.parametrize(
    "row", [CHATS[0], {"prompt": CHATS[0]["messages"]}, {"turns": ["a", "b"]}, {"input_ids": [1, 2]}]
)
def test_lists_that_datasets_writes_into_csv_are_refused(tmp_path, row):
    datasets.Dataset.from_list([row]).to_csv(tmp_path / "a.csv")
    with pytest.raises(DDTreeError, match=r"line 2: .* as NumPy prints it.*save JSONL or Parquet"):
        load(tmp_path / "a.csv")


EARLIER = [user("a"), assistant("b"), user("c")]
TUNING_FORMATS = {
    "alpaca history": (
        {"instruction": "c", "history": [["a", "b"]], "system": "Be brief"},
        [SYSTEM, *EARLIER],
    ),
    "history in a cell": ({"query": "c", "history": '[["a", "b"]]', "response": "d"}, EARLIER),
    "text for content": ({"messages": [{"role": m["role"], "text": m["content"]} for m in EARLIER]}, EARLIER),
    "preference": ({"prompt": [user("a")], "chosen": [assistant("b")], "rejected": []}, [user("a")]),
    "prompt beside messages": ({"prompt": "a", "messages": EARLIER}, EARLIER),
    "messages as text": ({"prompt": json.dumps(EARLIER)}, EARLIER),
    "responses": ({"model": "m", "instructions": "Be brief", "input": "a"}, [SYSTEM, user("a")]),
    "gemini": (
        {
            "systemInstruction": {"parts": ["Be brief"]},
            "contents": [{"role": "user", "parts": [{"text": "a"}]}],
        },
        [SYSTEM | {"content": ["Be brief"]}, user([{"text": "a"}])],
    ),
}


@pytest.mark.parametrize(("row", "prompt"), TUNING_FORMATS.values(), ids=TUNING_FORMATS)
def test_fine_tuning_formats(tmp_path, row, prompt):
    assert prompts(write_jsonl(tmp_path / "a.jsonl", [row, row])) == [prompt, prompt]
    assert prompts(write(tmp_path, row)) == [prompt]


@pytest.mark.parametrize(
    ("content", "options", "name"),
    [
        ({"question": "Who?", "context": "Ann did."}, {}, "context"),
        ({"question": "Who?", "choices": ["Ann", "Bo"]}, {}, "choices"),
        ({"text": "My set", "data": [{"prompt": "a"}]}, {}, "data"),
        ({"prompt": "Translate", "input": "Hallo"}, {}, "input"),
        ({"instruction": "Add", "input": "1 2", "context": "In base 3"}, {}, "context"),
        ({"messages": [SYSTEM, user("a")], "system": "Be long"}, {}, "system"),
        ({"messages": [user("a")], "functions": [{"name": "f"}]}, {}, "functions"),
        ({"messages": EARLIER, "history": [["x", "y"]]}, {}, "history"),
        ({"prompt": "What is this?", "images": ["cat.png"]}, {}, "images"),
        ({"prompt": "a", "system": "Be brief"}, {"chat": False}, "system"),
        ({"prompt": "a", "history": [["x", "y"]]}, {"chat": False}, "history"),
        ({"system": "Be brief", "prompts": ["a"]}, {}, "system"),
        ({"instruction": "Be brief", "questions": ["A"]}, {"field": "questions"}, "instruction"),
    ],
)
def test_text_that_is_left_out_is_named(tmp_path, content, options, name):
    with pytest.warns(UserWarning, match=f"a.json, line 1: `{name}` .*left out"):
        assert len(load(write(tmp_path, content), **options)) == 1


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"instruction": "Be brief", "questions": ["A"]}, "both `instruction` and a list of `questions`"),
        ({"messages": [user("a"), {"role": "user", "utterance": "b"}]}, "message 2: .* only `utterance`"),
        ({"instruction": "a", "history": ["b", "c"]}, "`history` must be a list of .* pairs"),
        ({"train": [{"prompt": "a"}], "test": [{"prompt": "b"}]}, "only `train`, `test`.*data.field"),
        ({"columns": ["prompt"], "data": [["a", "b"]]}, "a row of `data` has another length"),
        ([{"prompt": "a"}, {"prompt": ""}], "item 2: the prompt is empty"),
    ],
)
def test_a_shape_that_cannot_be_told_is_refused(tmp_path, content, cause):
    with pytest.raises(DDTreeError, match=cause):
        load(write(tmp_path, content))


def test_data_field_chooses_among_lists_of_rows(tmp_path):
    file = write(tmp_path, {"train": [{"prompt": "a"}], "test": [{"prompt": "b"}, {"prompt": "c"}]})
    assert prompts(file, field="test", chat=False) == ["b", "c"]


@pytest.mark.parametrize("indent", [None, 1])
def test_the_limit_on_a_row_is_not_one_on_the_object_that_wraps_the_rows(tmp_path, monkeypatch, indent):
    monkeypatch.setattr(faults, "MAX_ROW_CHARS", 100)
    (tmp_path / "a.json").write_text(json.dumps({"data": [{"prompt": "a"}] * 50}, indent=indent))
    assert len(load(tmp_path / "a.json")) == 50


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "id,prompt,notes\n1,Add 1, 2 and 3\n", "line 2: the prompt seems to be cut at a ','"),
        ("a.csv", "prompt,\nAdd 1, 2\nAdd 3, 4\n", "line 2 and 1 more: the prompt seems to be cut"),
        ("a.csv", 'id,prompt,notes\n"1",Add 1, 2 and 3\n', "line 2: the prompt seems to be cut"),
        ("a.tsv", 'id\tprompt\n1\t"Hi\n2\tOne\n3\tIt is 5"\n', "line 2: a quote makes one cell of lines"),
        ("a.csv", "id,prompt,notes\n1,Dear Ann\nHello,Bo,x\n", "line 2: the row has fewer cells"),
        ("a.csv", "Define these\nprose\ntext\nverse\n", "line 1 and 1 more: left out as a title.* line 3"),
        ("a.csv", "id,prompt\n1,\"['Write', 'Shorten']\"\n", "line 2: `prompt` looks like a list"),
        ("a.jsonl", '{"instruction": null, "input": "1 2"}', "line 1: `instruction` has no value"),
        ("a.txt", "id,prompt\n1,Hi\n", "line 1: this looks like a header"),
    ],
)
def test_a_file_that_parses_but_looks_broken_draws_a_warning(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.warns(UserWarning, match=f"{name}, {cause}"):
        load(tmp_path / name)


def test_a_good_table_draws_none(tmp_path):
    (tmp_path / "a.tsv").write_text('id\tprompt\tnotes\n1\t"def f():\n\t\treturn 1"\t a note\n')
    assert prompts(tmp_path / "a.tsv", chat=False) == ["def f():\n\t\treturn 1"]
