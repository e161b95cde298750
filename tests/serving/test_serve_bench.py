"""Only the end-to-end tests need vLLM."""

import json
import sys
from contextlib import nullcontext

import pytest
import tokenizers
import transformers

from ddtree import DDTreeError
from ddtree.experiments.benchmarks.serve_bench import arms, client
from ddtree.experiments.benchmarks.serve_bench import study as serve_bench
from ddtree.experiments.benchmarks.serve_bench.client import ServerLoad, prompts_of
from ddtree.experiments.record.turns import Workload
from tests.cli import settings, write_jsonl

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
    plain, *commands = (arms.serve_command(cfg, arm, 360) for arm in cfg.serve.arms)
    limits = ["--max-num-seqs=16", "--max-model-len=1000"]
    assert plain[-5:] == ["Qwen/Qwen3.6-27B", *limits, "--tensor-parallel-size", "2"]
    assert all(command[:-1] == [*plain, "--speculative-config"] for command in commands)
    keys = [json.loads(command[-1]) for command in commands]
    assert {k.pop("draft_tensor_parallel_size") for k in keys} == {2}
    chain = dict(method="dflash", model="z-lab/Qwen3.6-27B-DFlash", num_speculative_tokens=15)
    assert keys == [
        *(chain | dict(num_speculative_tokens=n) for n in (3, 7, 15)),
        chain | dict(num_speculative_tokens_per_batch_size=[[1, 8, 15], [9, 32, 7], [33, 256, 3]]),
        chain | dict(enable_adaptive_verification=True),
        dict(method="mtp", num_speculative_tokens=3),
        chain | dict(method="ddtree", num_speculative_tokens=63, speculator_options=dict(tree="adaptive")),
    ]


def speculation(cfg, arm):
    return json.loads(arms.serve_command(cfg, arm, 0)[-1])


def test_when_sampling_each_stock_chain_also_runs_with_sampled_drafts():
    listed = "serve.arms=[plain,dflash-7,dflash-15-ragged,mtp-3,adaptive-15,ddtree]"
    assert arms.all_arms(configure(listed)) == configure(listed).serve.arms
    cfg = configure(listed, "sampling=qwen")
    assert arms.all_arms(cfg)[6:] == ["dflash-7-probabilistic", "dflash-15-ragged-probabilistic"]
    sampled = speculation(cfg, "dflash-15-ragged") | dict(draft_sample_method="probabilistic")
    assert speculation(cfg, "dflash-15-ragged-probabilistic") == sampled
    assert speculation(cfg, "adaptive-15")["speculator_options"] == dict(tree="adaptive", size="fixed")


def test_vllm_takes_the_keys_of_every_stock_chain(models):
    from vllm import EngineArgs

    cfg = configure(f"drafter.path={models.drafter('dflash')}")

    def read(arm):
        arguments = EngineArgs(str(models.target("dense")[0]), speculative_config=speculation(cfg, arm))
        return arguments.create_engine_config().speculative_config

    assert read("dflash-3-table").uses_dynamic_speculative_decoding()
    ragged = read("dflash-3-ragged-probabilistic")
    assert ragged.enable_adaptive_verification and ragged.draft_sample_method == "probabilistic"


def test_limits_and_revisions_that_the_user_gives_are_passed_on():
    cfg = configure(
        f"drafter.shortlist={__file__}",
        "serve.args='--max_num_seqs 4'",
        "target.revision=abc",
        "drafter.revision=def",
    )
    *flags, keys = arms.serve_command(cfg, "ddtree", 360)
    assert flags[-6:-1] == ["--max-model-len=1000", "--max_num_seqs", "4", "--revision", "abc"]
    assert "--max-num-seqs=16" not in flags and json.loads(keys)["revision"] == "def"
    assert json.loads(keys)["speculator_options"]["shortlist"] == __file__


def test_runs_are_interleaved_and_summarised_by_median():
    assert [arm for _, arm in serve_bench.schedule(["a", "b"], 3)] == ["a", "b", "b", "a", "a", "b"]
    times = dict(median_ttft_ms=5, mean_tpot_ms=2)
    runs = [serve_bench.Measured(output_throughput=speed, **times) for speed in (30, 10, 11)]
    drafted = [run.model_copy(update=dict(spec_decode_acceptance_length=4)) for run in runs]
    plain, tree, other = serve_bench.summarise(
        ServerLoad(1, None), dict(plain=runs, ddtree=drafted, server=runs)
    )
    assert plain["tokens/s"] == {"value": 11, "low": 10, "high": 30}
    assert [row["round ms"]["value"] for row in (plain, tree, other)] == [2, 8, None]
    assert "over best chain" not in tree  # Plain decoding alone is not the baseline.


@pytest.mark.parametrize(("plain", "best", "gain"), [(10, "dflash-15-ragged", 1.2), (100, "plain", 0.6)])
def test_the_baseline_is_the_fastest_stock_way_to_serve_this_drafter(plain, best, gain):
    speeds = {
        "plain": plain,
        "dflash-7": 40,
        "dflash-15-ragged": 50,
        "mtp-3": 55,
        "ddtree-15": 58,
        "ddtree": 60,
    }
    results = {
        arm: [serve_bench.Measured(output_throughput=speed, median_ttft_ms=5, mean_tpot_ms=2)]
        for arm, speed in speeds.items()
    }
    tree = serve_bench.summarise(ServerLoad(1, None), results | {"dflash-15-table": []})[-1]
    assert (tree["best chain"], tree["over best chain"]["value"]) == (best, gain)


@pytest.mark.parametrize("chat", [True, False])
def test_a_long_context_comes_before_each_prompt_and_differs_among_requests_in_flight(tmp_path, chat):
    file = write_jsonl(tmp_path / "p.jsonl", [{"prompt": "Why? " * n + "Say."} for n in (1, 9, 3)])
    cfg = configure(f"data.path={file}", f"data.chat={chat}")
    each_byte = {byte: index for index, byte in enumerate(tokenizers.pre_tokenizers.ByteLevel.alphabet())}
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    transformers.GPT2Tokenizer(vocab=each_byte, merges=[], chat_template=template).save_pretrained(tmp_path)
    transformers.LlamaConfig(max_position_embeddings=4096).save_pretrained(tmp_path)
    workload = Workload.read(str(tmp_path), cfg.data)
    short = prompts_of(workload, ServerLoad(2, None))
    first, second, third = long = prompts_of(workload, ServerLoad(2, 2000))
    assert all(abs(len(ids) - 2000) < 50 for ids in long)
    assert [ids[-4:] for ids in long] == [ids[-4:] for ids in short]
    assert first[:1900] == third[:1900] and first[100:200] != second[100:200]
    with pytest.raises(DDTreeError, match="longer than the 8 tokens"):
        prompts_of(workload, ServerLoad(2, 8))


def test_a_long_context_is_cached_before_it_is_timed(checkpoint, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(client, "_bench", lambda options, *_: calls.append(options))
    cfg = configure(f"target.path={checkpoint('qwen3')[0]}")
    for context in (100, None):
        client.measure(cfg, "", ["a", "b", "c"], ServerLoad(2, context), tmp_path)
    assert [(call["num-prompts"], call["num-warmups"]) for call in calls] == [(2, 0), (3, 0), (3, 2)]
    assert calls[0]["extra-body"] == calls[1]["extra-body"] != calls[2]["extra-body"]  # by their salts


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("serve.arms=[dflash]", "unknown arm 'dflash'"),
        ("serve.arms=[ddtree-15-table]", "unknown arm"),
        ("serve.table=null", "needs serve.table"),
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
    overrides = (
        *paths,
        "tree.budget=7",
        "serve.arms=[ddtree]",
        "serve.contexts=[12]",
        f"serve.args='{one_at_a_time}'",
    )
    # The gauge of running requests is read four times a second, so the answers must outlast several readings.
    overrides += ("sampling.max_tokens=64",)
    result = bench(tmp_path, *overrides)
    assert result["failures"] == {} and result["versions"]["vllm"] and result["hardware"]
    (row,) = result["rows"]
    assert (row["arm"], row["concurrency"], row["context"]) == ("ddtree", 2, 12) and row["accept length"][
        "value"
    ] >= 1
    assert row["running"]["value"] == 1
    assert min(row[name]["value"] for name in ("tokens/s", "first token ms", "round ms")) > 0
    assert "DFlash drafter on layers" in (tmp_path / "ddtree.log").read_text()
    assert "tokens/s" in capsys.readouterr().out

    monkeypatch.setattr(serve_bench, "server", None)  # a second run only reads the results
    assert bench(tmp_path, *overrides) == result


def test_a_server_that_fails_is_reported_and_the_next_arm_runs(checkpoint, tmp_path, monkeypatch):
    start = serve_bench.server
    monkeypatch.setattr(arms, "VLLM", [sys.executable, "-c", "exit('ValueError: no MTP weights')"])
    monkeypatch.setattr(serve_bench, "installed_vllm", lambda: "0.35.0")
    monkeypatch.setattr(
        serve_bench, "server", lambda *args: start(*args) if "mtp" in args[0][-1] else nullcontext()
    )
    measured = dict(output_throughput=9, median_ttft_ms=5, mean_tpot_ms=2)
    monkeypatch.setattr(serve_bench, "measure", lambda *args: measured)
    result = bench(tmp_path, f"target.path={checkpoint('qwen3')[0]}", "serve.arms=[mtp-3,plain]")
    assert "no MTP weights" in result["failures"]["mtp-3"]
    assert [row["arm"] for row in result["rows"]] == ["plain"]

    (stored,) = tmp_path.glob("results/plain/*.json")
    stored.write_text(json.dumps(measured))  # as version 0.1.0 wrote it
    assert bench(tmp_path, f"target.path={checkpoint('qwen3')[0]}", "serve.arms=[mtp-3,plain]")["rows"]
    stored.write_text("{}")
    with pytest.raises(DDTreeError, match=r"0-2\.json is damaged .*output_throughput"):
        bench(tmp_path, f"target.path={checkpoint('qwen3')[0]}", "serve.arms=[mtp-3,plain]")
