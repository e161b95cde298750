"""What `target.backend` decides before vLLM starts. tests/serving/test_backend.py starts it."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from omegaconf import OmegaConf

from ddtree import DDTreeError
from ddtree.engine import preflight
from ddtree.experiments.benchmarks.servers import started
from ddtree.experiments.harness import settings as harness_settings
from ddtree.experiments.harness.resume import resumed
from ddtree.experiments.harness.saved import as_saved, without
from ddtree.experiments.record import recordings, step_times
from ddtree.serving.offline import launch
from ddtree.target import load_target
from ddtree.target.config import stop_ids
from tests.cli import config, run, settings
from tests.experiments.conftest import FIT
from tests.target.quantise import change_config
from tests.tiny import drafter_config, save_drafter

GIB = 1 << 30


@pytest.fixture
def with_vllm(monkeypatch):
    for module in (launch, harness_settings):
        monkeypatch.setattr(module, "installed_version", lambda: "0.35.0")


@pytest.mark.parametrize(
    ("more", "backend"),
    [
        ([], "vllm"),
        (["study=compare"], "vllm"),
        ([], None),
        (["drafter.path=ngram"], "engine"),
        (["target.device=cpu"], "engine"),
        (["target.backend=engine"], "engine"),
    ],
)
def test_a_quantised_preset_takes_vllm_where_it_is_installed_and_suits(with_vllm, more, backend):
    preset = "qwen36_27b_fp8" if backend else "[qwen36_27b_fp8,train]"
    chosen = settings(f"+experiment={preset}", *more)
    assert chosen.target.backend == as_saved(chosen)["target"]["backend"] == (backend or "engine")


def test_without_vllm_a_quantised_preset_takes_our_engine(monkeypatch, pair):
    monkeypatch.setattr("ddtree.serving.installed_vllm", lambda: "0.34.1")
    assert settings("+experiment=qwen35_27b_awq").target.backend == "engine"
    assert "pip install" in run(*pair, "target.device=auto", "target.backend=vllm")


def test_a_quantised_presets_earlier_run_resumes_in_our_engine(with_vllm, tmp_path):
    preset = "+experiment=qwen36_27b_fp8"
    now = settings(preset)
    saved = without(as_saved(now), ["target.backend", "target.vllm"])
    (tmp_path / "run.json").write_text(json.dumps({"format": 1, "settings": saved}))
    earlier = resumed(now, OmegaConf.to_container(config(preset)), [preset], tmp_path)
    assert (now.target.backend, earlier.target.backend) == ("vllm", "engine")


@pytest.mark.parametrize(
    ("keys", "refusal"),
    [
        (
            ["+experiment=speed"],
            "is for the main job, sweep, fit and ablation, and not for speed",
        ),
        (["drafter.path=ngram"], "needs a block drafter, and drafter.path is ngram"),
        (["target.device=cuda:1"], "CUDA_VISIBLE_DEVICES"),
        (["target.backend=engine", "target.vllm.seed=2"], "target.vllm.seed needs target.backend=vllm"),
        (["target.vllm.model=other"], "target.vllm.model can't be set: set target.path"),
        (["+target.vllm.pipeline_parallel_size=2"], "target.vllm.pipeline_parallel_size must be 1"),
        (["target.vllm.tensor_parallel_size=two"], "must be a whole number"),
        (["target.dtype=float32", "target.vllm.dtype=float16"], "differ"),
    ],
)
def test_what_vllm_cannot_run_is_refused_by_name(tmp_path, keys, refusal):
    assert refusal in run("target.backend=vllm", *keys, f"hydra.run.dir={tmp_path}")


def test_recordings_are_named_by_back_end_and_kernels_and_not_by_placement(pair):
    def target(*keys):
        return recordings.identify(settings(*pair, "target.device=auto", "target.dtype=float32", *keys))[
            "target"
        ]

    vllm = target("target.backend=vllm")
    assert "backend" not in target() and vllm != target()
    assert vllm != target("target.backend=vllm", "+target.vllm.kv_cache_dtype=fp8")
    assert vllm == target("target.backend=vllm", "+target.vllm.gpu_memory_utilization=0.8")


@pytest.mark.parametrize(("asked", "expected"), [({}, "1"), ({"VLLM_NO_USAGE_STATS": "0"}, "0")])
def test_vllm_reports_no_usage_unless_asked_to(with_vllm, monkeypatch, tmp_path, asked, expected):
    monkeypatch.setitem(sys.modules, "vllm", mock.Mock())
    with mock.patch.dict(os.environ, asked, clear=True):
        with started(["/bin/sh", "-c", "printf $VLLM_NO_USAGE_STATS"], tmp_path / "log") as server:
            server.wait()
        assert (tmp_path / "log").read_text() == expected
        launch.import_vllm()
        assert os.environ["VLLM_NO_USAGE_STATS"] == expected


def test_the_stop_tokens_in_the_files_are_a_loaded_targets(checkpoint):
    folder = checkpoint("qwen3_5", True)[0]
    assert stop_ids(folder, None) == list(load_target(folder, "cpu").stop_ids) != []


def test_vllm_takes_any_architecture_that_fits_its_gpus(tmp_path, monkeypatch):
    config = drafter_config()
    sizes = {"hidden_size": config["hidden_size"], "vocab_size": config["vocab_size"], "num_hidden_layers": 3}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "unheard_of", **sizes}))
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {"total_size": 29 * GIB}}))
    names = str(tmp_path), str(save_drafter(tmp_path / "drafter"))
    monkeypatch.setattr(preflight, "memory", lambda device: 24 * GIB)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)

    assert preflight.check_for_vllm(*names, gpus=2).endswith("on 2 x 24.0 GiB")
    with pytest.raises(
        DDTreeError, match=r"won't fit: weights 29\.0 GiB.*raise target\.vllm\.tensor_parallel"
    ):
        preflight.check_for_vllm(*names, gpus=1)
    with pytest.raises(DDTreeError, match="torch sees 2 GPUs"):
        preflight.check_for_vllm(*names, gpus=4)
    change_config(tmp_path, hidden_size=8)
    with pytest.raises(DDTreeError, match="for another target"):
        preflight.check_for_vllm(*names, gpus=2)


@pytest.mark.parametrize("study", [[], ["+experiment=sweep"], ["+experiment=fit", *FIT]])
def test_a_model_too_large_is_pointed_to_vllm_before_prompts_are_read(pair, monkeypatch, study):
    for file in Path().glob("*.jsonl"):
        file.unlink()
    Path("outputs/recordings/other").mkdir(parents=True)
    Path("outputs/recordings/other/settings.json").write_text("{}")
    monkeypatch.setattr(preflight, "memory", lambda device: 1000)
    refusal = run(*pair, *study)
    assert "won't fit" in refusal and "target.backend=vllm" in refusal


@pytest.mark.parametrize(
    ("replies", "warning", "loads"),
    [
        (DDTreeError("ddtree does not support ALiBi"), "accept lengths stand: .*ALiBi", set()),
        ([[[[0.01]]], [None], ["H100"]], "8 requests of 50 tokens", {(1, 50)}),
    ],
)
def test_steps_that_cannot_be_timed_cost_only_their_speeds(pair, monkeypatch, replies, warning, loads):
    monkeypatch.setattr(launch, "engine", lambda *_: mock.Mock(**{"collective_rpc.side_effect": replies}))
    asked = settings(*pair)
    with pytest.warns(UserWarning, match=warning):
        timings = step_times.time_steps(asked, [], [(1, 50), (8, 50)], asked.sampling, 1, Path("costs"))
    assert {cost.load for cost in timings.costs} == loads
