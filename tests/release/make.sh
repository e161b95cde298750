#!/usr/bin/env bash
# `make.sh CHECKOUT VERSION` writes vVERSION/ with the code of a checkout of that release: commit a6b2549 for
# 0.1.0, and cd285a1 for 0.2.0. From 0.2.0 on, VLLM_PYTHON names a Python that has the release's vLLM.
# The files stand for what users have stored, so they are never written again by later code.
set -euo pipefail
export PYTHONPATH=$(cd "$1" && pwd) PYTHONDONTWRITEBYTECODE=1
out=$(cd "$(dirname "$0")" && pwd)/v$2
mkdir "$out"
cd "$out"

python - "$2" <<'PYTHON'
import json
import sys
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
if sys.argv[1] != "0.1.0":
    from ddtree.experiments.harness import adapter, material

    # The usual adapter takes a megabyte, and one that is fitted on so little text would be left out.
    adapter.WIDTH = adapter.INNER = 8
    material.kept_if_better = lambda fitted, held_out: fitted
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

if [ "$2" != 0.1.0 ]; then
"$VLLM_PYTHON" - <<'PYTHON'
import json
import tempfile
from pathlib import Path

from tests.serving import cpu

metadata = tempfile.TemporaryDirectory()
cpu.install(metadata.name)

import vllm

import ddtree
from ddtree.serving import sizing
from tests.analysis.test_served import drain
from tests.serving.harness import SETTINGS

sizing.TILE_SIZES = ()  # Each size takes seconds to time on a CPU.
options = dict(record="traffic", tree="adaptive")
speculation = dict(method="ddtree", model="train/drafter", num_speculative_tokens=7, speculator_options=options)
llm = vllm.LLM(model="target", speculative_config=speculation, **SETTINGS | dict(max_num_seqs=2))
prompts = [{"prompt_token_ids": [3 + number, 7, 8 + number]} for number in range(6)]
params = [vllm.SamplingParams(temperature=n % 2, seed=n, max_tokens=16, ignore_eos=True) for n in range(6)]
outputs = llm.generate(prompts, params)
llm.llm_engine.step()  # The worker hears of a request's end with the next step.
recorder = llm.collective_rpc(lambda worker: worker.model_runner)[0].recorder
drain(getattr(recorder, "writer", recorder))
llm.llm_engine.engine_core.shutdown()

recording = ddtree.load_recording("traffic")
served = {
    "texts": [output.prompt_token_ids + list(output.outputs[0].token_ids) for output in outputs],
    "rounds": ddtree.replay(recording, "served").rounds,
    "mean candidate": sum(float((each.lattice.tokens * each.lattice.logq.exp()).mean()) for each in recording),
}
Path("served.json").write_text(json.dumps(served) + "\n")
PYTHON
python -m ddtree.run +experiment=diagnose recording=traffic diagnose.report=false hydra.run.dir=diagnose
fi

# As if the files had been moved here from /models.
find . -name '*.json' -exec sed -i "s|$out|/models|g" {} +
find . \( -name '*.png' -o -name '*.pdf' -o -name '*.html' -o -name '*.yaml' -o -name '.*lock' \) -delete
rm -r {run,adaptive,preset}/tables
