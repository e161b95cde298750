import errno
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import ddtree
from tests.cli import run, write_jsonl


@pytest.fixture
def refused(job, capsys):
    """Checks that the job ends with one line, and without a record that would block the next try."""

    def check(message, *overrides):
        line = run(*job, *overrides)
        assert re.fullmatch(f"error: .*{message}.*", str(line)), line
        assert not re.search("Traceback|Error", capsys.readouterr().err)
        assert not Path("out/run.json").exists()

    return check


@pytest.fixture
def refused_early(refused):
    with mock.patch(
        "ddtree.experiments.record.models.load_target", side_effect=AssertionError("a model was loaded")
    ):
        yield refused


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tree.budgt=4", "unknown key 'tree.budgt'; did you mean tree.budget"),
        ("+sampling.heat=1", "unknown key 'sampling.heat'"),
        ("+experiment=nope", "unknown experiment 'nope'; choose from .*train"),
        ("experiment=train", r"needs a plus: \+experiment"),
        ("tree=oak", "unknown tree 'oak'; choose from .*chain"),
        ("target=Qwen/Qwen3-8B", "target.path"),
        ("study=nope", "unknown study 'nope'"),
        ("data.path=a (1).csv", "can't parse .*quote"),
        ("data.path=${nope}", "nope"),
        ("tree.budget=-1", "budget must be a whole number from 0"),
        ("tree.budget=1000000", "budget must be a whole number from 0"),
        ("sampling.temperature=-1", "temperature must be a number of at least 0"),
        ("sampling.stop_token_ids=5", "stop_token_ids must be a list"),
        ("sampling.ignore_eos=no", "ignore_eos must be true or false, not 'no'"),
        ("drafter=null", "set drafter.path=null"),
        ("drafter.min_confidence=50", "min_confidence must be at most 1"),
        ("tree.budget=4,8", "add -m to run each value"),
        ("+tree.budgt=4", "unknown key 'tree.budgt'"),
        ("tree.width=abc", "width must be a whole number"),
        ("drafter.head=nope", "there is no file nope"),
        ("baselines=5", "baselines must be text"),
        ("batch_size=null", "batch_size must be a whole number, not null"),
        ("data.chat_template_kwargs=null", "must be keys and values"),
        ("data.path=target", "it is a folder"),
        ("target.path=", "target.path is empty"),
        ("batch_size=0", "batch_size must be"),
        ("data.chat_template_kwargs.enable_thinking=off", "true, false or null for enable_thinking"),
        ("data.path=nope.jsonl", "nope.jsonl: no such file"),
        ("target.path=./nope", "no such checkpoint folder"),
        ("target.path=target/model.safetensors", "is a file; give the folder"),
        ("target.path=./drafter", "is a drafter, and can't be the target"),
        ("target.device=cuda:x", "device must be cpu, cuda or cuda:N"),
        ("drafter.path=./nope", "no such checkpoint folder"),
        ("hydra.run.dir=a.jsonl/out", "a.jsonl/out: Not a directory"),
    ],
)
def test_a_bad_override(refused_early, override, message):
    refused_early(message, override)


def test_shards_need_one_seed(refused_early):
    refused_early("its own seed", "+experiment=sweep", "sweep.shards=2", "sampling.seed=null")


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "the prompt is empty"),
        ("t9 " * 1024, "no room in the target's context of 1024"),
        ("t9 " * 1_000_000, "characters leave no room in a context of 1024 tokens"),
        ([3, 96], "token ids must be from 0 to 95"),
        ("t9 \ud83d", "half of a character"),
    ],
    ids=["empty", "long", "huge", "id", "surrogate"],
)
def test_a_bad_prompt(refused_early, prompt, message):
    write_jsonl(Path("a.jsonl"), [{"prompt": "t9"}, {"prompt": prompt}])
    refused_early(f"a.jsonl, line 2: .*{message}")


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("target/model.safetensors", "target/model.safetensors is truncated"),
        ("drafter/model.safetensors", "drafter/model.safetensors is truncated"),
        ("target/config.json", "can't read target/config.json"),
        ("target/tokenizer.json", "tokenizer of ./target is damaged"),
        ("target/chat_template.jinja", "chat template refuses"),
    ],
)
def test_a_truncated_file(refused_early, file, message):
    os.truncate(file, os.path.getsize(file) // 2)
    refused_early(message)


def test_an_unsupported_architecture_runs_none_of_its_code(refused_early):
    Path("target/code.py").write_text("open('ran', 'w')")
    raw = {"model_type": "novel", "auto_map": {"AutoConfig": "code.Config"}}
    Path("target/config.json").write_text(json.dumps(raw))
    refused_early("unsupported model_type 'novel'")
    assert not Path("ran").exists()


def test_an_eagle_drafter_is_not_taken_for_a_language_model(refused_early):
    raw = json.loads(Path("target/config.json").read_text()) | {"architectures": ["LlamaForCausalLMEagle3"]}
    Path("drafter/config.json").write_text(json.dumps(raw))
    refused_early("is an EAGLE drafter")


@pytest.mark.parametrize("role", ["target", "drafter"])
def test_pickled_weights_are_not_loaded(refused, role):
    Path(role, "model.safetensors").rename(Path(role, "pytorch_model.bin"))
    with mock.patch("torch.load", side_effect=AssertionError("unpickled")):
        refused("safetensors")


def test_unknown_kernels(refused):
    refused("Unknown kernels 'fast'", "target.kernels=fast")


def test_no_network(refused_early, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    refused_early("some/model .* the hub can't be reached", "target.path=some/model")


def test_a_full_disk(refused):
    with mock.patch("os.fsync", side_effect=[None, OSError(errno.ENOSPC, "No space left on device")]):
        refused("the disk is full")
    assert not list(Path("out").rglob("*.partial"))


def test_out_of_memory_says_what_to_lower(refused):
    on_a_gpu = torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate 2 GiB")
    for fault in (on_a_gpu, lambda *_, **__: torch.empty(2**60, dtype=torch.uint8)):
        with mock.patch("ddtree.engine.engine.Batch", side_effect=fault):
            refused("out of memory; lower batch_size, tree.budget")


def test_a_bug_keeps_its_traceback(job, capsys):
    with mock.patch("ddtree.experiments.compare.study.start_run", side_effect=KeyError("oops")):
        assert run(*job) == 1
    assert "Traceback" in capsys.readouterr().err


def test_a_checkout_without_symlinks_says_so(tmp_path):
    (tmp_path / "ddtree").mkdir()
    for name in ("__init__.py", "errors.py", "run.py"):
        shutil.copy(Path(ddtree.__file__).with_name(name), tmp_path / "ddtree")
    (tmp_path / "ddtree/kernels").write_text("../kernels")  # what git writes in a link's place
    done = subprocess.run([sys.executable, "-m", "ddtree.run"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "core.symlinks=true" in done.stderr and "Traceback" not in done.stderr
