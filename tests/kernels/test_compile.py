"""What the launchers launch at real models' shapes compiles, fits and fills a GPU. Needs no GPU."""

import pytest

from ddtree.kernels.backend import TORCH
from ddtree.kernels.static_report import SHARED_LIMIT, measure

pytest.importorskip("triton")

PRODUCTS = {"attend", "_solve_tree", "_prepare_chunks", "_scan_chunks", "_multiply_groups"}
# Most of a round's time outside matrix products. A tree's DeltaNet has two programs for each of 48 heads.
LEAST_PROGRAMS = {
    "attend": 128,
    "_solve_tree": 96,
    "_solve_root": 132,
    "_advance_states": 132,
    "_convolve": 132,
}


@pytest.fixture(scope="module")
def tree():
    return measure()


@pytest.fixture(scope="module")
def other_sizes():
    kernels = ["tree_attention", "rotate_and_store", "tree_conv", "tree_delta", "commit_states", "move_kv"]
    nodes = ["1", "16", "32", "40", "64", "65", "97"]
    return measure("--arch", "90", "--kernel", *kernels, "--nodes", *nodes, "--shape", "page_size=0")


@pytest.mark.parametrize("arch", SHARED_LIMIT)
def test_every_kernel_fits_shared_memory(tree, arch):
    launches = [launch for launch in tree if launch.arch == arch]
    assert {launch.kernel for launch in launches} == {*TORCH.by_name(), "grow_tree", "searched_text"}
    assert [launch for launch in launches if launch.shared > SHARED_LIMIT[arch]] == []


def test_no_spills_on_sm_90(tree, other_sizes):
    assert [launch for launch in tree + other_sizes if launch.arch == 90 and launch.spilled] == []


def test_products_use_tensor_cores(tree):
    using = {(launch.function, launch.arch) for launch in tree if launch.tensor_cores}
    assert using >= {(function, arch) for function in PRODUCTS for arch in SHARED_LIMIT}


def test_one_request_fills_an_h100(tree, other_sizes):
    plain = [launch for launch in other_sizes if launch.nodes == 1 and launch.function != "_convolve"]
    large = [launch for launch in tree + plain if launch.function in LEAST_PROGRAMS and launch.arch == 90]
    assert {launch.function for launch in large} == LEAST_PROGRAMS.keys()
    assert [launch for launch in large if launch.programs < LEAST_PROGRAMS[launch.function]] == []


@pytest.mark.parametrize("sizes", [(40, 64), (65, 97)])
def test_a_nearby_size_needs_no_compilation(other_sizes, sizes):
    first, second = ([launch.variant for launch in other_sizes if launch.nodes == nodes] for nodes in sizes)
    assert first and first == second


@pytest.mark.parametrize(
    "shape",
    [
        "heads=64 kv_heads=8 dim=64 rotary=64 window=128",
        "heads=32 kv_heads=16 dim=256 rotary=256 window=1024",
        "heads=32 kv_heads=4 dim=512 rotary=512",
    ],
    ids=["gpt-oss", "Gemma 4, windowed", "Gemma 4, global"],
)
def test_attention_fits_at_the_other_families_shapes(shape):
    """Qwen3-Next's heads are Qwen3.6's."""
    kernels = ["tree_attention", "rotate_and_store"]
    launches = measure("--arch", "86", "90", "--kernel", *kernels, "--shape", *shape.split())
    assert len(launches) == 6
    assert [launch for launch in launches if launch.shared > SHARED_LIMIT[launch.arch]] == []
