"""A small random hybrid on a real GPU, in bfloat16 with CUDA graphs, against transformers in float32.

Plain vLLM is the control for rounding. Only 16 tokens are likely, so a random drafter's tree is accepted on
every branch.
"""

import json
import shutil
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import transformers

from tests import tiny
from tests.serving import cpu


def has_gpu():
    return (
        shutil.which("nvidia-smi")
        and subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout[:3] == b"GPU"
    )


pytestmark = pytest.mark.skipif(not (find_spec("vllm") and has_gpu()), reason="needs vLLM and an NVIDIA GPU")

LIKELY = 16
HIDDEN = 256
# Heads have Qwen3.6-27B's sizes, so the kernels take the tilings that they take there.
TARGET = dict(
    hidden_size=HIDDEN,
    intermediate_size=512,
    num_attention_heads=6,
    num_key_value_heads=1,
    head_dim=256,
    linear_num_key_heads=2,
    linear_num_value_heads=6,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    mamba_ssm_dtype="float32",
    max_position_embeddings=8192,
    initializer_range=0.06,
    rope_parameters=dict(
        rope_type="default", rope_theta=1e4, partial_rotary_factor=0.25, mrope_section=[11, 11, 10]
    ),
)
DRAFTER = dict(
    hidden_size=HIDDEN, intermediate_size=256, head_dim=128, block_size=16, max_position_embeddings=8192
)
ENGINE = dict(
    dtype="bfloat16",
    max_model_len=4096,
    max_num_seqs=12,
    max_num_batched_tokens=1024,
    enable_prefix_caching=True,
    disable_log_stats=False,
    gpu_memory_utilization=0.2,
    kv_cache_memory_bytes=2**30,
    # With these, vLLM compiles nothing but Triton.
    attention_backend="FLASH_ATTN",
    additional_config=dict(gdn_prefill_backend="triton"),
    kernel_config=dict(enable_cutedsl_warmup=False),
)
ENVIRONMENT = (
    cpu.ORIGINAL_ENVIRONMENT
    | cpu.OFFLINE
    | {
        "NCCL_SOCKET_IFNAME": "lo",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        "VLLM_USE_DEEP_GEMM": "0",
        "VLLM_TRITON_FORCE_FIRST_CONFIG": "1",  # Autotuning the prefill's kernels takes minutes.
    }
)
ARMS = {
    "ddtree": dict(speculator_options=dict(tree="ddtree", size="fixed")),
    "adaptive": dict(speculator_options=dict(tree="adaptive", size="fixed")),
    "table": dict(num_speculative_tokens_per_batch_size=[(1, 2, 63), (3, 5, 15), (6, 9, 3), (10, 12, 0)]),
    "auto": {},
}


def text(length, seed=0):
    return torch.randint(LIKELY, (length,), generator=torch.manual_seed(length + 7919 * seed)).tolist()


def case(prompts, tokens, **sampling):
    """Requests end at different steps, so the batch passes through many sizes."""
    return [(prompt, dict(max_tokens=tokens + 3 * i, seed=i, **sampling)) for i, prompt in enumerate(prompts)]


CASES = {
    "one": case([text(20)], 200, temperature=0),
    "padded": case([text(n) for n in (1, 2, 3, 63, 64, 65, 66)], 120, temperature=0.9, top_p=0.95, top_k=12),
    "queued": case([text(5 + 37 * n) for n in range(30)], 60),
    "across blocks": case([text(1500)], 900),
    "cached": case([text(1500), text(1500) + text(300, 1)], 100),
    "penalties": case([text(30), text(31)], 100, temperature=0.7, presence_penalty=1.5),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    model = tiny.save_target(folder / "target", "qwen3_5", **TARGET)
    model.lm_head.weight[:LIKELY] *= 3
    model.lm_head.weight[LIKELY:] = 0
    model.bfloat16().save_pretrained(folder / "target")
    config = tiny.drafter_config(**DRAFTER)
    tensors = tiny.drafter_tensors(config) | {"norm.weight": torch.full((HIDDEN,), 0.3)}  # It is never sure.
    tiny.save_drafter(folder / "drafter", config, tensors)
    return folder


@cache
def run(folder, arm):
    """Each case's answers, with the `errors` of their log-probabilities."""
    engine = ENGINE | dict(model=str(folder / "target"))
    if arm != "plain":
        engine["speculative_config"] = ARMS[arm] | dict(method="ddtree", model=str(folder / "drafter"))
    job, answers = folder / "job.json", folder / f"{arm}.json"
    job.write_text(json.dumps(dict(engine=engine, cases=CASES)))
    subprocess.run(
        [sys.executable, Path(__file__).with_name("answer.py"), job, answers], env=ENVIRONMENT, check=True
    )

    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "target", dtype=torch.float32)
    results = json.loads(answers.read_text())
    for name, result in results.items():
        errors = []
        for (prompt, _), tokens, logprobs in zip(
            CASES[name], result["tokens"], result["logprobs"], strict=True
        ):
            logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].detach()
            errors.append(logits.log_softmax(-1)[range(len(tokens)), tokens] - torch.tensor(logprobs))
        result["errors"] = torch.cat(errors).abs()
    return results


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("arm", ARMS)
def test_log_probabilities_are_as_close_to_transformers_as_plain_vllms(folder, arm, name):
    errors, control = run(folder, arm)[name]["errors"], run(folder, "plain")[name]["errors"]
    assert errors.mean() <= 1.5 * control.mean() + 0.005
    assert errors.max() <= 3 * control.max() + 0.1


@pytest.mark.parametrize(
    "arm", ["ddtree", "adaptive", "table"]
)  # With so small a target, `auto` may not draft.
def test_trees_are_accepted_with_penalties_too_and_prefixes_are_reused(folder, arm):
    results = run(folder, arm)
    assert min(results[name]["accept_length"] for name in ("across blocks", "penalties")) > 1.2
    assert results["cached"]["cached_tokens"] > 0
