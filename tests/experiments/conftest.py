import pytest

from tests.cli import write_jsonl
from tests.tiny import save_drafter

FIT = [
    "fit.sources=[{path:fit.jsonl,weight:1}]",
    "fit.prompts=14",
    "fit.max_tokens=20",
    "fit.steps=30",
    "fit.held_out=[{prompts:2,sampling:{temperature:0.0}},{prompts:1,sampling:{temperature:1.0}}]",
]


@pytest.fixture
def pair(checkpoint, tmp_path, monkeypatch):
    """The overrides of a tiny pair, with prompts to fit on and to test on in the working folder."""
    monkeypatch.chdir(tmp_path)
    save_drafter(tmp_path / "drafter")
    write_jsonl(tmp_path / "fit.jsonl", [{"prompt": f"t{i} t9"} for i in range(10, 24)])
    write_jsonl(tmp_path / "test.jsonl", [{"prompt": "t50 t51"}, {"prompt": "t60"}])
    paths = [f"target.path={checkpoint('llama')[0]}", "drafter.path=./drafter", "data.path=test.jsonl"]
    return [*paths, "target.device=cpu", "sampling.max_tokens=12"]
