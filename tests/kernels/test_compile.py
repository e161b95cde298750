"""What the launchers launch at Qwen3.6-27B's shapes compiles, fits and fills a GPU. Needs no GPU."""

import pytest

from ddtree.kernels.backend import TORCH
from ddtree.kernels.launch import H100_PROCESSORS
from ddtree.kernels.static_report import SHARED_LIMIT, measure

pytest.importorskip("triton")

PRODUCTS = {"_attend", "_prepare", "_substitute"}
# These have too little work for 132 programs: a row each, a tail, or a tree.
SMALL = {"add_norm", "commit_conv", "best_prefixes", "ancestor_mask", "accept_walk"}


@pytest.fixture(scope="module")
def tree():
    return measure()


@pytest.fixture(scope="module")
def dense():
    return measure("--arch", "90", "--nodes", "1", "65", "16", "97", "--shape", "page_size=0")


@pytest.mark.parametrize("arch", [86, 90, 121])
def test_every_kernel_fits_shared_memory(tree, arch):
    launches = [launch for launch in tree if launch.arch == arch]
    assert {launch.kernel for launch in launches} == set(TORCH.by_name())
    assert [launch for launch in launches if launch.shared > SHARED_LIMIT[arch]] == []


def test_no_spills_on_sm_90(tree, dense):
    assert [launch for launch in tree + dense if launch.arch == 90 and launch.spilled] == []


def test_products_use_tensor_cores(tree):
    found = {(launch.function, launch.arch) for launch in tree if launch.tensor_cores}
    assert found == {(function, arch) for function in PRODUCTS for arch in SHARED_LIMIT}


def test_one_request_fills_an_h100(tree, dense):
    plain = [launch for launch in dense if launch.nodes == 1 and launch.function in ("_attend", "_recur")]
    assert len(plain) == 3
    large = [launch for launch in tree if launch.kernel not in SMALL]
    assert [launch for launch in large + plain if launch.programs < H100_PROCESSORS] == []


def test_another_size_needs_no_compilation(dense):
    variants = [[launch.variant for launch in dense if launch.nodes == nodes] for nodes in (65, 16, 97)]
    assert variants[0] and variants[0] == variants[1] == variants[2]
