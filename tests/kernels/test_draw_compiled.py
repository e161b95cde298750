"""What only the compiled draw can get wrong. Needs no GPU."""

import os
import re
import subprocess
import sys

import pytest

pytest.importorskip("triton")

JOIN_IN_ONE_WARP = """
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ddtree.kernels.sampling.draw import _join_masses


@triton.jit
def join(peak_ptr, mass_ptr):
    span = tl.arange(0, 32)
    tl.store(mass_ptr + span, _join_masses(peak_ptr + span, mass_ptr + span, span < 24)[1])


source = ASTSource(join, {"peak_ptr": "*fp32", "mass_ptr": "*fp32"})
print(triton.compile(source, GPUTarget("cuda", 90, 32), {"enable_fp_fusion": True}).asm["ptx"])
"""


def test_all_threads_round_a_rows_mass_alike(tmp_path):
    """A thread that adds its own exact product to a neighbour's rounded one may leave top-p's loop alone."""
    script = tmp_path / "join.py"
    script.write_text(JOIN_IN_ONE_WARP)
    env = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    ptx = subprocess.check_output([sys.executable, script], env=env, text=True)
    from_neighbours = set(re.findall(r"shfl\S+\s+(%\w+)", ptx))
    fused_addends = set(re.findall(r"fma\S+\s.*, (%\w+);", ptx))
    assert from_neighbours and not from_neighbours & fused_addends
