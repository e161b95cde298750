import pytest
import torch

from ddtree import Engine, SamplingParams
from ddtree.analysis.diagnosis.lossless import first_difference
from ddtree.analysis.diagnosis.thinking import by_phase
from ddtree.drafters.ngram import NgramDrafter
from ddtree.kernels.noise_ref import gumbel_noise
from ddtree.target import load_target

PROMPT = [11, 12, 13]


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_the_first_differing_token_comes_with_its_logit_gap(checkpoint, temperature):
    folder, model = checkpoint("llama")
    target, params = load_target(folder, "cpu"), SamplingParams(6, temperature, seed=3, ignore_eos=True)
    plain = Engine(target).generate(PROMPT, params)[0].token_ids
    assert first_difference(target, PROMPT, plain, plain, params) is None

    scores = model(torch.tensor([PROMPT + plain[:4]])).logits[0, -1]
    scores += temperature * gumbel_noise(torch.tensor(3), torch.tensor(6), torch.arange(len(scores)))
    best = scores.topk(3)
    assert best.indices[0] == plain[4]
    other = [*plain[:4], int(best.indices[2]), 0]
    found = first_difference(target, PROMPT, plain, other, params)
    assert (found["position"], found["plain"], found["token"]) == (4, plain[4], other[4])
    assert found["gap"] == pytest.approx(float(best.values[0] - best.values[2]), abs=1e-4)
    rounded = first_difference(load_target(folder, "cpu", "bfloat16"), PROMPT, plain, other, params)
    assert rounded["step"] > 1000 * found["step"] > 0


@pytest.mark.filterwarnings("ignore:almost no drafted token")
def test_float32_is_equal_and_bfloat16_differs_only_at_near_ties(checkpoint):
    """Row 11 of the known faults."""
    prompts, params = [[11, 12, n] for n in range(20, 52)], SamplingParams(24, 0, ignore_eos=True)
    found = {}
    for dtype in ("float32", "bfloat16"):
        target = load_target(checkpoint("qwen3_5")[0], "cpu", dtype)
        engines = (
            Engine(target, batch_size=32),
            Engine(target, None, NgramDrafter(), "ddtree", 4, batch_size=32),
        )
        outputs = zip(prompts, *(engine.generate(prompts, params) for engine in engines), strict=True)
        each = (first_difference(target, p, a.token_ids, b.token_ids, params) for p, a, b in outputs)
        found[dtype] = [difference["gap"] / difference["step"] for difference in each if difference]
    assert found["float32"] == []
    assert max(found["bfloat16"], default=0) < 16


def test_rounds_are_split_where_the_reasoning_ends():
    think, end = 8, 9
    text = {"token_ids": [1, 1, end, 2, 2, 2, 2], "accept_lengths": [1, 2, 4]}
    on = by_phase([text | {"prompt_token_ids": [think, end, 3, think]}], (think, end))
    assert {name: (part["tokens"], part["rounds"]) for name, part in on.items()} == {
        "reasoning": (3, 2),
        "answer": (4, 1),
    }
    assert list(by_phase([text | {"prompt_token_ids": [3, think, end]}], (think, end))) == ["answer"]
