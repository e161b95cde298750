"""Adding a study or a tree, and the studies' settings."""

import json
import re
import sys
from pathlib import Path

import pytest

from ddtree import experiments
from ddtree.experiments.harness import studies
from ddtree.experiments.harness.settings import Settings
from ddtree.run import CONF
from tests.cli import config, read_jsonl, run, settings

STUDY = """
from pathlib import Path

from ddtree.experiments.harness.schema import Count, Section
from ddtree.experiments.harness.settings import Settings
from ddtree.experiments.harness.store import open_run

class MineSection(Section):
    repeats: Count = 3
    label: str = "a"

class MineSettings(Settings):
    mine: MineSection = MineSection()

def run(settings: MineSettings, folder: Path) -> None:
    open_run(folder, settings)
    print(settings.mine.label * settings.mine.repeats)
"""
TREE = """
from ddtree.builders import TreeSpec

def Narrow(depth, budget, width):
    return TreeSpec("ddtree", budget, 40).builder(depth)
"""
PRESETS = sorted(file.stem for file in CONF.glob("experiment/*.yaml"))


@pytest.fixture
def own_study(tmp_path, monkeypatch):
    """The folder of studies holds one, `mine`."""
    (tmp_path / "studies/mine").mkdir(parents=True)
    (tmp_path / "studies/mine/study.py").write_text(STUDY)
    (tmp_path / "studies/mine/report.py").write_text("REPORTS = {'mine.json': len}")
    monkeypatch.setattr(studies, "FOLDER", tmp_path / "studies")
    monkeypatch.setattr(experiments, "__path__", [*experiments.__path__, str(tmp_path / "studies")])
    yield ["study=mine", f"hydra.run.dir={tmp_path / 'out'}"]
    for name in [name for name in sys.modules if name.startswith("ddtree.experiments.mine")]:
        del sys.modules[name]


def test_a_study_is_one_folder_and_needs_no_preset(own_study, capsys):
    assert run(*own_study, "+mine.label=b") == 0
    assert capsys.readouterr().out == "bbb\n"
    assert "mine.repeats was 3, is 2" in run(*own_study, "+mine.label=b", "+mine.repeats=2")
    assert run(*own_study, "+mine.repeats=0") == "error: mine.repeats must be at least 1, not 0"
    assert "takes a plus" in run(*own_study, "mine.zzzz=2")
    assert studies.reports() == {"mine.json": len}
    assert run("--help") == 0 and "  study=mine\n" in capsys.readouterr().out


def test_a_key_that_the_study_does_not_read_draws_a_warning(own_study):
    with pytest.warns(UserWarning, match=r"mine reads no mien\.\* keys"):
        assert run(*own_study, "+mien.repeats=2") == 0


@pytest.mark.parametrize("name", PRESETS)
def test_a_studys_preset_lists_the_keys_of_its_class(name):
    """Hydra takes `KEY=VALUE`, and `--cfg job` shows a key, only if a config file has it."""
    typed, listed = settings(f"+experiment={name}"), config(f"+experiment={name}")
    assert not typed.model_extra
    for group, value in typed.model_dump().items():
        if group not in Settings.model_fields and isinstance(value, dict):
            assert set(listed[group]) == value.keys()


@pytest.mark.parametrize(
    ("overrides", "line"),
    [
        ("+experiment=fit fit.steps=1.5", "fit.steps must be a whole number, not 1.5"),
        ("+experiment=fit fit.sources=[{path:a}]", "fit.sources.weight is missing"),
        ("+experiment=fit fit.sources=[{path:a,weight:0}]", "fit.sources.weight must be above 0, not 0"),
        (
            "+experiment=fit fit.held_out=[{prompts:1,sampling:{top_p:2}}]",
            "fit.held_out.sampling.top_p must .*",
        ),
        ("+experiment=train +train.model.layer=2", "unknown key 'train.model.layer'.*"),
        ("+experiment=train train.block_mix=[]", "train.block_mix is empty"),
        ("+experiment=speed data.answers=logged", "the speed benchmark takes neither .*"),
        ("data.answers=mine", "data.answers must be one of 'generated' or 'logged', not 'mine'"),
        ("sampling=qwen +sampling.n=2", "sampling.n must be 1 in a study.*"),
        ("tree.name=no_such.Tree", "can't import tree no_such.Tree.*"),
        ("baselines=[plain,oak]", "baselines: unknown tree 'oak'.*"),
        ("drafter.shortlist=nope", "drafter.shortlist: there is no file nope"),
    ],
)
def test_a_bad_value_gets_one_line_with_its_key(tmp_path, overrides, line):
    assert re.fullmatch(f"error: {line}", run(*overrides.split(), f"hydra.run.dir={tmp_path}"))


def test_a_builder_runs_by_import_path_as_the_tree_or_a_baseline(job, monkeypatch):
    Path("narrow_trees.py").write_text(TREE)
    monkeypatch.syspath_prepend(Path.cwd())
    sizes = ["tree.budget=60", "drafter.block_size=2"]
    assert run(*job, *sizes, "tree.width=40", "baselines=[narrow_trees.Narrow]") == 0
    assert run(*job, *sizes, "tree.name=narrow_trees:Narrow", "baselines=[]", "hydra.run.dir=own") == 0
    rows = read_jsonl(Path("out/generations.jsonl")) + read_jsonl(Path("own/generations.jsonl"))
    baseline, ours, tree = ([row["accept_lengths"] for row in rows[i : i + 3]] for i in (0, 3, 6))
    assert baseline == ours == tree and max(map(max, ours)) > 1

    Path("narrow_trees.py").write_text(TREE.replace("40", "2"))
    again = run(*job, *sizes, "tree.width=40", "baselines=[narrow_trees.Narrow]")
    assert "the tree narrow_trees.Narrow's files changed" in again


def test_a_tree_in_a_stored_record_is_never_imported(job, monkeypatch):
    Path("stored_trees.py").write_text("open('imported', 'w').close()")
    monkeypatch.syspath_prepend(Path.cwd())
    assert run(*job, "drafter.path=null") == 0
    record = json.loads(Path("out/run.json").read_text())
    record["settings"]["tree"]["name"] = "stored_trees.Tree"
    Path("out/run.json").write_text(json.dumps(record))
    assert "tree.name was 'stored_trees.Tree'" in run(*job, "drafter.path=null")
    assert not Path("imported").exists()
