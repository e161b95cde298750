"""The check of the adaptive tree's kernels must not depend on the settings of the program around it."""

from pathlib import Path

import pytest
import torch

import ddtree
from ddtree.builders.adaptive import HEAD_FILE, AdaptiveHead
from ddtree.builders.adaptive.beam import beam_search

on_gpu = pytest.importorskip("ddtree.builders.adaptive.on_gpu", reason="needs Triton")
CPU = torch.device("cpu")


@pytest.mark.parametrize("inference", [False, True])
def test_right_kernels_pass_where_torchs_float32_products_are_coarse(monkeypatch, inference):
    """Autocast stands in for TF32, which a CPU lacks."""
    head = AdaptiveHead.load(Path(ddtree.__file__).parent / "data/smollm2-135m-dflash" / HEAD_FILE)
    right = beam_search(*on_gpu._checked_round(head.sources.vocab_size, CPU), head, on_gpu.CHECKED_LIMITS)
    monkeypatch.setattr(on_gpu, "grow", lambda *given: right)
    random_state = torch.get_rng_state()
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode(inference):
        assert on_gpu.kernels_work(head, CPU)
    assert torch.equal(torch.get_rng_state(), random_state)
