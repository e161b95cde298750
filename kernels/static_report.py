"""What the compiler says about each launch at Qwen3.6-27B's shapes. It needs no GPU, and times nothing.

    python -m ddtree.kernels.static_report [--arch 86 90 121] [--nodes 65 1] [--shape page_size=0] [--json]

The real launchers run on meta tensors, and Triton specialises and compiles their arguments as it would
before a launch. That replaces Triton's driver, so other programs call `measure`, which starts a process.
"""

import argparse
import json
import math
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from tabulate import tabulate

from . import launch as launching
from .backend import triton_kernels
from .cases import CASES, QWEN36_27B, Case, Shape, rounds
from .cases.maker import Arguments, Maker
from .errors import KernelError

SHARED_LIMIT = {86: 99 * 1024, 90: 227 * 1024, 121: 99 * 1024}  # bytes a block


@dataclass(frozen=True)
class Launch:
    kernel: str  # the field of `Kernels`
    function: str
    arch: int
    nodes: int
    programs: int
    warps: int
    registers: int  # a thread
    spilled: int  # bytes of stack and local memory a thread
    shared: int  # bytes a block
    tensor_cores: bool
    variant: str  # equal for launches that share compiled code


def measure(*options: str) -> list[Launch]:
    """The report for the given command-line options, from a process of its own."""
    env = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-m", __name__, "--json", *options]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    if done.returncode:
        raise KernelError(f"The kernels did not compile:\n{done.stderr}")
    return [Launch(**row) for row in json.loads(done.stdout)]


@contextmanager
def swapped(owner: Any, name: str, stand_in: Any) -> Iterator[None]:
    """Replace an attribute for a while, so that launches can be compiled or counted without running."""
    original = getattr(owner, name)
    setattr(owner, name, stand_in)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _launchers() -> dict[str, tuple[Callable[..., Any], list[Case]]]:
    """The fields of `Kernels`, and the adaptive builder's kernels, which it checks for itself."""
    from .adaptive import grow, passages

    launchers = {name: (kernel, CASES[name]) for name, kernel in triton_kernels().by_name().items()}
    return launchers | {
        "grow_tree": (grow.grow_tree, [Case(rounds.grow_tree)]),
        "searched_text": (passages.searched_text, [Case(_long_text)]),
    }


def _long_text(make: Maker) -> Arguments:
    length = 32768
    tokens = make.integers(make.shape.vocab, 1, length).to(make.device)
    return tokens, make.indices([length - 1]), length - 1, make.shape.vocab


def _compile(
    names: Sequence[str], arch: int, shape: Shape, dtype: torch.dtype, every_case: bool
) -> Iterator[Launch]:
    import triton
    from triton.backends.compiler import GPUTarget

    # Triton keeps compiled kernels per device, so each architecture poses as a device.
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: arch,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", arch, 32),
        )
    )
    run = triton.JITFunction.run
    launched: list[tuple[int, Any]] = []  # the number of programs, and the compiled kernel

    def compile_only(function: Any, *args: Any, grid: tuple[int, ...], warmup: bool, **options: Any) -> None:
        launched.append((math.prod(grid), run(function, *args, grid=grid, warmup=True, **options)))

    for name in names:
        launched.clear()
        with (
            swapped(triton.JITFunction, "run", compile_only),
            swapped(launching, "H100_SHARED_MEMORY", SHARED_LIMIT[arch]),  # what meta tensors plan for
        ):
            launcher, cases = _launchers()[name]
            for case in cases if every_case else cases[:1]:
                launcher(*case.arguments(shape, torch.device("meta"), dtype))
        for programs, binary in launched:
            usage = _usage(triton.knobs.nvidia.cuobjdump.path, binary.asm["cubin"])
            yield Launch(
                kernel=name,
                function=binary.name,
                arch=arch,
                nodes=shape.size,
                programs=programs,
                warps=binary.metadata.num_warps,
                registers=usage["REG"],
                spilled=usage["STACK"] + usage["LOCAL"],
                shared=binary.metadata.shared,
                tensor_cores=bool(
                    re.search(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)", binary.asm["ptx"])
                ),
                variant=binary.hash[:8],
            )


def _usage(cuobjdump: str, cubin: bytes) -> dict[str, int]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        text = subprocess.check_output([cuobjdump, "-res-usage", path], text=True)
    return {key: int(value) for key, value in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", text)}


def main() -> None:
    os.environ.pop("TRITON_INTERPRET", None)
    names = list(_launchers())
    parser = argparse.ArgumentParser(description="Compile the kernels at Qwen3.6-27B's shapes, batch 1.")
    parser.add_argument("--arch", type=int, nargs="+", choices=SHARED_LIMIT, default=list(SHARED_LIMIT))
    parser.add_argument("--nodes", type=int, nargs="+", default=[QWEN36_27B.size])
    parser.add_argument("--kernel", nargs="+", choices=names, default=names)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--shape", nargs="+", default=[], metavar="NAME=VALUE", help="fields of cases.Shape")
    parser.add_argument("--every-case", action="store_true", help="not just each kernel's usual call")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    model = replace(QWEN36_27B, **{k: json.loads(v) for k, v in (pair.split("=") for pair in args.shape)})
    shapes = [model.with_nodes(size) for size in args.nodes]
    report = [
        launch
        for arch in args.arch
        for shape in shapes
        for launch in _compile(args.kernel, arch, shape, getattr(torch, args.dtype), args.every_case)
    ]
    if args.json:
        print(json.dumps([asdict(launch) for launch in report]))
        return
    print(tabulate(map(asdict, report), headers="keys", tablefmt="plain", disable_numparse=True))


if __name__ == "__main__":
    main()
