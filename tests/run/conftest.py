import shutil

import pytest

from tests.cli import write_jsonl
from tests.tiny import save_drafter

ROWS = [{"prompt": "t10 t11"}, {"turns": ["t20", "t21 t22", "t23"]}, {"prompt_token_ids": [30, 31, 32]}]


@pytest.fixture
def job(checkpoint, tmp_path, monkeypatch):
    """The overrides of a tiny main job. Its files are in the working folder, and its own to damage."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(checkpoint("llama")[0], tmp_path / "target")
    save_drafter(tmp_path / "drafter")
    write_jsonl(tmp_path / "a.jsonl", ROWS)
    paths = ["target.path=./target", "drafter.path=./drafter", "data.path=a.jsonl", "hydra.run.dir=out"]
    return [*paths, "target.device=cpu", "tree=ddtree", "sampling.max_tokens=6"]
