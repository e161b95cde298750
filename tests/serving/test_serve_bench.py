"""Only the end-to-end test needs vLLM."""

import json
import sys
from contextlib import nullcontext

import pytest
from hydra import compose, initialize_config_module

from ddtree import DDTreeError
from ddtree.experiments.serve_bench import study as serve_bench

LIMITS = ["--dtype=float32", "--enforce-eager", "--max-model-len=96", "--max-num-seqs=2"]
LIMITS += ["--max-num-batched-tokens=40", "--kv-cache-memory-bytes=2097152"]


def configure(*overrides):
    with initialize_config_module("ddtree.conf", version_base="1.3"):
        return compose("config", ["+experiment=serve_bench", *overrides])


def bench(folder, *overrides):
    (folder / "given.jsonl").write_text('{"prompt": "t7 t8"}\n{"prompt": "t9"}\n')
    small = ["serve.concurrency=[2]", "serve.repeats=1", "sampling.max_tokens=3", "sampling.ignore_eos=true"]
    serve_bench.run(configure(f"data.path={folder / 'given.jsonl'}", *small, *overrides), folder)
    return json.loads((folder / "serve_bench.json").read_text())


def test_each_default_arm_gets_its_own_command():
    cfg = configure(
        "serve.args='--tensor-parallel-size 2'", "+serve.speculation.draft_tensor_parallel_size=2"
    )
    plain, *commands = (serve_bench.serve_command(cfg, arm) for arm in cfg.serve.arms)
    assert plain[-3:] == ["Qwen/Qwen3.6-27B", "--tensor-parallel-size", "2"]
    assert all(command[:-1] == [*plain, "--speculative-config"] for command in commands)
    keys = [json.loads(command[-1]) for command in commands]
    methods = [(k["method"], k["num_speculative_tokens"], "model" in k) for k in keys]
    assert methods == [*(("dflash", n, True) for n in (5, 10, 15)), ("mtp", 3, False), ("ddtree", 63, True)]
    assert {k["draft_tensor_parallel_size"] for k in keys} == {2}


def test_runs_are_interleaved_and_summarised_by_median():
    assert [arm for _, arm in serve_bench.schedule(["a", "b"], 3)] == ["a", "b", "b", "a", "a", "b"]
    runs = [dict(output_throughput=speed, median_ttft_ms=5, mean_tpot_ms=2) for speed in (30, 10, 11)]
    drafted = [run | dict(spec_decode_acceptance_length=4) for run in runs]
    plain, tree, other = serve_bench.summarise(
        {("plain", 1): runs, ("ddtree", 1): drafted, ("server", 1): runs}
    )
    assert plain["tokens/s"] == {"value": 11, "low": 10, "high": 30}
    assert [row["round ms"]["value"] for row in (plain, tree, other)] == [2, 8, None]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("serve.arms=[dflash]", "unknown arm 'dflash'"),
        ("serve.concurrency=4", "must be a list"),
        ("serve.repeats=0", "serve.repeats"),
        ("serve.args='--port=1'", "may not hold --port"),
        ("serve.url=localhost", "serve.url must be"),
    ],
)
def test_bad_settings(tmp_path, override, message):
    with pytest.raises(DDTreeError, match=message):
        serve_bench.run(configure(override), tmp_path)


def test_end_to_end(models, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("VLLM_ENABLE_V1_MULTIPROCESSING")
    paths = f"target.path={models.target('dense')[0]}", f"drafter.path={models.drafter('dflash')}"
    overrides = *paths, "tree.budget=7", "serve.arms=[ddtree]", f"serve.args='{' '.join(LIMITS)}'"
    result = bench(tmp_path, *overrides)
    assert result["failures"] == {} and result["versions"]["vllm"].startswith("0.35.") and result["hardware"]
    (row,) = result["rows"]
    assert (row["arm"], row["concurrency"]) == ("ddtree", 2) and row["accept length"]["value"] >= 1
    assert min(row[name]["value"] for name in ("tokens/s", "first token ms", "round ms")) > 0
    assert "ddtree tree of 7 nodes" in (tmp_path / "ddtree.log").read_text()
    assert "tokens/s" in capsys.readouterr().out

    monkeypatch.setattr(serve_bench, "server", None)  # a second run only reads the results
    assert bench(tmp_path, *overrides) == result


def test_a_server_that_fails_is_reported_and_the_next_arm_runs(checkpoint, tmp_path, monkeypatch):
    start = serve_bench.server
    monkeypatch.setattr(serve_bench, "VLLM", [sys.executable, "-c", "exit('ValueError: no MTP weights')"])
    monkeypatch.setattr(serve_bench, "_vllm_version", lambda: "0.35.0")
    monkeypatch.setattr(
        serve_bench, "server", lambda *args: start(*args) if "mtp" in args[0][-1] else nullcontext()
    )
    measured = dict(output_throughput=9, median_ttft_ms=5, mean_tpot_ms=2)
    monkeypatch.setattr(serve_bench, "_bench", lambda *args: measured)
    result = bench(tmp_path, f"target.path={checkpoint('qwen3')[0]}", "serve.arms=[mtp-3,plain]")
    assert "no MTP weights" in result["failures"]["mtp-3"]
    assert [row["arm"] for row in result["rows"]] == ["plain"]
