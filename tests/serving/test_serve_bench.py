"""Only the end-to-end tests need vLLM."""

import json
import sys
from contextlib import nullcontext

import pytest

from ddtree import DDTreeError
from ddtree.experiments.benchmarks.serve_bench import arms
from ddtree.experiments.benchmarks.serve_bench import study as serve_bench
from ddtree.experiments.benchmarks.serve_steps import study as serve_steps
from tests import tiny
from tests.cli import settings

LIMITS = ["--dtype=float32", "--enforce-eager", "--max-model-len=96", "--max-num-seqs=2"]
LIMITS += ["--max-num-batched-tokens=40", "--kv-cache-memory-bytes=2097152"]


def configure(*overrides):
    return settings("+experiment=serve_bench", *overrides)


def bench(folder, *overrides):
    (folder / "given.jsonl").write_text('{"prompt": "t7 t8"}\n{"prompt": "t9"}\n')
    small = ["serve.concurrency=[2]", "serve.repeats=1", "sampling.max_tokens=3", "sampling.ignore_eos=true"]
    serve_bench.run(configure(f"data.path={folder / 'given.jsonl'}", *small, *overrides), folder)
    return json.loads((folder / "serve_bench.json").read_text())


def test_each_default_arm_gets_its_own_command():
    cfg = configure(
        "serve.args='--tensor-parallel-size 2'", "+serve.speculation.draft_tensor_parallel_size=2"
    )
    plain, *commands = (serve_bench.serve_command(cfg, arm, 360) for arm in cfg.serve.arms)
    limits = ["--max-num-seqs=16", "--max-model-len=1000"]
    assert plain[-5:] == ["Qwen/Qwen3.6-27B", *limits, "--tensor-parallel-size", "2"]
    assert all(command[:-1] == [*plain, "--speculative-config"] for command in commands)
    keys = [json.loads(command[-1]) for command in commands]
    methods = [(k["method"], k["num_speculative_tokens"], "model" in k) for k in keys]
    assert methods == [*(("dflash", n, True) for n in (5, 10, 15)), ("mtp", 3, False), ("ddtree", 63, True)]
    assert {k["draft_tensor_parallel_size"] for k in keys} == {2}


def test_limits_and_revisions_that_the_user_gives_are_passed_on():
    cfg = configure(
        f"drafter.shortlist={__file__}",
        "serve.args='--max_num_seqs 4'",
        "target.revision=abc",
        "drafter.revision=def",
    )
    *flags, speculation = serve_bench.serve_command(cfg, "ddtree", 360)
    assert flags[-6:-1] == ["--max-model-len=1000", "--max_num_seqs", "4", "--revision", "abc"]
    assert "--max-num-seqs=16" not in flags and json.loads(speculation)["revision"] == "def"
    assert json.loads(speculation)["speculator_options"]["shortlist"] == __file__


def test_runs_are_interleaved_and_summarised_by_median():
    assert [arm for _, arm in arms.schedule(["a", "b"], 3)] == ["a", "b", "b", "a", "a", "b"]
    times = dict(median_ttft_ms=5, mean_tpot_ms=2)
    runs = [serve_bench.Measured(output_throughput=speed, **times) for speed in (30, 10, 11)]
    drafted = [run.model_copy(update=dict(spec_decode_acceptance_length=4)) for run in runs]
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
        ("data.row_settings=true", "drop data.row_settings"),
        ("data.answers=logged", "drop data.answers"),
        ("drafter.min_confidence=0.5", "drop drafter.min_confidence"),
        ("serve.url=localhost", "serve.url must be"),
    ],
)
def test_bad_settings(tmp_path, override, message):
    with pytest.raises(DDTreeError, match=message):
        serve_bench.run(configure(override), tmp_path)


def test_end_to_end(models, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("VLLM_ENABLE_V1_MULTIPROCESSING")
    paths = f"target.path={models.target('dense')[0]}", f"drafter.path={models.drafter('dflash')}"
    one_at_a_time = " ".join([*LIMITS, "--max-num-seqs=1"])
    overrides = *paths, "tree.budget=7", "serve.arms=[ddtree]", f"serve.args='{one_at_a_time}'"
    # The gauge of running requests is read four times a second, so the answers must outlast several readings.
    overrides += ("sampling.max_tokens=64",)
    result = bench(tmp_path, *overrides)
    assert result["failures"] == {} and result["versions"]["vllm"].startswith("0.35.") and result["hardware"]
    (row,) = result["rows"]
    assert (row["arm"], row["concurrency"]) == ("ddtree", 2) and row["accept length"]["value"] >= 1
    assert row["running"]["value"] == 1
    assert min(row[name]["value"] for name in ("tokens/s", "first token ms", "round ms")) > 0
    assert "DFlash drafter on layers" in (tmp_path / "ddtree.log").read_text()
    assert "tokens/s" in capsys.readouterr().out

    monkeypatch.setattr(serve_bench, "server", None)  # a second run only reads the results
    assert bench(tmp_path, *overrides) == result


def test_a_server_that_fails_is_reported_and_the_next_arm_runs(checkpoint, tmp_path, monkeypatch):
    start = serve_bench.server
    monkeypatch.setattr(serve_bench, "VLLM", [sys.executable, "-c", "exit('ValueError: no MTP weights')"])
    monkeypatch.setattr("ddtree.experiments.benchmarks.serve_bench.server.version", lambda name: "0.35.0")
    monkeypatch.setattr(
        serve_bench, "server", lambda *args: start(*args) if "mtp" in args[0][-1] else nullcontext()
    )
    measured = dict(output_throughput=9, median_ttft_ms=5, mean_tpot_ms=2)
    monkeypatch.setattr(serve_bench, "_bench", lambda *args: measured)
    result = bench(tmp_path, f"target.path={checkpoint('qwen3')[0]}", "serve.arms=[mtp-3,plain]")
    assert "no MTP weights" in result["failures"]["mtp-3"]
    assert [row["arm"] for row in result["rows"]] == ["plain"]

    (stored,) = tmp_path.glob("results/plain/*.json")
    stored.write_text(json.dumps(measured))  # as version 0.1.0 wrote it
    assert bench(tmp_path, f"target.path={checkpoint('qwen3')[0]}", "serve.arms=[mtp-3,plain]")["rows"]
    stored.write_text("{}")
    with pytest.raises(DDTreeError, match=r"0-2\.json is damaged .*output_throughput"):
        bench(tmp_path, f"target.path={checkpoint('qwen3')[0]}", "serve.arms=[mtp-3,plain]")


def test_steps_are_set_against_the_baseline_only_at_equal_load():
    timing = serve_steps.Timing
    rows = serve_steps.summarise(
        {
            ("dflash-15", 1): [timing(20, 1), timing(18, 1), timing(40, 1)],
            ("ddtree-63", 1): [timing(22, 1)],
            ("dflash-15", 64): [timing(40, 9)],
            ("ddtree-15", 64): [timing(90, 64)],
        }
    )
    expected = [(1, None), (1.1, 1.08), (1, None), (None, 1.05)]
    assert [(row["over dflash-15"], row["goal"]) for row in rows] == expected


def test_steps_are_timed_on_dummy_weights(tmp_path):
    """The preset's own configs, made tiny."""
    pytest.importorskip("vllm")
    heads = dict(num_attention_heads=2, num_key_value_heads=1, intermediate_size=16)
    linear = dict(num_key_heads=1, num_value_heads=1, key_head_dim=16, value_head_dim=16)
    target = heads | dict(vocab_size=tiny.VOCAB, hidden_size=16, num_hidden_layers=2)
    target |= {f"linear_{key}": size for key, size in linear.items()}
    drafter = heads | {"head_dim": 16, "dflash_config.target_layer_ids": "[0]"}
    overrides = [f"steps.target.{key}={value}" for key, value in target.items()]
    overrides += [f"steps.drafter.{key}={value}" for key, value in drafter.items()]
    overrides += ["+steps.target.layer_types=[linear_attention,full_attention]"]
    overrides += ["steps.arms=[ddtree-15]", "steps.concurrency=[3]", "steps.repeats=1", "steps.timed=2"]
    limits = " ".join([*LIMITS, "--max-model-len=256", "--kv-cache-memory-bytes=33554432"])
    overrides += ["steps.context=4", f"steps.args='{limits}'"]
    serve_steps.run(settings("+experiment=serve_steps", *overrides), tmp_path)
    result = json.loads((tmp_path / "serve_steps.json").read_text())
    assert [(row["concurrency"], row["running"]) for row in result["rows"]] == [(3, 2)]
    assert all(row["step ms"]["value"] > 0 for row in result["rows"])
    assert "DFlash drafter on layers" in (tmp_path / "ddtree-15.log").read_text()
