"""`target.backend=vllm` against the standalone engine, through the command line."""

from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import ddtree
from ddtree.hub import read_json
from ddtree.serving.offline import launch
from ddtree.training.answers import load_shard
from tests import tiny
from tests.cli import read_jsonl, run, write_jsonl
from tests.drafters.common import dspark, save_random
from tests.serving.harness import SETTINGS, TARGETS

VOCAB = 16  # A random drafter is then often right on some branch.
SAMPLED = dict(temperature=0.9, top_k=9, top_p=0.95, presence_penalty=0.7, repetition_penalty=1.2, seed=5)
LONG = " ".join(f"t{3 + i * i % 11}" for i in range(45))  # more than one chunk of prefill
ROWS = [
    {"prompt": "t4 t9 t7"},
    {"prompt": LONG, **SAMPLED, "min_tokens": 8},
    {"prompt": "t5", "temperature": 1.3, "logit_bias": {"6": 2}, "stop": ["t6 "], "min_tokens": 3},
    {"turns": ["t8 t3", "t11"], "temperature": 1.0, "stop_token_ids": [3, 4, 5], "min_tokens": 4},
]
SWEEP = ["+experiment=sweep", "sweep.trees=[chain,ddtree,adaptive]", "sweep.budgets=[2,6]", "tree.budget=6"]
SWEEP += ["sweep.widths=[null]", "sweep.block_sizes=[3,null]", "sweep.report=false", "cost.concurrency=[]"]


def in_vllm(**changes):
    arguments = {name: value for name, value in SETTINGS.items() if name != "disable_log_stats"} | changes
    return ["target.backend=vllm", *(f"target.vllm.{name}={value}" for name, value in arguments.items())]


@pytest.fixture
def pair(tmp_path, monkeypatch):
    """Makes the checkpoints, and returns a function that runs a job with them into a folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda self, file, **_: open(file, "w").close())
    write_jsonl(tmp_path / "rows.jsonl", ROWS)

    def make(target, **drafter):
        tiny.save_target(tmp_path / "target", **TARGETS[target], vocab_size=VOCAB, eos_token_id=1)
        save_random(tmp_path / "drafter", vocab_size=VOCAB, **drafter)
        keys = ["target.path=./target", "drafter.path=./drafter", "target.kernels=torch", "data.turns=2"]
        keys += ["data.path=rows.jsonl", "data.row_settings=true", "sampling.max_tokens=12"]
        return lambda folder, *more: run(*keys, *more, f"hydra.run.dir={folder}")

    return make


@pytest.fixture
def one_engine(monkeypatch):
    """Jobs with the same arguments share their engine until the test ends."""
    with launch.stopping_vllm():
        monkeypatch.setattr("ddtree.experiments.harness.studies.stopping_vllm", nullcontext)
        yield


def assert_same_sweeps(ours, theirs):
    for block_size in (3, None):
        recordings = [ddtree.load_recording(folder, block_size) for folder in (ours, theirs)]
        assert recordings[0].requests[0].text != recordings[1].requests[0].text
        for own, other in zip(*recordings, strict=True):
            assert own.tokens.equal(other.tokens)
            assert (own.seed, own.temperature) == (other.seed, other.temperature)
            assert own.lattice.tokens.equal(other.lattice.tokens)
            assert own.lattice.next.equal(other.lattice.next)
            torch.testing.assert_close(own.lattice.logq, other.lattice.logq, atol=1e-3, rtol=0)
        lengths = [len(trace.output) for trace in recordings[0]]
        assert len(lengths) == 5 and min(lengths) < 12 == max(lengths)
    own, other = (read_json(Path(folder, "sweep.json"))["points"] for folder in (ours, theirs))
    assert own == other
    rounds = {(point["tree"], point["budget"]): point["rounds"] for point in own}
    assert rounds["ddtree", 6] < rounds["chain", 6]


def test_two_ranks_with_packed_weights_record_a_hybrid_target_as_our_engine_does(pair, monkeypatch):
    """As by default, the scheduler is in another process too."""
    from tests.serving.extensions import Packed

    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")  # Workers then know the stand-in.
    job = pair("hybrid", layer_types=["sliding_attention", "full_attention"], sliding_window=8)
    assert job("ours", *SWEEP) == 0
    assert job("theirs", *SWEEP, *in_vllm(tensor_parallel_size=2, quantization=Packed.get_name())) == 0
    assert_same_sweeps("ours", "theirs")


def test_a_dense_target_with_dspark_is_swept_fitted_and_ablated_as_in_our_engine(
    pair, one_engine, monkeypatch, capsys
):
    """The cache is so small that requests are preempted, and graphs are on."""
    taps = {"mask_token_id": tiny.MASK, "target_layer_ids": [2, -1]}
    scheduler = pytest.importorskip("vllm.v1.core.sched.scheduler").Scheduler
    preempt = mock.create_autospec(scheduler._preempt_request, side_effect=scheduler._preempt_request)
    monkeypatch.setattr(scheduler, "_preempt_request", preempt)
    job = pair("dense", **dspark(block_size=4), dflash_config=taps)
    graphs = "{mode:0,cudagraph_mode:FULL_DECODE_ONLY,cudagraph_capture_sizes:[2,4]}"
    vllm = in_vllm(
        enforce_eager=False, compilation_config=graphs, max_model_len=64, num_gpu_blocks_override=5
    )
    assert job("ours", *SWEEP) == job("theirs", *SWEEP, *vllm) == 0
    assert_same_sweeps("ours", "theirs")
    assert any(call.args[1].num_prompt_tokens > 45 for call in preempt.call_args_list)

    logged = [{"role": "user", "content": "t4 t5"}, {"role": "assistant", "content": "t6 t7 t6 t7 t9"}]
    write_jsonl(Path("logged.jsonl"), [{"messages": logged}])
    for name, more in (("ours", []), ("theirs", vllm)):
        assert job(f"logged-{name}", "data.path=logged.jsonl", "data.answers=logged", *more) == 0
    assert read_jsonl(Path("logged-ours/generations.jsonl")) == read_jsonl(
        Path("logged-theirs/generations.jsonl")
    )

    write_jsonl(Path("fit.jsonl"), [{"prompt": f"t{i} t9"} for i in range(3, 7)])
    fit = ["fit.sources=[{path:fit.jsonl,weight:1}]", "fit.prompts=4", "fit.max_tokens=6", "fit.steps=5"]
    fit += ["fit.held_out=[{prompts:1,sampling:{temperature:1.0}}]", "fit.temperature=0.6"]
    assert job("fit-theirs", "+experiment=fit", *fit, *vllm) == job("fit-ours", "+experiment=fit", *fit) == 0
    shards = [load_shard(Path(f"fit-{name}/answers/00000.safetensors")) for name in ("ours", "theirs")]
    for own, other in zip(*shards, strict=True):
        assert own.tokens.equal(other.tokens) and own.top_tokens.equal(other.top_tokens)
        torch.testing.assert_close(own.top_logp, other.top_logp, atol=0.01, rtol=0)

    ablation = ["+experiment=ablation", "ablation.budgets=[4]", "fit.sources=[]", "data.sets=null"]
    ablation += ["ablation.samplings=[{name:own,sampling:{}}]"]
    assert job("ablation-ours", *ablation) == job("ablation-theirs", *ablation, *vllm) == 0
    assert read_json(Path("ablation-ours/ablation.json")) == read_json(Path("ablation-theirs/ablation.json"))

    assert "has room for 64" in job("long", *SWEEP, *vllm, "sampling.max_tokens=30", "data.turns=1")
    assert capsys.readouterr().out.count("vLLM:    starting") == 1


def test_an_adapter_learns_from_the_same_drafts_as_in_our_engine(pair, one_engine):
    job = pair("dense")
    write_jsonl(Path("fit.jsonl"), [{"prompt": f"t{i} t9"} for i in range(3, 7)])
    fit = ["+experiment=fit", "fit.sources=[{path:fit.jsonl,weight:1}]", "fit.prompts=4", "fit.max_tokens=9"]
    fit += ["fit.held_out=[{prompts:1,sampling:{}}]", "fit.temperature=0", "fit.steps=5"]
    assert job("ours", *fit) == job("theirs", *fit, *in_vllm()) == 0
    own, other = (load_file(f"{folder}/drafts/00000.safetensors") for folder in ("ours", "theirs"))
    assert len(own["anchor"]) > 3 and own["teacher"].sum() > 3
    torch.testing.assert_close(own, other, atol=0.01, rtol=0)


def test_the_main_job_replays_live_rounds_and_predicts_speeds_from_vllms_steps(pair, capsys):
    job = pair("dense")
    keys = ["tree=ddtree", "tree.budget=6", "baselines=[plain]", "batch_size=2", "data.limit=2"]
    assert job("live", *keys) == job("replayed", *keys, *in_vllm()) == 0
    live, replayed = (read_jsonl(Path(folder, "generations.jsonl")) for folder in ("live", "replayed"))
    for name in ("arm", "token_ids", "accept_lengths", "finish_reason"):
        assert [row[name] for row in live] == [row[name] for row in replayed]

    arms = read_json(Path("replayed/summary.json"))["arms"]
    for arm in arms.values():
        predicted = arm["predicted"]
        assert arm["tokens_per_s"] is None and predicted["device"].startswith("vLLM 0.3")
        rounds_per_s = 2 * 1000 / predicted["ms_per_round"]
        assert predicted["tokens_per_s"] == pytest.approx(arm["accept_length"] * rounds_per_s)
    printed = capsys.readouterr().out
    assert "predicted speed-up" in printed and printed.count("vLLM:    starting") == 3

    assert job("replayed", *keys, *in_vllm()) == 0
    assert "vLLM:" not in capsys.readouterr().out and read_json(Path("replayed/summary.json"))["arms"] == arms


def test_a_misspelt_engine_argument_is_refused_before_any_prompt_is_read(pair):
    refusal = pair("dense")("out", *in_vllm(tensor_paralel_size=2), "data.path=missing.jsonl")
    assert "target.vllm.tensor_paralel_size" in refusal and "did you mean tensor_parallel_size" in refusal


@pytest.mark.parametrize("target", ["dense", "hybrid"])
def test_the_turns_of_a_conversation_come_from_the_prefix_cache(pair, monkeypatch, target):
    job = pair(target)
    ids = [3 + i * i % 11 + i % 3 for i in range(120)]
    write_jsonl(Path("turns.jsonl"), [{"input_ids": ids, "loss_mask": ([0] * 25 + [1] * 5) * 4}])
    keys = [*SWEEP, "data.path=turns.jsonl", "data.answers=logged", "data.turns=null"]
    scheduled = []
    scheduler = pytest.importorskip("vllm.v1.core.sched.scheduler").Scheduler
    schedule = scheduler.schedule

    def counted(*arguments, **options):
        scheduled.append((step := schedule(*arguments, **options)).total_num_scheduled_tokens)
        return step

    monkeypatch.setattr(scheduler, "schedule", counted)
    assert (
        job("ours", *keys)
        == job("theirs", *keys, *in_vllm(enable_prefix_caching=True, max_model_len=128))
        == 0
    )
    for ours, theirs in zip(ddtree.load_recording("ours"), ddtree.load_recording("theirs"), strict=True):
        torch.testing.assert_close(ours.lattice.logq, theirs.lattice.logq, atol=1e-3, rtol=0)
    assert 119 <= sum(scheduled) < 29 + 59 + 89 + 119
