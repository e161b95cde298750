"""What each release wrote still resumes, replays and loads. make.sh made the files."""

import json
import shutil
import warnings
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from unittest import mock

import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import load_file

from ddtree import DDTreeError, Engine, SamplingParams, load_recording, replay
from ddtree.builders.adaptive import AdaptiveHead
from ddtree.experiments.harness.resume import resumed
from ddtree.experiments.harness.store import RUN_FILE, open_run
from tests.cli import config, read_jsonl, run, settings

STORED = Path(__file__).parent / "v0.1.0"
SECOND = STORED.with_name("v0.2.0")
# These keep no run.json, or are gone.
NEVER_RESUMED = {"gpu_bench", "round_work", "server_depth", "paper_figures", "compare_runs"}
NEVER_RESUMED |= {"memory", "long_context", "diagnose_benchmark", "replay_benchmark", "recommendation_check"}
NEVER_RESUMED |= {"serve_steps"}
PRESETS = [
    pytest.param(row["choice"], row["settings"], id=f"{release.name}-{row['choice']}")
    for release in (STORED, SECOND)
    for row in read_jsonl(release / "presets.jsonl")
    if row["settings"]["study"] not in NEVER_RESUMED
]
ROW_KEYS = ("arm", "index", "turn", "prompt_token_ids", "token_ids", "accept_lengths")
POINT_KEYS = ("tree", "nodes", "tokens", "rounds")


@pytest.fixture(params=[STORED, SECOND], ids=lambda folder: folder.name)
def stored(request, tmp_path, monkeypatch):
    """A release's files. The working folder is a copy of them."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda self, file, **_: open(file, "w").close())
    return request.param


def only(release):
    return pytest.mark.parametrize("stored", [release], ids=[release.name], indirect=True)


def command(name):
    """The one that wrote the folder `name`."""
    return json.loads(Path("commands.json").read_text())[name]


@pytest.fixture
def no_models():
    with mock.patch("ddtree.experiments.record.models.load_target", side_effect=AssertionError("loaded")):
        yield


def needs(package):
    return pytest.mark.skipif(not find_spec(package), reason=f"needs {package}")


def pick(rows, keys):
    return [[row[key] for key in keys] for row in rows]


def points(folder):
    return pick(json.loads(Path(folder, "sweep.json").read_text())["points"], POINT_KEYS)


def remove(*patterns):
    for pattern in patterns:
        files = list(Path().glob(pattern))
        assert files, pattern
        for file in files:
            file.unlink()


@pytest.mark.parametrize("name", ["run", "preset"])
def test_a_run_resumes_to_the_rows_that_it_had(stored, name):
    remove(f"{name}/results/*/000001.json", f"{name}/summary.json", f"{name}/generations.jsonl")
    kept = {file: file.read_bytes() for file in Path(name).rglob("*.json")}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert run(*command(name)) == 0
    assert any("Its adaptive tree was another" in str(each.message) for each in caught) == (name == "run")
    rows, expected = (read_jsonl(folder / name / "generations.jsonl") for folder in (Path(), stored))
    assert pick(rows, ROW_KEYS) == pick(expected, ROW_KEYS)
    assert kept == {file: file.read_bytes() for file in kept}


@only(STORED)
def test_a_changed_default_is_kept_and_named_but_never_overrules_the_user(stored, capsys):
    assert settings(*command("preset")).tree.budget == 63
    assert "tree.budget was 64, is 63" in run(*command("preset"), "tree.budget=63")
    assert "sampling.min_tokens was 0, is 2" in run(*command("preset"), "sampling.min_tokens=2")
    assert "keeping the settings that this run began with (" in capsys.readouterr().out


@pytest.mark.parametrize(("choice", "saved"), PRESETS)
def test_every_preset_resumes_with_the_settings_that_it_had(choice, saved, tmp_path):
    """If this fails, give the new key the earlier behaviour as the default in its class."""
    today = settings(choice)
    if saved["target"].get("backend") == "auto":  # A run saves what that stood for.
        saved = saved | {"target": saved["target"] | {"backend": "engine"}}
    if saved["study"] == "train":  # So does training, for its keys.
        chosen = {key: getattr(today.train, key) for key, value in saved["train"].items() if value == "auto"}
        saved = saved | {"train": saved["train"] | chosen}
    (tmp_path / RUN_FILE).write_text(json.dumps({"format": 1, "settings": saved}))
    values = OmegaConf.to_container(config(choice), resolve=True)
    open_run(tmp_path, resumed(today, values, [choice], tmp_path))


@pytest.mark.parametrize(
    ("choice", "saved"),
    [preset for preset in PRESETS if "0.1.0-+" in preset.id and preset.values[1]["study"] != "compare"],
)
def test_a_class_repeats_no_default_of_a_key_that_every_run_has_saved(choice, saved):
    today, listed = settings(choice), config(choice)
    for group in saved.keys() - {"data", "sampling"}:  # Python programs use these two classes' defaults.
        for key, field in getattr(type(getattr(today, group)), "model_fields", {}).items():
            if key in saved[group] and listed[group][key] != "auto":
                assert field.is_required() or field.default is None, f"{group}.{key}"


def test_a_sweep_resumes_from_its_recordings_with_no_model(stored, no_models):
    remove("sweep/prompts/00000[13].json", "sweep/sweep.json")
    assert run(*command("sweep")) == 0
    assert points("sweep") == points(stored / "sweep")


def test_a_sweep_with_no_budget_resumes_with_the_64_nodes_that_it_had(stored, no_models):
    record = json.loads(Path("sweep/run.json").read_text())
    record["settings"]["tree"]["budget"] = None
    Path("sweep/run.json").write_text(json.dumps(record))
    assert run(*(word for word in command("sweep") if not word.startswith("tree.budget"))) == 0
    assert json.loads(Path("sweep/sweep.json").read_text())["diagnosed"]["nodes"] == 64


def test_a_new_sweep_reuses_the_recordings(stored, no_models):
    assert run(*command("sweep"), "cost.concurrency=[]", "hydra.run.dir=new") == 0
    assert points("new") == points(stored / "sweep")


def test_a_shard_that_had_not_begun_joins_the_one_that_had_ended(stored, no_models):
    (merged,) = Path("shards").glob("merged-*")
    shutil.rmtree("shards/1")
    remove(f"{merged}/prompts/000001.json", f"{merged}/sweep.json")
    assert run(*command("shards"), "tree=ddtree") == 0  # The preset's tree has changed since.
    assert list(Path("shards").glob("merged-*")) == [merged]
    assert points(merged) == points(stored / merged)


def test_shards_that_had_not_merged_count_their_prompts_again_from_the_recordings(stored, no_models):
    (earlier,) = Path("shards").glob("merged-*")
    remove(f"{earlier}/prompts/000001.json", f"{earlier}/sweep.json", f"{earlier}/run.json")
    assert run(*command("shards")) == 0
    (merged,) = Path("shards").glob("merged-*/sweep.json")
    assert points(merged.parent) == points(stored / earlier)


def test_training_resumes_to_the_drafter_that_it_had(stored):
    shutil.rmtree("train/drafter")
    assert run(*command("train")) == 0
    ours, theirs = (load_file(folder / "train/drafter/model.safetensors") for folder in (Path(), stored))
    torch.testing.assert_close(ours, theirs)


def test_fitting_resumes_from_its_answers(stored):
    answers = Path("fit/answers/00000.safetensors")
    written = answers.stat().st_mtime_ns
    assert run(*command("fit")) == 0
    assert Path("fit/adaptive.head").exists() and answers.stat().st_mtime_ns == written


def test_a_sweeps_recording_replays_to_the_rounds_that_it_gave(stored):
    recording = load_recording("sweep")
    for tree, nodes, _, rounds in points("sweep"):
        assert replay(recording, tree, nodes).rounds == rounds
    Path("train/drafter/adaptive.head").write_text("another")
    with pytest.raises(DDTreeError, match="kept no copy of its head"):
        replay(load_recording("sweep"), "adaptive")


@only(SECOND)
def test_a_servers_recording_gives_the_texts_and_rounds_that_were_served(stored):
    served = json.loads(Path("served.json").read_text())
    recording = load_recording("traffic")
    assert sorted(trace.tokens.tolist() for trace in recording) == served["texts"]
    assert replay(recording, "served").rounds == served["rounds"]
    means = [float((trace.lattice.tokens * trace.lattice.logq.exp()).mean()) for trace in recording]
    assert sum(means) == pytest.approx(served["mean candidate"])


@only(SECOND)
def test_a_diagnosis_is_made_again_in_its_folder(stored, no_models):
    remove("diagnose/diagnosis.json")
    again = ["+experiment=diagnose", "recording=traffic", "diagnose.report=false", "hydra.run.dir=diagnose"]
    assert run(*again) == 0
    ours, theirs = (
        json.loads((folder / "diagnose/diagnosis.json").read_text()) for folder in (Path(), stored)
    )
    assert ours["diagnosis"]["rounds"] == theirs["diagnosis"]["rounds"]


def test_the_drafter_and_its_head_give_the_rounds_that_they_gave(stored):
    assert (AdaptiveHead.load(Path("train/drafter/adaptive.head")).adapter is None) == (stored == STORED)
    rows = read_jsonl(stored / "adaptive/generations.jsonl")
    engine = Engine.from_pretrained(stored / "target", stored / "train/drafter", "adaptive", 7, device="cpu")
    outputs = engine.generate([row["prompt_token_ids"] for row in rows], SamplingParams(12, temperature=0))
    assert [output.accept_lengths for output in outputs] == [row["accept_lengths"] for row in rows]
    assert max(length for output in outputs for length in output.accept_lengths) > 2


@pytest.mark.parametrize(
    "name",
    [
        "ddtree:Engine.from_pretrained",
        "ddtree:Output",
        "ddtree:SamplingParams",
        "ddtree:DDTreeError",
        "ddtree.tree:Lattice",
        "ddtree.tree:Tree",
        "ddtree.tree:History",
        "ddtree.builders:Builder",
        "ddtree.drafters.base:Drafter",
        "ddtree.drafters.base:DraftState",
        "ddtree.kernels.backend:load_kernels",
        "ddtree.experiments.data.benchmark",
        "ddtree.serving:register",
        pytest.param("ddtree.kernels.static_report", marks=needs("triton")),
        pytest.param("ddtree.serving.runner:TreeWorker", marks=needs("vllm")),
    ],
)
def test_what_the_docs_named_still_imports(name):
    assert resolve_name(name) is not None
