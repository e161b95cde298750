"""Stored results are never mixed or stale."""

import json
import shutil
from pathlib import Path

import pytest

from ddtree import DDTreeError
from ddtree.experiments.harness.store import hold_folder, open_run
from tests.cli import run, settings
from tests.release.test_release import STORED
from tests.tiny import drafter_config, save_drafter


def test_a_second_run_is_refused_a_folder_that_is_in_use(job):
    Path("out").mkdir()
    with hold_folder(Path("out")):
        assert "another run is using" in run(*job)
    assert not Path("out/run.json").exists()
    assert run(*job, "drafter.path=null") == 0


def test_runs_that_start_in_the_same_second_get_a_folder_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(3):
        assert "unknown study" in run("study=nope")
    folders = list(Path("outputs").glob("*/*"))
    assert len(folders) == 3 and all(len(folder.name) == len("23-59-59-000000") for folder in folders)


@pytest.mark.parametrize("name", ["run", "sweep", "train", "fit"])
def test_results_without_their_record_are_refused(tmp_path, name):
    folder = shutil.copytree(STORED / name, tmp_path / name, ignore=shutil.ignore_patterns("run.json"))
    with pytest.raises(DDTreeError, match=r"holds results but no run\.json"):
        open_run(folder, settings())


def test_a_head_that_was_fitted_meanwhile_stops_only_a_run_that_would_use_it(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    commands = json.loads(Path("commands.json").read_text())
    for name in ("adaptive", "preset"):
        record = json.loads(Path(name, "run.json").read_text())
        del record["revisions"]["head"]
        Path(name, "run.json").write_text(json.dumps(record))
    assert "the head's files changed" in run(*commands["adaptive"])
    assert run(*commands["preset"]) == 0


@pytest.mark.parametrize(
    "content",
    ["", "[]", '{"settings": {}}', '{"format": 1}', '{"format": 1, "settings": {}, "revisions": 3}'],
)
def test_a_damaged_record_is_named_and_kept(job, content):
    Path("out").mkdir()
    Path("out/run.json").write_text(content)
    assert "out/run.json is damaged" in run(*job)
    assert Path("out/run.json").read_text() == content


def test_a_run_resumes_with_a_copy_of_its_head_and_no_other(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    command = json.loads(Path("commands.json").read_text())["adaptive"]
    Path("train/drafter/adaptive.head").rename("earlier.head")
    assert "the head's files changed" in run(*command)
    assert run(*command, "drafter.head=earlier.head") == 0


def test_a_run_whose_branch_has_moved_resumes_with_its_commit_pinned(job, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository, old, new = tmp_path / "models--some--drafter", "1" * 40, "2" * 40
    save_drafter(repository / "snapshots" / old, drafter_config(block_size=3))
    save_drafter(repository / "snapshots" / new, drafter_config(block_size=5))
    (repository / "refs").mkdir()
    job = [*job, "drafter.path=some/drafter", "baselines=[]", "data.limit=1"]

    (repository / "refs/main").write_text(old)
    assert run(*job) == 0
    (repository / "refs/main").write_text(new)
    assert "the drafter's files changed" in run(*job)
    Path("out/summary.json").unlink()
    assert run(*job, f"drafter.revision={old}") == 0
    assert len(json.loads(Path("out/summary.json").read_text())["arms"]["ddtree"]["survival"]) == 2
