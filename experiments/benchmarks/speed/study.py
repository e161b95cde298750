"""`+experiment=speed`: greedy decoding at batch 1, prefill included, with all contenders taking turns."""

import shutil
import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from ddtree.analysis.api import replay
from ddtree.analysis.report import RESULT_FORMAT
from ddtree.builders import TreeSpec
from ddtree.engine import Engine
from ddtree.engine.timing import round_seconds
from ddtree.experiments.data import Request
from ddtree.experiments.harness.schema import Count, OneOrMore, Section
from ddtree.experiments.harness.settings import Settings
from ddtree.experiments.harness.setup import start_run
from ddtree.experiments.harness.store import environment
from ddtree.experiments.record.models import Models, describe_device, lazy_models
from ddtree.experiments.record.recordings import record
from ddtree.experiments.record.turns import Workload
from ddtree.files import write_json
from ddtree.sampling import SamplingParams

from .peers import Decoder, fits_gguf, llama_cpp, transformers_peers, write_gguf
from .report import speed_report
from .timing import profile, race

# (budget, block size); a short chain needs no more of a block than it verifies.
TUNED_SIZES = {
    "chain": [(n, n + 1) for n in (1, 2, 3, 5, 7, 15)],
    "ddtree": [(n, block) for block in (4, 8) for n in (3, 7, 11, 15, 23)],
}
TUNING_ROUNDS = 15  # timed for each size; a slow spell in a few could pick a slower baseline
RECORDED_WIDTH = 32  # more candidates than any of those budgets can use


class SpeedSection(Section):
    rivals: OneOrMore[Literal["chain", "ddtree", "transformers", "llama.cpp"]] | None = None
    repeats: Count
    pilot: str | list[str] | None = None
    llama_server: str
    profiles: list[Annotated[list[Count], Field(min_length=2, max_length=2)]]  # prompt and output tokens

    def has(self, rival: str) -> bool:
        return self.rivals is None or rival in self.rivals


class SpeedSettings(Settings):
    speed: SpeedSection

    @model_validator(mode="after")
    def _check_speed(self) -> "SpeedSettings":
        if self.sampling.temperature or self.batch_size != 1 or self.drafter.path is None:
            raise ValueError("the speed benchmark needs a drafter, sampling.temperature=0 and batch_size=1")
        if self.data.row_settings or self.data.answers == "logged":
            raise ValueError("the speed benchmark takes neither data.row_settings nor data.answers=logged")
        return self


def run(settings: SpeedSettings, folder: Path) -> None:
    params, speed = settings.sampling, settings.speed
    load_models = lazy_models(settings)
    requests = start_run(settings, folder, load_models)
    models = load_models()

    print("Budgets and block sizes are tuned on other prompts than those that are timed.")
    pilot = settings.changed(data={"path": speed.pilot, "sets": [], "limit": None})
    tuning = Workload.read(pilot.target.checkpoint, pilot.data).first
    ours = models.engine(settings.tree.name)
    ours.warm_up([request.ids for request in tuning], params)
    arms: dict[str, Engine | Decoder] = {"plain": models.engine("plain")}
    arms |= {f"best {tree}": _best(tree, pilot, tuning, models) for tree in TUNED_SIZES if speed.has(tree)}
    arms[settings.tree.name] = ours
    with ExitStack() as stack:
        arms |= _peers(settings, models, requests, folder, stack)
        rows, busy_elsewhere = race(arms, requests, params, speed.repeats)
    result = {
        "format": RESULT_FORMAT,
        "title": Path(settings.target.path).name,
        "device": describe_device(models.target),
        "environment": environment(),
        "prompts": len(requests),
        "max_tokens": params.max_tokens,
        "repeats": speed.repeats,
        "busy elsewhere": busy_elsewhere,
        "tree": settings.tree.name,
        "arms": rows,
        "profiles": _profiles(ours, requests, params, speed) if ours.speculation else [],
    }
    write_json(folder / "speed.json", result)
    report = speed_report(result)
    report.write(folder, page=False)
    print(f"\n{report.text()}")


def _best(tree: str, settings: SpeedSettings, requests: Sequence[Request], models: Models) -> Engine:
    """A baseline at its fastest budget and block size: accept length by replay, over measured round time."""
    target, drafter = models.target, models.drafter
    assert drafter is not None
    speeds = {}
    for budget, block in TUNED_SIZES[tree]:
        block = min(block, drafter.block_size)
        at_this_block = settings.changed(drafter={"block_size": block})
        traces = record(at_this_block, requests, RECORDED_WIDTH, lambda: models)
        builder = TreeSpec(tree, budget).builder(drafter.depth(block))
        text = traces[0].tokens[:-1].tolist()
        (seconds,) = round_seconds(
            target, drafter, [builder], 1, len(text), block_size=block, texts=[text], repeats=TUNING_ROUNDS
        )
        speeds[budget, block] = replay(traces, builder).accept_length / statistics.median(seconds)
    budget, block = max(speeds, key=speeds.__getitem__)
    return models.engine(tree, budget=budget, block_size=block, width=None)


def _peers(
    settings: SpeedSettings, models: Models, requests: Sequence[Request], folder: Path, stack: ExitStack
) -> dict[str, Decoder]:
    target = models.target
    max_tokens = settings.sampling.max_tokens
    peers = {}
    if settings.speed.has("transformers"):
        peers = transformers_peers(settings.target.checkpoint, target, max_tokens)
    if not settings.speed.has("llama.cpp"):
        return peers
    program = shutil.which(settings.speed.llama_server)
    if program and find_spec("gguf") and fits_gguf(settings.target.checkpoint, target):
        file = folder / "model.gguf"
        write_gguf(settings.target.checkpoint, target, file)
        stack.callback(file.unlink)
        context = max(len(request.ids) for request in requests) + max_tokens + 1
        peers["llama.cpp"] = stack.enter_context(llama_cpp(program, file, context, max_tokens))
    else:
        print(
            "llama.cpp is left out: it takes llama-server, gguf, and a plain Llama with BPE tokens on a CPU"
        )
    return peers


def _profiles(
    engine: Engine, requests: Sequence[Request], params: SamplingParams, speed: SpeedSection
) -> list[dict[str, Any]]:
    filler = [token for request in requests for token in request.ids]
    question = requests[0].ids
    rows = []
    for context, output in speed.profiles:
        prompt = [*islice(cycle(filler), max(context - len(question), 0)), *question]
        phases = profile(engine, prompt, replace(params, max_tokens=output, ignore_eos=True))
        rows.append({"prompt tokens": len(prompt), "output tokens": output, **phases})
    return rows
