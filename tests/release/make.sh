#!/usr/bin/env bash
# `make.sh CHECKOUT` writes v0.1.0/ with the code of a checkout of version 0.1.0 (commit a6b2549).
# The files stand for what users have stored, so they are never written again by later code.
set -euo pipefail
export PYTHONPATH=$(cd "$1" && pwd) PYTHONDONTWRITEBYTECODE=1
out=$(cd "$(dirname "$0")" && pwd)/v0.1.0
mkdir "$out"
cd "$out"

python - <<'PYTHON'
import json
from pathlib import Path

from hydra import compose, initialize_config_module
from omegaconf import OmegaConf

from ddtree.run import CONF
from tests.cli import run, write_jsonl
from tests.tiny import save_target

save_target(Path("target"), "llama", vocab_size=16)
rows = [{"prompt": "t7 t8"}, {"turns": ["t9 t10 t11", "t12"]}, {"prompt": "t13"}, {"prompt": "t6 t14"}]
write_jsonl(Path("prompts.jsonl"), rows)

target = ["target.path=./target", "target.device=cpu"]
pair = [*target, "drafter.path=./train/drafter", "data.path=prompts.jsonl", "sampling.max_tokens=12"]
sources = "sources=[{path:prompts.jsonl,weight:1}]"
model = "layers=1 heads=2 kv_heads=1 head_dim=16 mlp_size=32 block_size=4 taps=[0,1] mask_token_id=2"
train = f"{sources} max_tokens=12 steps=20 answers_per_step=2 rows_per_answer=32 block_mix=[4] shortlist=14"
fit = f"{sources} prompts=4 max_tokens=12 steps=30 held_out=[{{prompts:1,sampling:{{temperature:1.0}}}}]"
# A whole number for the temperature, and one value for a list, are saved as they are written.
sweep = ["+experiment=sweep", *pair, "sampling.temperature=1", "tree.budget=7", "recordings.folder=recordings"]
sweep += ["sweep.budgets=[3,7]", "sweep.widths=null", "sweep.block_sizes=[4]", "sweep.report=false"]
commands = {
    "train": [
        "+experiment=train",
        *target,
        *(f"train.{key}" for key in train.split()),
        *(f"train.model.{key}" for key in model.split()),
    ],
    "fit": ["+experiment=fit", *pair, *(f"fit.{key}" for key in fit.split()), "recordings.folder=recordings"],
    "run": [*pair, "data.turns=2", "data.limit=2", "sampling=qwen", "sampling.seed=null"],
    "adaptive": [*pair, "tree.budget=7", "baselines=[]"],
    "preset": ["+experiment=qwen36_27b", *pair, "data.limit=2", "baselines=plain"],
    "sweep": [*sweep, "cost.repeats=1"],
}
for name, command in commands.items():
    command.append(f"hydra.run.dir={name}")
commands["shards"] = ["-m", "+experiment=[qwen36_27b,sweep]", *sweep[1:], "data.limit=3"]
commands["shards"] += ["cost.concurrency=[]", "sweep.shards=2", "sweep.shard=0,1", "hydra.sweep.dir=shards"]
for command in commands.values():
    assert run(*command) == 0
Path("commands.json").write_text(json.dumps(commands, indent=1) + "\n")

lines = []
with initialize_config_module("ddtree.conf", version_base="1.3"):
    for file in sorted(CONF.glob("*/*.yaml")):
        choice = f"{'+' * (file.parent.name == 'experiment')}{file.parent.name}={file.stem}"
        settings = OmegaConf.to_container(compose("config", [choice]), resolve=True)
        lines.append(json.dumps({"choice": choice, "settings": settings}) + "\n")
Path("presets.jsonl").write_text("".join(lines))
PYTHON

find . \( -name '*.png' -o -name '*.pdf' -o -name '*.html' -o -name '*.yaml' -o -name .lock \) -delete
rm -r {run,adaptive,preset}/tables
