import json
import shutil
from pathlib import Path

import pytest

from tests.cli import run, write_jsonl
from tests.tiny import drafter_config, save_drafter, save_target

PROMPTS = ["t3 t4 t5", "t5", "t7 t3 t3", "t4 t4", "t6 t3"]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare_runs")
    save_target(folder / "target", "llama", vocab_size=8)
    template = "{{ messages[0].content }}{% if enable_thinking %} t6{% endif %}"
    (folder / "target/chat_template.jinja").write_text(template)
    save_drafter(folder / "drafter", drafter_config(vocab_size=8))
    paths = [f"{role}.path={folder / role}" for role in ("target", "drafter")]
    sampling = ["sampling.max_tokens=10", "sampling.ignore_eos=true", "sampling.temperature=1.5"]
    return [*paths, *sampling, "target.device=cpu", "tree=ddtree", "baselines=[chain]"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ddtree.analysis.report.page.save", lambda _, stem: stem.with_suffix(".png").touch())


def data(name, prompts):
    return f"data.path={write_jsonl(Path(f'{name}.jsonl'), [{'prompt': prompt} for prompt in prompts])}"


def read(file):
    return json.loads(Path(file).read_text())


def test_runs_are_paired_by_their_rows_whatever_the_template_or_the_order(job):
    assert run(*job, data("a", PROMPTS), "hydra.run.dir=off") == 0
    thinking = "data.chat_template_kwargs.enable_thinking=true"
    assert run(*job, data("b", PROMPTS[1:]), thinking, "hydra.run.dir=on") == 0
    assert run(*job, data("c", PROMPTS[:1:-1]), "hydra.run.dir=reversed") == 0
    sweep = ["+experiment=sweep", "sweep.budgets=[64]", "cost.concurrency=[]", "sweep.report=false"]
    assert run(*job, data("d", ["t3", "t4", "t6"]), *sweep, "hydra.run.dir=other") == 0
    assert run("+experiment=compare_runs", "runs=[off,on,reversed,other]", "hydra.run.dir=out") == 0

    first, on, reordered, other = read("out/compare_runs.json")["runs"]
    assert [own["trees"][-1]["gain"]["paired_prompts"] for own in (on, reordered, other)] == [4, 3, 0]
    assert on["settings"]["data.chat_template_kwargs.enable_thinking"] == "true"
    assert reordered["trees"][-1]["gain"]["ratio"] == {"value": 1, "low": None, "high": None}
    lengths = [own["trees"][-1]["acceptance"]["accept_length"] for own in (first, other)]
    assert lengths[0] == read("off/summary.json")["arms"]["ddtree"]["accept_length"]
    assert other["trees"][-1]["gain"]["ratio"]["value"] == pytest.approx(lengths[1] / lengths[0], abs=1e-4)
    assert Path("out/report.html").read_text().count("<img") == 2


def test_a_multirun_compares_its_jobs(job):
    assert run(*job, data("a", PROMPTS), "tree.budget=2,30", "hydra.sweep.dir=both", "-m") == 0
    _, larger = read("both/compare_runs.json")["runs"]
    assert larger["settings"] == {"tree.budget": "30"}
    assert larger["trees"][-1]["gain"]["ratio"]["low"] > 1


def test_runs_of_the_first_version_are_compared_and_bad_folders_refused():
    shutil.copytree(Path(__file__).parents[1] / "release/v0.1.0", "old")
    compare = "+experiment=compare_runs", "hydra.run.dir=out"
    assert run(*compare, "runs=[old/run,old/adaptive,old/sweep]") == 0
    assert [own["name"] for own in read("out/compare_runs.json")["runs"]] == ["run", "adaptive", "sweep"]
    assert "at least two" in run(*compare, "runs=[old/run]")
    assert "old has no summary.json or sweep.json" in run(*compare, "runs=[old/run,old]")
    Path("old/run/generations.jsonl").write_text("{}\n")
    assert "generations.jsonl is damaged" in run(*compare, "runs=[old/run,old/sweep]")


def test_counters_and_a_diagnosis_are_compared_and_their_folders_never_overwritten():
    shutil.copytree(Path(__file__).parents[1] / "release/v0.2.0/diagnose", "diagnosis")
    for name, histogram in (("before", "[20,20,10]"), ("after", "[5,15,30]")):
        assert run("+experiment=server_depth", f"server.histogram={histogram}", f"hydra.run.dir={name}") == 0
    compare = "+experiment=compare_runs", "runs=[before,after,diagnosis]"
    assert run(*compare, "hydra.run.dir=out") == 0
    _, after, diagnosis = (each["trees"][0] for each in read("out/compare_runs.json")["runs"])
    assert after["gain"]["ratio"]["value"] == pytest.approx(2.5 / 1.8, abs=1e-3)
    assert diagnosis["acceptance"]["rounds"] == read("diagnosis/diagnosis.json")["diagnosis"]["rounds"]

    for folder in ("diagnosis", "before"):
        assert "holds other results" in run(*compare, f"hydra.run.dir={folder}")
    for folder in ("diagnosis", "out"):
        assert "holds other" in run(
            "+experiment=server_depth", "server.histogram=[1,1]", f"hydra.run.dir={folder}"
        )
