import json
from itertools import product

import pytest
import torch
import transformers
from omegaconf import OmegaConf

from ddtree.experiments.benchmarks.gpu_bench import kernels, study
from ddtree.kernels.backend import TORCH
from ddtree.run import CONF
from tests import published
from tests.cli import run, settings

pytest.importorskip("triton")

SHAPE = "hidden:32,mlp:32,heads:2,kv_heads:1,dim:16,rotary:8,stack:2"
SHAPE += ",key_heads:1,value_heads:2,key_dim:16,value_dim:16,delta_layers:1"
SHAPE += ",experts:3,top_k:2,expert_hidden:16,expert_width:16"
SIZES = "intermediate_size:32,num_attention_heads:2,num_key_value_heads:1,head_dim:16"
TARGET = f"{{model_type:qwen3,vocab_size:64,hidden_size:32,num_hidden_layers:2,{SIZES}}}"
DRAFTER = f"{{num_hidden_layers:1,rope_theta:100,block_size:3,{SIZES}}}"


def test_every_part_runs_and_a_failure_stops_no_other(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(study, "GOAL_MODEL", "tiny")
    error = run(
        "+experiment=gpu_bench",
        *(f"bench.models.{name}=null" for name in ("qwen36_27b", "qwen3_8b", "qwen36_35b_a3b")),
        "+bench.models.broken={target:{model_type:none}}",
        f"+bench.models.tiny={{target:{TARGET},drafter:{DRAFTER}}}",
        f"+bench.kernel_shape={{{SHAPE},page_size:16,vocab:64,width:4,max_depth:3}}",
        *["bench.nodes=7", "bench.contexts=[20]", "bench.round_context=20", "bench.repeats=1"],
        *["bench.batches=[1,2]", "bench.prefill_tokens=9", "bench.kernels=torch"],
        f"hydra.run.dir={tmp_path}",
    )
    assert error.endswith("are saved: broken")
    result = json.loads((tmp_path / "gpu_bench.json").read_text())
    parts = result["parts"]
    assert [row["ok"] for row in parts["check"]] == [True] * len(TORCH.by_name())
    assert parts["attention"][0]["tree / causal"] > 0
    prefill, *rounds = parts["tiny"]
    assert [(row["requests"], row["sampling"]) for row in rounds] == list(product((1, 2), ("greedy", "qwen")))
    figures = [rounds[row][f"{tree} / chain"] for tree in ("ddtree", "adaptive") for row in (0, 1)]
    figures += [None, prefill["prefill, tokens/s"]["value"]]  # a CPU has no peak bandwidth
    assert [goal["measured"] for goal in result["goals"]] == figures
    assert "at most 1.05" in capsys.readouterr().out


def test_a_goal_is_met_on_its_own_side_of_the_limit():
    row = {
        "sampling": "greedy",
        "ddtree / chain": 1.04,
        "adaptive / chain": 1.2,
        "share of peak bandwidth": 0.7,
    }
    rows = [row | {"requests": 4, "ddtree / chain": 2.0}, row, {"prefill, tokens/s": {"value": 9000}}]
    assert [goal["met"] for goal in study.against_goals(rows)] == [True, None, False, None, False, True]


def test_flash_attention_3_is_timed_where_it_is_installed(monkeypatch):
    from ddtree.kernels.attention import flash

    causal_calls = []

    def varlen(q, causal, **options):
        causal_calls.append(causal)
        return torch.zeros_like(q), q.new_zeros(q.shape[1], len(q), dtype=torch.float32)

    monkeypatch.setattr(flash, "find", lambda device: flash.FlashAttention(varlen, 3))
    shape = {"heads": 1, "kv_heads": 1, "dim": 16, "page_size": 16}
    bench = settings("+experiment=gpu_bench", "bench.nodes=3", "bench.contexts=[20]", "bench.repeats=1").bench
    bench = bench.model_copy(update={"kernel_shape": shape})
    (row,) = kernels.attention(
        bench, torch.device("cuda" if torch.cuda.is_available() else "cpu"), torch.float16
    )
    assert row["tree with flash 3 / flash 3"] > 0 and set(causal_calls) == {False, True}


@pytest.mark.parametrize(
    ("name", "file"),
    [("qwen36_27b", "Qwen3.6-27B"), ("qwen3_8b", "Qwen3-8B"), ("qwen36_35b_a3b", "Qwen3.6-35B-A3B")],
)
def test_the_models_have_the_real_shapes(name, file):
    raw = published.config(f"Qwen--{file}")
    ours = OmegaConf.to_container(
        OmegaConf.load(CONF / "experiment/gpu_bench.yaml").bench.models[name].target
    )

    def shapes(keys):
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**keys))
        return {key: tensor.shape for key, tensor in model.state_dict().items()}

    assert shapes(ours) == shapes(raw.get("text_config", raw))
