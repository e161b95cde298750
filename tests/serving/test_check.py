"""`python -m ddtree.serving.check`."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from ddtree.builders.adaptive import HEAD_FILE, AdaptiveHead
from ddtree.serving.check import main
from tests import tiny
from tests.serving import cpu, harness

assert harness.vllm  # Without it, these are skipped.


@pytest.fixture
def arguments(models, tmp_path):
    """A target with no weights, and a drafter with a head beside it."""
    no_weights = shutil.ignore_patterns("*.safetensors")
    target = shutil.copytree(models.target("hybrid")[0], tmp_path / "target", ignore=no_weights)
    drafter = shutil.copytree(models.drafter("dflash"), tmp_path / "drafter")
    AdaptiveHead.unfitted(tiny.VOCAB).save(drafter / HEAD_FILE)

    def with_flags(*flags, method="ddtree", **options):
        speculation = dict(method=method, model=str(drafter))
        speculation |= (
            dict(speculator_options=options) if method == "ddtree" else dict(num_speculative_tokens=4)
        )
        limits = ["--max-num-seqs", "64", "--max-num-batched-tokens", "8192", "--max-model-len", "96"]
        return [str(target), "--port", "9", *limits, "--speculative-config", json.dumps(speculation), *flags]

    return with_flags


def test_with_no_gpu_and_no_weights_it_says_what_would_be_served(arguments, tmp_path):
    command = [sys.executable, "-m", "ddtree.serving.check"]
    command += arguments("--max-cudagraph-capture-size", "512", record=str(tmp_path / "new" / "traffic"))
    environment = cpu.ORIGINAL_ENVIRONMENT | cpu.OFFLINE | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "tree:    adaptive, of up to 63 nodes" in done.stdout
    assert f"head:    {tmp_path / 'drafter' / HEAD_FILE}" in done.stdout
    assert "15 nodes: up to 64 requests, full graphs up to 32" in done.stdout
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("flags", "options", "remedy"),
    [
        (["--kv-cache-dtype", "fp8_inc"], {}, "pass --kv-cache-dtype"),
        (["--attention-backend", "flex_attention"], {}, "pass --attention-backend flash_attn"),
        ([], dict(depth=3), "unknown speculator_options ['depth']"),
        ([], dict(head="missing.head"), "missing.head"),
        ([], dict(record=f"{os.devnull}/traffic"), '"record"'),
        ([], dict(method="dflash"), 'set "method": "ddtree"'),
    ],
)
def test_it_exits_1_with_what_to_change(arguments, capsys, flags, options, remedy):
    assert main(arguments(*flags, **options)) == 1
    assert remedy in capsys.readouterr().err


def test_a_flag_that_vllm_lacks_exits_1(arguments, capsys):
    with pytest.raises(SystemExit, match="1"):
        main(arguments("--no-such-flag"))
    assert "--no-such-flag" in capsys.readouterr().err
