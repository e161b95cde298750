import csv
import json
import multiprocessing
import os
import shlex
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from ddtree import DDTreeError, Engine, SamplingParams, diagnose, load_recording, replay
from ddtree.analysis.sweep.example import example_round
from ddtree.builders import TreeSpec
from ddtree.drafters.block import BlockDrafter
from ddtree.experiments.record.recordings import identify
from ddtree.recordings import Rounds, Trace
from ddtree.tree import Lattice
from tests.cli import run, settings, write_jsonl
from tests.drafters.common import dspark, save_random
from tests.tiny import drafter_config, drafter_tensors, save_drafter, save_target

PROMPTS = [[3, 4, 5], [5], [7, 3, 3], [4, 4], [6, 5, 4, 3]]
GRID = [
    "sweep.trees=[chain,ddtree]",
    "sweep.budgets=[3,12]",
    "sweep.widths=[2,null]",
    "sweep.block_sizes=[3,5]",
]
BARE = ["sweep.report=false", "cost.concurrency=[]"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A pair with 8 tokens, so that a random drafter is often right on some branch."""
    folder = tmp_path_factory.mktemp("sweep")
    save_target(folder / "target", "llama", vocab_size=8)
    save_drafter(folder / "drafter", drafter_config(vocab_size=8))
    write_jsonl(folder / "=$a_$<b>.jsonl", [{"prompt_token_ids": ids} for ids in PROMPTS])
    return folder


@pytest.fixture(scope="module")
def pair(home):
    paths = [f"{role}.path={home / role}" for role in ("target", "drafter")]
    sampling = ["sampling.max_tokens=12", "sampling.ignore_eos=true", "sampling.temperature=1.5"]
    return [*paths, f"data.path='{home}/=$a_$<b>.jsonl'", "target.device=cpu", "tree=ddtree", *sampling]


@pytest.fixture(scope="module")
def sweep(pair):
    def start(folder, *more, recordings=None):
        where = f"hydra.{'sweep' if '-m' in more else 'run'}.dir={folder}"
        cache = f"recordings.folder={recordings or folder / 'recordings'}"
        return run("+experiment=sweep", *pair, *GRID, where, cache, *more)

    return start


@pytest.fixture(scope="module")
def single(home, sweep):
    assert sweep(home / "single", *BARE) == 0
    return home / "single"


def results(folder):
    return {name: (folder / name).read_text() for name in ("sweep.json", "sweep.csv")}


def test_the_table_holds_the_rounds_of_live_decoding(home, single):
    rows = list(csv.DictReader((single / "sweep.csv").read_text().splitlines()))
    assert len(rows) == 16 and len({row["rounds"] for row in rows}) > 3
    for row in (rows[1], rows[-1], rows[-4]):
        options = {name: int(row[name]) for name in ("budget", "width", "block_size") if row[name]}
        engine = Engine.from_pretrained(
            home / "target", home / "drafter", row["tree"], device="cpu", **options
        )
        outputs = engine.generate(PROMPTS, SamplingParams(12, 1.5, seed=0, ignore_eos=True))
        rounds = sum(output.rounds for output in outputs)
        assert (int(row["tokens"]), int(row["rounds"]), float(row["accept_length"])) == (
            60,
            rounds,
            60 / rounds,
        )


def test_another_run_replays_with_no_model_until_the_weights_change(sweep, single, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "ddtree.experiments.record.models.Models.load", lambda cfg: pytest.fail("a model was loaded")
    )
    assert sweep(tmp_path / "again", *BARE, recordings=single / "recordings") == 0
    assert results(tmp_path / "again") == results(single)
    config = drafter_config(vocab_size=8)
    other = save_drafter(tmp_path / "drafter", config, drafter_tensors(config, seed=1))
    with pytest.raises(pytest.fail.Exception, match="a model was loaded"):
        sweep(tmp_path / "other", *BARE, f"drafter.path={other}", recordings=single / "recordings")


def test_a_confidence_cut_gets_a_recording_of_its_own(sweep, tmp_path):
    drafter = save_random(tmp_path / "drafter", **dspark(vocab_size=8))
    common, deep = [*BARE, f"drafter.path={drafter}", "sweep.block_sizes=[5]", "sweep.budgets=[60]"], []
    for cut in (0, 1):
        folder = tmp_path / str(cut)
        assert sweep(folder, *common, f"drafter.min_confidence={cut}", recordings=tmp_path / "both") == 0
        deep.append(json.loads((folder / "sweep.json").read_text())["points"][-1]["survival"][1])
    assert deep[0] > deep[1] == 0


def test_the_configured_tree_is_swept_and_a_null_budget_is_one_size_live_too(
    pair, single, tmp_path, monkeypatch
):
    job = ["+experiment=sweep", *pair, *BARE, "tree=adaptive", "tree.budget=null", "data.limit=2"]
    job += [f"sweep.{axis}=[null]" for axis in ("budgets", "widths", "block_sizes")]
    assert run(*job, f"hydra.run.dir={tmp_path / 'a'}", f"recordings.folder={single / 'recordings'}") == 0
    found = json.loads((tmp_path / "a" / "sweep.json").read_text())
    assert [point["tree"] for point in found["points"]] == ["chain", "ddtree", "adaptive"]
    assert (found["diagnosed"]["tree"], found["diagnosed"]["nodes"]) == ("adaptive", 63)
    assert found["diagnosis"]["rounds"] == found["points"][-1]["rounds"]

    monkeypatch.delattr(BlockDrafter, "lattices_at")
    assert run(*job, f"hydra.run.dir={tmp_path / 'b'}", f"recordings.folder={tmp_path / 'none'}") == 0
    assert json.loads((tmp_path / "b" / "sweep.json").read_text())["points"] == found["points"]


def test_thinking_is_saved_and_splits_the_rounds(tmp_path):
    """The template opens the reasoning, or opens and closes it."""
    target = tmp_path / "target"
    save_target(target, "llama")
    words = (target / "tokenizer.json").read_text()
    (target / "tokenizer.json").write_text(words.replace('"t94"', '"<think>"').replace('"t95"', '"</think>"'))
    template = "{{ messages[0].content }} <think>{% if not enable_thinking %} </think>{% endif %}"
    (target / "chat_template.jinja").write_text(template)
    prompts = write_jsonl(tmp_path / "p.jsonl", [{"prompt": "t7 t8"}])
    job = ["+experiment=sweep", *GRID, *BARE, "tree=ddtree", "drafter.path=ngram", "sampling.max_tokens=4"]
    job += [f"target.path={target}", f"data.path={prompts}", f"recordings.folder={tmp_path / 'both'}"]
    for mode, phase in ((True, "reasoning"), (False, "answer")):
        switch = f"data.chat_template_kwargs.enable_thinking={mode}"
        assert run(*job, switch, f"hydra.run.dir={tmp_path / phase}") == 0
        found = json.loads((tmp_path / phase / "sweep.json").read_text())
        assert found["enable_thinking"] is mode
        assert {name: p["tokens"] for name, p in found["diagnosis"]["splits"]["phase"].items()} == {phase: 4}


def test_the_drawn_round_does_not_quote_the_prompt():
    """The drafter is right for 4 depths while the output copies the prompt, and then for 2."""
    prompt = list(range(10, 20))
    tokens, anchors = torch.tensor(prompt + prompt + list(range(30, 60))), torch.arange(40)[:, None]
    truth = tokens[(anchors + 10 + torch.arange(4)).clamp(max=49)]
    guess = (truth * (torch.arange(4) < torch.where(anchors < 10, 4, 2)))[:, :, None, None]
    trace = Trace("", tokens, 10, 0, 0.0, Lattice(guess, guess * 0.0, guess * 0))
    example = example_round(trace, TreeSpec("chain").builder(4), Rounds(np.array([5, 5] + [3] * 10)), None)
    assert len(example.path) == 3 and not example.quotes
    assert example.context == " ".join(map(str, range(30, 42)))


@pytest.mark.parametrize(
    "launcher", [["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"], ["hydra/launcher=submitit_local"]]
)
def test_shards_give_the_result_of_one_process(sweep, single, tmp_path, launcher):
    assert sweep(tmp_path, *BARE, *launcher, "sweep.shards=2", "sweep.shard=0,1", "-m") == 0
    (merged,) = tmp_path.glob("merged-*")
    assert results(merged) == results(single)


def test_a_refused_shard_leaves_no_merged_folder(sweep, tmp_path):
    assert "no position to draft" in sweep(tmp_path / "0", *BARE, "sweep.shards=2", "sweep.block_sizes=[1]")
    assert not list(tmp_path.glob("merged-*"))


def test_a_multirun_merges_each_setting_apart(sweep, single, tmp_path):
    axes = ["sweep.shard=0,1,2", "tree.budget=16,2", "-m"]
    assert sweep(tmp_path, *BARE, "sweep.shards=3", *axes, recordings=single / "recordings") == 0
    assert sorted(results(folder) == results(single) for folder in tmp_path.glob("merged-*")) == [False, True]


@pytest.mark.parametrize("place", ["texts", "block-5", "prompts"])
def test_a_killed_sweep_resumes_to_the_same_result(sweep, single, tmp_path, place):
    def die_while_writing():
        replace = Path.replace

        def fatal(partial, file):
            if file.parent.name == place and len(list(file.parent.glob("[!.]*"))) == 2:
                os.kill(os.getpid(), signal.SIGKILL)
            return replace(partial, file)

        Path.replace = fatal
        sweep(tmp_path, *BARE)

    child = multiprocessing.get_context("fork").Process(target=die_while_writing)
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL and not (tmp_path / "sweep.json").exists()
    kept = {file: file.stat().st_mtime_ns for file in tmp_path.rglob(f"{place}/[!.]*")}
    assert "sampling.seed was 0, is 1" in sweep(tmp_path, *BARE, "sampling.seed=1")
    assert sweep(tmp_path, *BARE) == 0
    assert results(tmp_path) == results(single)
    assert len(kept) == 2 and kept == {file: file.stat().st_mtime_ns for file in kept}


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("sweep.trees=[oak]", "unknown tree 'oak'"),
        ("sweep.budgets=[]", "sweep.budgets is empty"),
        ("sweep.block_sizes=[0]", "sweep.block_sizes must be"),
        ("sweep.shard=1", "below sweep.shards"),
        ("cost.concurrency=[0]", "cost.concurrency must be"),
        ("drafter.path=null", "needs a drafter"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_recorded(sweep, tmp_path, override, cause):
    assert cause in sweep(tmp_path, override)
    assert not (tmp_path / "recordings").exists()


def test_a_sweep_is_reported_and_can_be_redrawn(sweep, single, tmp_path):
    out, paper = tmp_path / "out", tmp_path / "paper"
    sizes = ["cost.concurrency=[1,2]", "cost.repeats=1"]
    mode = "data.chat_template_kwargs.enable_thinking=true"
    assert sweep(out, *sizes, mode, recordings=single / "recordings") == 0
    found = json.loads((out / "sweep.json").read_text())
    assert [row["concurrency"] for row in found["recommendations"]] == [1, 2] and found["enable_thinking"]
    page = (out / "report.html").read_text()
    assert "Verdict: too few rounds" in page and "<td>=$a_$&lt;b&gt;</td>" in page
    first_screen = page.partition("<img")[0]
    assert all(
        words in first_screen
        for words in (
            "Verdict",
            "times chain",
            "<pre>",
        )
    )
    assert page.count("<img") == len(list(out.glob("*.pdf"))) == 9

    redraw = "+experiment=paper_figures", f"paper.folder={paper}", f"hydra.run.dir={tmp_path / 'log'}"
    assert "holds none of" in run(*redraw)
    assert run(*redraw, f"paper.add=tiny:{out}") == 0
    assert json.loads((paper / "tiny" / "sweep.json").read_text())["example"]["context"] == ""
    for file in (*out.glob("*.png"), *out.glob("tables/*")):
        assert (paper / "tiny" / file.relative_to(out)).read_bytes() == file.read_bytes()


def test_a_sweep_is_replayed_and_diagnosed_from_python_wherever_it_is_moved(single, tmp_path):
    moved = shutil.copytree(single, tmp_path / "moved")
    found = json.loads((moved / "sweep.json").read_text())
    for point in found["points"][-2:]:
        recording = load_recording(moved, point["block_size"])
        result = replay(recording, point["tree"], point["budget"], point["width"])
        assert (result.rounds, result.tokens) == (point["rounds"], 60)
        assert result.survival == pytest.approx(point["survival"], abs=1e-4)
    assert all(moved in own.lattice.parents for own in recording.requests)
    assert [trace.tokens[: trace.prompt_length].tolist() for trace in recording[1:]] == PROMPTS[1:]
    diagnosed = diagnose(load_recording(moved), "ddtree", found["diagnosed"]["budget"])
    assert diagnosed.diagnosis.stops == found["diagnosis"]["stops"]

    with pytest.raises(DDTreeError, match=r"block sizes \[3, 5\], not at 4"):
        load_recording(moved, 4)
    with pytest.raises(DDTreeError, match="finished sweep"):
        load_recording(tmp_path)


def test_a_sweep_of_the_first_version_finds_its_recording(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "release/v0.1.0", tmp_path / "old")
    for sweep_folder in (folder / "sweep", *folder.glob("shards/merged-*")):
        point = json.loads((sweep_folder / "sweep.json").read_text())["points"][-1]
        recording = load_recording(sweep_folder, point["block_size"])
        assert replay(recording, "ddtree", 3).tokens == point["tokens"]
        for trace, file in zip(recording, sorted(sweep_folder.glob("prompts/*.json")), strict=True):
            assert len(trace.tokens) == json.loads(file.read_text())["length"]


def test_rows_keep_their_settings_fields_and_text(home, sweep, tmp_path):
    rows = [
        {"prompt_token_ids": ids, "max_tokens": 4 + n, "topic": "xy"[n % 2]} for n, ids in enumerate(PROMPTS)
    ]
    data = f"data.path={write_jsonl(tmp_path / 'rows.jsonl', rows)}", "data.row_settings=true"
    assert sweep(tmp_path / "out", *BARE, *data) == 0
    topics = json.loads((tmp_path / "out/sweep.json").read_text())["diagnosis"]["splits"]["topic"]
    assert {name: part["tokens"] for name, part in topics.items()} == {"x": 4 + 6 + 8, "y": 5 + 7}
    tokenizer = Engine.from_pretrained(home / "target", device="cpu").tokenizer
    output = tokenizer.decode(load_recording(tmp_path / "out")[1].output.tolist())
    assert f"1 (rows) =====\nt5\n----- output -----\n{output}\n" in (tmp_path / "out/decoded.txt").read_text()
    assert "no row of the prompts has a short field 'genre'" in sweep(
        tmp_path / "out", *BARE, *data, "split_by=genre"
    )


def test_the_recommendation_names_what_was_measured_from_any_folder(
    home, sweep, single, tmp_path, monkeypatch, capsys
):
    def seconds(target, drafter, builders, *args, **kwargs):
        return [[1.0 if builder and builder.budget == 12 else 9.0] for builder in builders]

    monkeypatch.setattr("ddtree.experiments.sweep.speed.round_seconds", seconds)
    monkeypatch.chdir(home)
    more = [
        "drafter.path=./drafter",
        "sampling.presence_penalty=1.5",
        "sweep.served_chain=3",
        "sweep.report=false",
    ]
    assert sweep(tmp_path, *more) == 0
    printed = capsys.readouterr().out
    _, config = shlex.split(next(line for line in printed.splitlines() if line.startswith("--spec")))
    found = json.loads((tmp_path / "sweep.json").read_text())
    (chosen,) = found["recommendations"]
    assert json.loads(config) == chosen["speculative_config"]
    assert chosen["speculative_config"]["model"] == str(home / "drafter")
    assert chosen["speculative_config"]["speculator_options"]["size"] == "fixed"
    assert [chosen["served_chain"][name] for name in ("tree", "nodes", "block_size")] == ["chain", 3, 4]
    own = diagnose(load_recording(tmp_path, chosen["block_size"]), "ddtree", 12, chosen["width"])
    assert chosen["verdict"]["evidence"] == own.verdict.evidence != found["verdict"]["evidence"]


@pytest.mark.parametrize("key", ["length", "tally", "histograms"])
def test_a_damaged_result_is_named(sweep, single, tmp_path, key):
    assert sweep(tmp_path, *BARE, "data.limit=2", recordings=single / "recordings") == 0
    file = tmp_path / "prompts" / "000001.json"
    content = json.loads(file.read_text())
    content["histograms"].pop() if key == "histograms" else content.pop(key)
    file.write_text(json.dumps(content))
    assert f"{file} is damaged" in sweep(tmp_path, *BARE, "data.limit=2", recordings=single / "recordings")


def test_a_folder_that_has_lost_its_record_is_refused(sweep, single, tmp_path):
    shutil.copytree(single / "prompts", tmp_path / "prompts")
    assert "holds results but no run.json" in sweep(tmp_path, *BARE, "sampling.seed=1")


def test_weights_under_any_name_and_the_shortlist_are_part_of_a_recordings_identity(home, tmp_path):
    target = shutil.copytree(home / "target", tmp_path / "snapshots" / "latest")
    weights = (target / "model.safetensors").rename(target / "part-1.safetensors")
    (target / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": weights.name}}))
    given = settings(f"target.path={target}", "drafter.path=ngram")
    before = identify(given)
    weights.write_bytes(weights.read_bytes()[:-4] + b"\1\2\3\4")
    assert identify(given) != before

    shortlist = tmp_path / "ids.json"
    shortlist.write_text("[3, 4]")
    listed = given.changed(drafter={"path": str(home / "drafter"), "shortlist": str(shortlist)})
    before = identify(listed)
    shortlist.write_text("[3, 5]")
    assert identify(listed) != before
