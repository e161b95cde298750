import json

import pytest
import torch
import transformers
from omegaconf import OmegaConf

from ddtree.run import CONF
from tests.cli import run

pytest.importorskip("triton")

SHAPE = "hidden:32,mlp:32,heads:2,kv_heads:1,dim:16,rotary:8,stack:2"
SHAPE += ",key_heads:1,value_heads:2,key_dim:16,value_dim:16"
SIZES = "intermediate_size:32,num_attention_heads:2,num_key_value_heads:1,head_dim:16"
TARGET = f"{{model_type:qwen3,vocab_size:64,hidden_size:32,num_hidden_layers:2,{SIZES}}}"
DRAFTER = f"{{num_hidden_layers:1,rope_theta:100,block_size:3,{SIZES}}}"


def test_every_part_runs_and_a_failure_stops_no_other(tmp_path):
    error = run(
        "+experiment=gpu_bench",
        *(f"bench.models.{name}=null" for name in ("qwen36_27b", "qwen3_8b", "qwen36_35b_a3b")),
        "+bench.models.broken={target:{model_type:none}}",
        f"+bench.models.tiny={{target:{TARGET},drafter:{DRAFTER}}}",
        f"+bench.kernel_shape={{{SHAPE},page_size:16,width:4,max_depth:3}}",
        *["bench.nodes=7", "bench.contexts=[20]", "bench.round_context=20", "bench.repeats=1"],
        f"hydra.run.dir={tmp_path}",
    )
    assert error.endswith("are saved: broken")
    parts = json.loads((tmp_path / "gpu_bench.json").read_text())["parts"]
    assert [row["ok"] for row in parts["check"] + parts["deltanet"]] == [True] * 15
    for rival in ("tree", "tree, paged", "causal", "dense mask", "flex"):
        assert parts["attention"][0][f"{rival}, microseconds"]["value"] > 0
    assert parts["tiny"][0]["ddtree / chain"] > 0


@pytest.mark.parametrize(
    ("name", "file"),
    [("qwen36_27b", "Qwen3.6-27B"), ("qwen3_8b", "Qwen3-8B"), ("qwen36_35b_a3b", "Qwen3.6-35B-A3B")],
)
def test_the_models_have_the_real_shapes(shared, name, file):
    raw = json.loads((shared / f"configs/Qwen--{file}.json").read_text())
    ours = OmegaConf.to_container(
        OmegaConf.load(CONF / "experiment/gpu_bench.yaml").bench.models[name].target
    )

    def shapes(keys):
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**keys))
        return {key: tensor.shape for key, tensor in model.state_dict().items()}

    assert shapes(ours) == shapes(raw.get("text_config", raw))
