import pytest
import torch

from ddtree import Engine, SamplingParams
from ddtree.drafters.ngram import NgramDrafter
from ddtree.experiments.compare.lossless import first_difference
from ddtree.kernels.sampling.noise_ref import gumbel_noise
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
    assert (found.position, found.plain, found.token) == (4, plain[4], other[4])
    assert found.gap == pytest.approx(float(best.values[0] - best.values[2]), abs=1e-4)
    assert not found.is_near_tie
    rounded = first_difference(load_target(folder, "cpu", "bfloat16"), PROMPT, plain, other, params)
    assert rounded.step > 1000 * found.step > 0


@pytest.mark.filterwarnings("ignore:almost no drafted token")
def test_float32_is_equal_and_bfloat16_differs_only_at_near_ties(checkpoint):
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
        found[dtype] = [difference for difference in each if difference]
    assert found["float32"] == []
    assert all(difference.is_near_tie for difference in found["bfloat16"]), found


def test_the_gap_is_taken_after_the_penalties_and_the_bias(checkpoint):
    folder, model = checkpoint("llama")
    target = load_target(folder, "cpu")
    first, second = model(torch.tensor([[*PROMPT, 20]])).logits[0, -1, [20, 21]].tolist()
    tied = SamplingParams(temperature=0, presence_penalty=1.5, logit_bias={21: first - 1.5 - second})
    assert first_difference(target, PROMPT, [20, 20], [20, 21], tied).is_near_tie
    assert not first_difference(target, PROMPT, [20, 20], [20, 21], SamplingParams(temperature=0)).is_near_tie
