import json
from dataclasses import replace

import pytest

from ddtree.experiments.compare import study
from ddtree.experiments.compare.arms import Generation
from ddtree.experiments.compare.summary import by_kind_of_text
from ddtree.recordings.splits import Markers
from tests.cli import read_jsonl, run, write_jsonl
from tests.tiny import drafter_config, save_drafter, save_target

PROMPTS = [[3, 4, 5], [5], [7, 3, 3], [4, 4]]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    save_target(folder / "target", "llama", vocab_size=8)
    save_drafter(folder / "drafter", drafter_config(vocab_size=8))
    return [f"{role}.path={folder / role}" for role in ("target", "drafter")]


@pytest.fixture
def job(models, tmp_path, monkeypatch):
    """job(name, rows, ...) runs the main job, and gives its summary's arms or its error."""
    monkeypatch.setattr("ddtree.analysis.report.page.save", lambda _, stem: stem.with_suffix(".png").touch())

    def start(name, rows, *more):
        data = f"data.path={write_jsonl(tmp_path / f'{name}.jsonl', rows)}"
        usual = ["target.device=cpu", "tree=ddtree", "sampling.max_tokens=12", "sampling.ignore_eos=true"]
        error = run(*models, data, *usual, f"hydra.run.dir={tmp_path / name}", *more)
        return error or json.loads((tmp_path / name / "summary.json").read_text())["arms"]

    return start


def test_a_difference_from_plain_decoding_is_shown_unless_it_is_a_near_tie(
    job, tmp_path, capsys, monkeypatch
):
    rows = [{"prompt_token_ids": ids} for ids in PROMPTS[:2]]
    arm = job("a", rows)["ddtree"]
    assert arm["differences"] == [] and arm["phases"]["answer"]["rounds"] == arm["rounds"]

    file = tmp_path / "a/results/ddtree/000001.json"
    row = json.loads(file.read_text())
    row["token_ids"][5] = changed = (row["token_ids"][5] + 1) % 8
    file.write_text(json.dumps(row))
    (found,) = job("a", rows)["ddtree"]["differences"]
    assert (found["index"], found["position"], found["token"]) == (1, 5, changed)
    printed = capsys.readouterr().out
    assert "no: 1 of 2 differ" in printed and "logit gap" in printed
    assert f"<td>{found['gap']:.2f}</td>" in (tmp_path / "a/report.html").read_text()

    monkeypatch.setattr("ddtree.experiments.compare.lossless.TIE_GAP", 2 * found["gap"])
    job("a", rows)
    printed = capsys.readouterr().out
    assert "near ties, in 1 of 2" in printed and "no:" not in printed and "logit gap" not in printed

    del row["token_ids"][5]
    file.write_text(json.dumps(row))
    assert f"{file} is damaged" in job("a", rows)


def test_rows_keep_their_settings_fields_and_text(job, tmp_path):
    rows = [
        {"prompt_token_ids": ids, "max_tokens": 4 + n, "topic": "xy"[n % 2]} for n, ids in enumerate(PROMPTS)
    ]
    arm = job("a", rows, "data.row_settings=true", "batch_size=2")["ddtree"]
    assert {name: part["tokens"] for name, part in arm["splits"]["topic"].items()} == {"x": 4 + 6, "y": 5 + 7}
    assert arm["prompts_equal_to_plain"] == 4
    last = read_jsonl(tmp_path / "a/generations.jsonl")[-1]
    assert last["text"].split()[0] in (tmp_path / "a/decoded.txt").read_text().split("t4 t4\n")[-1]


def test_logged_answers_are_scored_as_live_decoding_of_them_would_be(job, tmp_path, monkeypatch):
    generated = job(
        "live", [{"prompt": "t3 t4"}, {"prompt": "t5"}], "data.chat=false", "sampling.temperature=1.5"
    )
    live = read_jsonl(tmp_path / "live/generations.jsonl")[-2:]
    answers = iter(row["token_ids"] for row in live)
    start_run = study.start_run
    monkeypatch.setattr(
        study, "start_run", lambda *args: [replace(r, answer=next(answers)) for r in start_run(*args)]
    )
    monkeypatch.setattr(
        "ddtree.engine.Engine.as_completed", lambda *_: pytest.fail("something was generated")
    )
    rows = [{"prompt": "t3 t4", "response": "t6"}, {"prompt": "t5", "response": "t6"}]
    cache = f"recordings.folder={tmp_path / 'recordings'}"
    scored = job("logged", rows, "data.chat=false", "data.answers=logged", cache)
    assert list(scored) == ["chain", "ddtree"] and scored["ddtree"]["tokens_per_s"] is None
    assert "prompts_equal_to_plain" not in scored["ddtree"]
    assert all(scored[arm]["survival"] == generated[arm]["survival"] for arm in scored)
    assert scored["ddtree"]["rounds"] < scored["chain"]["rounds"]


def test_rounds_are_split_where_the_reasoning_and_a_tool_call_end():
    think, end, call, end_call = 8, 9, 10, 11
    tokens = {"prompt_token_ids": [think, end, 3, think], "token_ids": [1, 1, end, call, 2, end_call, 2, 2]}
    rest = dict(arm="a", index=0, text="", logprobs=[], finish_reason="stop", source="s", turn=1, seconds=1.0)
    row = Generation(**tokens, accept_lengths=[1, 2, 1, 2, 2], **rest)
    parts = by_kind_of_text([row], Markers((think, end), (call, end_call)), [{}])
    found = {label: (part.tokens, part.rounds) for own in parts.values() for label, part in own.items()}
    assert found == {"reasoning": (3, 2), "answer": (5, 3), "tool call": (2, 1), "prose": (6, 4)}
