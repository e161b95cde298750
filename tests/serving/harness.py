"""Tiny checkpoints in a real vLLM engine, and the checks that several test files share."""

from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

import pytest
import torch

from ddtree.drafters import load_drafter
from ddtree.target import load_target
from tests import tiny
from tests.drafters.common import dspark, paths, save_random

vllm = pytest.importorskip("vllm", reason="needs vLLM: run `make test-vllm`")

BUDGET = 9
TARGETS = {
    "dense": dict(family="qwen3"),
    "hybrid": dict(family="qwen3_5", linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=8),
    "moe": dict(family="qwen3_5_moe", wrapped=True),
}
DRAFTERS = {
    "dflash": {},
    "windowed": dict(
        layer_types=["sliding_attention", "full_attention"], sliding_window=8, use_sliding_window=True
    ),
    "dspark": dspark(architectures=["Qwen3DSparkModel"], draft_vocab_size=80, block_size=4),
}
SETTINGS = dict(
    dtype="float32",
    enforce_eager=True,
    block_size=16,
    max_model_len=96,
    max_num_seqs=4,
    max_num_batched_tokens=40,
    kv_cache_memory_bytes=2**21,
    disable_log_stats=False,
)


def prompt(length, seed=0):
    return torch.randint(3, tiny.VOCAB, (length,), generator=torch.manual_seed(100 * seed + length)).tolist()


def sharing(size, requests, **keys):
    """For `Models.serve`: steps share `size` nodes a request, and replay one imitated graph."""
    table = dict(
        num_speculative_tokens_per_batch_size=[(1, requests, size)], enable_adaptive_verification=True
    )
    graphs = dict(
        mode=0, cudagraph_mode="FULL_DECODE_ONLY", decode_cudagraph_capture_request_sizes=[requests]
    )
    return dict(
        speculation=table | dict(speculator_options=dict(size="auto")) | keys,
        enforce_eager=False,
        compilation_config=graphs,
        max_num_seqs=requests,
        max_num_batched_tokens=64,
        additional_config=dict(skips_warm_up=True),
    )


class Models:
    def __init__(self, folder):
        self.target = cache(lambda name: (folder / name, tiny.save_target(folder / name, **TARGETS[name])))
        self.drafter = cache(lambda name: save_random(folder / name, **DRAFTERS[name]))

    def arguments(self, target, drafter="dflash", speculation=None, **settings):
        """For vLLM's `LLM` or `EngineArgs`."""
        if drafter:
            keys = dict(method="ddtree", model=str(self.drafter(drafter)), num_speculative_tokens=BUDGET)
            keys |= speculation or {}
            # Timing every size is slow here, so only the tests of sizes ask for it. Tests steer a tree
            # through the drafter's chances, which only `ddtree` takes as they are.
            options = keys.get("speculator_options", {})
            tree = {} if "head" in options else dict(tree="ddtree")
            keys["speculator_options"] = dict(size="fixed") | tree | options
            settings["speculative_config"] = {key: value for key, value in keys.items() if value is not None}
        return SETTINGS | settings | {"model": str(self.target(target)[0])}

    @contextmanager
    def serve(self, target, drafter="dflash", speculation=None, **settings):
        from vllm.distributed import cleanup_dist_env_and_memory

        llm = None
        try:
            llm = vllm.LLM(**self.arguments(target, drafter, speculation, **settings))
            yield Served(llm, *self.target(target), drafter and self.drafter(drafter))
        finally:
            if llm:
                llm.llm_engine.engine_core.shutdown()
            else:
                cleanup_dist_env_and_memory()


@dataclass
class Served:
    llm: Any
    folder: Path
    model: Any  # the same weights in transformers
    drafter: Path | None

    @property
    def runner(self):
        return self.llm.collective_rpc(lambda worker: worker.model_runner)[0]

    @property
    def scheduler(self):
        return self.llm.llm_engine.engine_core.engine_core.scheduler

    @property
    def rounds(self):
        return self.llm.collective_rpc(lambda worker: worker.probe.rounds)[0]

    def sizes_by_step(self):
        return [[len(r.tokens) for r in step] for _, step in groupby(self.rounds, key=lambda r: r.step)]

    def vary_the_doubt(self):
        self.llm.collective_rpc(lambda worker: worker.probe.doubt.fill_(2))

    def logprobs(self, text):
        return self.model(torch.tensor([text])).logits[0].log_softmax(-1)

    def greedy(self, start, count):
        text = list(start)
        for _ in range(count):
            text.append(int(self.logprobs(text)[-1].argmax()))
        return text

    def expect(self, texts):
        self.llm.collective_rpc(lambda worker: worker.probe.expect(texts))

    def generate(self, prompts, params):
        return self.llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False)

    def check_greedy(self, prompts, count, **changes):
        """Decode with a steered drafter, and compare tokens and log-probabilities with transformers."""
        texts = [self.greedy(p, count) for p in prompts]
        self.expect(texts)
        outputs = self.generate(prompts, greedy(count, **changes))
        for output, text in zip(outputs, texts, strict=True):
            self.check_logprobs(output)
            assert output.prompt_token_ids + list(output.outputs[0].token_ids) == text
        return outputs

    def check_logprobs(self, output):
        start, answer = output.prompt_token_ids, output.outputs[0]
        expected = self.logprobs(start + list(answer.token_ids))[len(start) - 1 : -1]
        for row, token, reported in zip(expected, answer.token_ids, answer.logprobs, strict=True):
            assert token in reported
            assert {t: x.logprob for t, x in reported.items()} == pytest.approx(
                {t: row[t].item() for t in reported}, abs=1e-4
            )

    def check_drafts(self, block_size=None):
        """Every draft since `expect` has the log-probabilities of the standalone engine's drafter."""
        target = load_target(self.folder, "cpu", "float32", "torch")
        drafter = load_drafter(self.drafter, target)
        drafts = self.llm.collective_rpc(lambda worker: worker.probe.drafts)[0]
        assert len(drafts) > 2
        for text, served in drafts:
            tokens, anchor = torch.tensor(text), torch.tensor([len(text) - 1])
            with torch.inference_mode():
                taps = target.read(tokens, drafter.taps)[1]
                own = drafter.lattices_at(tokens, taps, anchor, block_size or drafter.block_size, tiny.VOCAB)
            torch.testing.assert_close(served.logq, own.logq, atol=1e-4, rtol=0)
            assert paths(served, width=2).keys() == paths(own, width=2).keys()

    def counter(self, name):
        (metric,) = (m for m in self.llm.get_metrics() if m.name == f"vllm:{name}")
        return torch.tensor(metric.values if hasattr(metric, "values") else metric.value)


def greedy(count, **changes):
    return vllm.SamplingParams(**dict(temperature=0, max_tokens=count, ignore_eos=True, logprobs=3) | changes)
