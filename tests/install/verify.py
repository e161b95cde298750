"""`verify.py SOURCE RUN`: checks an installed ddtree against its source, and the run that it made."""

import json
import sys
from importlib.util import find_spec
from pathlib import Path

import ddtree

source, run = map(Path, sys.argv[1:])
installed = Path(ddtree.__file__).resolve().parent
assert installed.is_relative_to(Path(sys.prefix).resolve()), f"ddtree came from {installed}"
assert not find_spec("triton") and not find_spec("vllm")

for folder in ("ddtree", "kernels", "experiments", "conf"):
    for file in (source / folder).rglob("*"):
        copy = installed / file.relative_to(source / "ddtree" if folder == "ddtree" else source)
        assert not file.is_file() or copy.is_file(), f"{file.relative_to(source)} was not installed"

arms = json.loads((run / "summary.json").read_text())["arms"]
assert len(arms) == 3 and all(arm["prompts_equal_to_plain"] == 1 for arm in arms.values())
assert arms["chain"]["accept_length"] > 1.1, "the shipped drafter's tokens are not accepted"
assert (run / "acceptance_vs_depth.png").stat().st_size
print(f"{run}: ok")
