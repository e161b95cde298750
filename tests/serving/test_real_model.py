"""`vllm serve` with SmolLM2-135M's real weights, the shipped drafter and the Triton kernels."""

import json

import pytest

from ddtree.experiments.benchmarks.servers import VLLM, server
from ddtree.serving.flags import speculative_config
from tests.serving.harness import vllm

openai = pytest.importorskip("openai")

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
TOKENS = 8  # Triton's interpreter takes seconds for a step.
SETTINGS = dict(dtype="float32", max_model_len=64, max_num_seqs=1, max_num_batched_tokens=48)
SETTINGS |= dict(kv_cache_memory_bytes=2**26)


def test_an_openai_client_gets_plain_vllms_text(tmp_path, monkeypatch):
    plain = vllm.LLM(TARGET, enforce_eager=True, **SETTINGS)
    try:
        params = vllm.SamplingParams(temperature=0, max_tokens=TOKENS, logprobs=0)
        (expected,) = plain.chat(QUESTION, params, use_tqdm=False)[0].outputs
    finally:
        plain.llm_engine.engine_core.shutdown()

    speculation = speculative_config("shipped:smollm2-135m-dflash", budget=7, size="fixed", kernels="triton")
    command = [*VLLM, "serve", TARGET, "--enforce-eager", "--speculative-config", json.dumps(speculation)]
    command += ["--worker-cls=tests.serving.cpu.worker.HostTreeWorker"]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
    monkeypatch.delenv("VLLM_ENABLE_V1_MULTIPROCESSING")
    with server(command, tmp_path / "server.log", 900) as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        (answer,) = client.chat.completions.create(
            model=TARGET, messages=QUESTION, temperature=0, max_tokens=TOKENS, logprobs=True
        ).choices
        page = client.get(f"{url}/metrics", cast_to=str)

    assert answer.message.content == expected.text and "Paris" in expected.text
    logprobs = [
        step[token].logprob for token, step in zip(expected.token_ids, expected.logprobs, strict=True)
    ]
    assert [token.logprob for token in answer.logprobs.content] == pytest.approx(logprobs, abs=1e-3)
    assert 'kernels="triton"' in page and 'tree="adaptive"' in page
    assert not any(
        line.endswith(" 0.0") for line in page.splitlines() if 'ddtree:accepted_total{depth="1"' in line
    )
