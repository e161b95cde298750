"""The work of a round at Qwen3.6-27B's shapes, and the counter that it is counted with."""

import json

import pytest
import torch

from ddtree.experiments.benchmarks.round_work.counter import Counter, Work
from ddtree.kernels.backend import triton_kernels
from tests.cli import run

pytest.importorskip("triton")


@pytest.fixture(scope="module")
def rounds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("round_work")
    run("+experiment=round_work", f"hydra.run.dir={folder}")
    return json.loads((folder / "round_work.json").read_text())["rounds"]


@pytest.mark.parametrize("sampling", ["greedy", "qwen"])
def test_a_tree_takes_at_most_850_launches_and_adaptive_80_more(rounds, sampling):
    ddtree, adaptive = rounds["ddtree"][sampling], rounds["adaptive"][sampling]
    assert rounds["plain"][sampling]["launches"] < ddtree["launches"] <= 850
    assert ddtree["launches"] < adaptive["launches"] <= ddtree["launches"] + 80
    assert ddtree["triton_launches"] > 64 * 5  # two norms, a gate and the mixer's kernels in each layer


@pytest.mark.parametrize("tree", ["chain", "ddtree", "adaptive"])
def test_sampling_moves_at_most_800_megabytes_outside_the_layers_and_products(rounds, tree):
    work = rounds[tree]["qwen"]
    assert work["other_bytes"] <= 0.8e9
    assert work["phases"]["accept"]["other_bytes"] > 16 * 248320 * 2  # a kernel's pass over the logits counts
    assert work["product_bytes"] > 54e9


def test_the_drafter_takes_at_most_100_launches_and_100_megabytes_outside_products(rounds):
    phases = [rounds["ddtree"]["qwen"]["phases"][name] for name in ("draft", "draft commit")]
    assert sum(phase["launches"] for phase in phases) <= 100
    assert sum(phase["other_bytes"] for phase in phases) <= 0.1e9


def test_each_kind_of_launch_is_counted_with_its_bytes():
    with torch.device("meta"):
        x, weight, rows = torch.empty(2, 8), torch.empty(100, 8), torch.empty(2, dtype=torch.int64)
    counter = Counter([])
    steps = {
        "view": lambda: x.T.unsqueeze(0).new_empty(3),
        "product": lambda: torch.nn.functional.linear(x, weight),
        "elementwise": lambda: x + x,
        "gather": lambda: weight[rows],
        "kernel": lambda: triton_kernels().silu_gate(x, x),
    }
    with counter.counting():
        for counter.phase, step in steps.items():
            step()
    assert counter.phases == {
        "product": Work(launches=1, product_bytes=4 * (16 + 800 + 200)),
        "elementwise": Work(launches=1, other_bytes=3 * 64),
        "gather": Work(launches=1, other_bytes=16 + 2 * 64),
        "kernel": Work(launches=1, triton_launches=1, other_bytes=3 * 64),
    }
