"""Answers requests in a vLLM engine of its own process: `python answer.py JOB.json ANSWERS.json`."""

import json
import sys
from pathlib import Path

import vllm

COUNTERS = ("spec_decode_num_drafts", "spec_decode_num_accepted_tokens", "prefix_cache_hits")


def counters(llm):
    values = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
    return [values.get(f"vllm:{name}", 0) for name in COUNTERS]


def answer(llm, requests):
    before = counters(llm)
    prompts = [{"prompt_token_ids": prompt} for prompt, _ in requests]
    params = [vllm.SamplingParams(logprobs=0, ignore_eos=True, **keys) for _, keys in requests]
    answers = [output.outputs[0] for output in llm.generate(prompts, params, use_tqdm=False)]
    rounds, accepted, cached = (new - old for new, old in zip(counters(llm), before, strict=True))
    return {
        "tokens": [list(one.token_ids) for one in answers],
        "logprobs": [
            [row[token].logprob for row, token in zip(one.logprobs, one.token_ids, strict=True)]
            for one in answers
        ],
        "accept_length": 1 + accepted / max(rounds, 1),
        "cached_tokens": cached,
    }


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    engine = vllm.LLM(**job["engine"])
    Path(sys.argv[2]).write_text(
        json.dumps({name: answer(engine, case) for name, case in job["cases"].items()})
    )
