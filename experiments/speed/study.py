"""`+experiment=speed`: greedy decoding at batch 1, prefill included, with all contenders taking turns."""

import shutil
import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ddtree.analysis.recordings import replay
from ddtree.analysis.report import RESULT_FORMAT
from ddtree.analysis.statistics import spread
from ddtree.builders import make_builder
from ddtree.engine import Engine
from ddtree.engine.cost import round_seconds
from ddtree.experiments.harness.recordings import lazy_models, record
from ddtree.experiments.harness.setup import (
    Models,
    Request,
    describe_device,
    load_requests,
    start_run,
)
from ddtree.experiments.harness.store import environment
from ddtree.files import write_json
from ddtree.sampling import SamplingParams

from .peers import Peer, llama_cpp, transformers_peers, write_gguf
from .profile import profile
from .report import speed_report
from .settings import SpeedSection, SpeedSettings

# (budget, block size); a short chain needs no more of a block than it verifies.
BASELINES = {
    "chain": [(n, n + 1) for n in (1, 2, 3, 5, 7, 15)],
    "ddtree": [(n, block) for block in (4, 8) for n in (3, 7, 11, 15, 23)],
}


def run(settings: SpeedSettings, folder: Path) -> None:
    params, lazy = settings.sampling, lazy_models(settings)
    requests, models = start_run(settings, folder, lazy), lazy()
    # Baselines are tuned on other prompts than those that are timed.
    pilot = settings.changed(data={"path": settings.speed.pilot, "sets": [], "limit": None})
    tuning = load_requests(pilot)
    ours = models.engine(settings.tree.name)
    ours.warm_up([request.ids for request in tuning], params)
    engines = {"plain": models.engine("plain")}
    engines |= {f"best {tree}": _best(tree, pilot, tuning, models) for tree in BASELINES}
    engines[settings.tree.name] = ours

    rounds: dict[str, dict[tuple[int, ...], int]] = {name: {} for name in engines}
    arms = {name: _as_peer(engine, params, rounds[name]) for name, engine in engines.items()}
    with ExitStack() as stack:
        arms |= _peers(settings, models, requests, folder, stack)
        rows = _race(arms, requests, settings.speed.repeats)
    for row in rows:
        if engine := engines.get(row["arm"]):
            count, size = (
                sum(rounds[row["arm"]].values()),
                engine.speculation and engine.speculation.block_size,
            )
            row |= {"nodes": engine.budget, "block": size, "tokens/round": row["tokens"] / count}
            row["ms/round"] = 1000 * row["seconds"] / count
    result = {
        "format": RESULT_FORMAT,
        "title": Path(settings.target.path).name,
        "device": describe_device(models.target),
        "environment": environment(),
        "prompts": len(requests),
        "max_tokens": params.max_tokens,
        "repeats": settings.speed.repeats,
        "tree": settings.tree.name,
        "arms": rows,
        "profiles": _profiles(ours, requests, params, settings.speed) if ours.speculation else [],
    }
    write_json(folder / "speed.json", result)
    report = speed_report(result)
    report.write(folder, page=False)
    print(f"\n{report.text()}")


def _best(tree: str, settings: SpeedSettings, requests: Sequence[Request], models: Models) -> Engine:
    """A baseline at its fastest budget and block size: accept length by replay, over measured round time."""
    assert models.drafter is not None
    speeds = {}
    for budget, block in BASELINES[tree]:
        block = min(block, models.drafter.block_size)
        traces = list(record(settings.changed(drafter={"block_size": block}), requests, 32, lambda: models))
        builder = make_builder(tree, models.drafter.depth(block), budget, None)
        emitted = list(chain.from_iterable(replay(trace, [builder])[0].emitted for trace in traces))
        text = traces[0].tokens[:-1].tolist()
        (seconds,) = round_seconds(
            models.target, models.drafter, [builder], 1, len(text), block_size=block, texts=[text]
        )
        speeds[budget, block] = sum(emitted) / len(emitted) / statistics.median(seconds)
    budget, block = max(speeds, key=speeds.__getitem__)
    return models.engine(tree, budget=budget, block_size=block, width=None)


def _as_peer(engine: Engine, params: SamplingParams, rounds: dict[tuple[int, ...], int]) -> Peer:
    def generate(prompt: list[int]) -> list[int]:
        (output,) = engine.generate([prompt], params)
        rounds[tuple(prompt)] = output.rounds
        return output.token_ids

    return generate


def _peers(
    settings: SpeedSettings, models: Models, requests: Sequence[Request], folder: Path, stack: ExitStack
) -> dict[str, Peer]:
    target, max_tokens = models.target, settings.sampling.max_tokens
    peers = transformers_peers(settings.target.checkpoint, target, max_tokens)
    program, comparable = shutil.which(settings.speed.llama_server), target.device.type == "cpu"
    if program and find_spec("gguf") and comparable and target.config.model_type == "llama":
        file = folder / "model.gguf"
        write_gguf(settings.target.checkpoint, target, file)
        stack.callback(file.unlink)
        context = max(len(request.ids) for request in requests) + max_tokens + 1
        peers["llama.cpp"] = stack.enter_context(llama_cpp(program, file, context, max_tokens))
    else:
        print("llama.cpp is left out: it takes llama-server, the gguf package, a Llama target and a CPU")
    return peers


def _race(arms: dict[str, Peer], requests: Sequence[Request], repeats: int) -> list[dict[str, Any]]:
    """Per arm: tokens/s on each data set, and the mean over sets of its speed against every other arm's."""
    for arm in arms.values():
        arm(max((request.ids for request in requests), key=len))
    seconds: dict[str, list[list[float]]] = {name: [[] for _ in range(repeats)] for name in arms}
    outputs: dict[str, dict[int, list[int]]] = {name: {} for name in arms}
    turns = [
        (repeat, index, name) for repeat in range(repeats) for index in range(len(requests)) for name in arms
    ]
    for repeat, index, name in tqdm(turns, "timing"):
        start = time.perf_counter()
        outputs[name][index] = arms[name](requests[index].ids)
        seconds[name][repeat].append(time.perf_counter() - start)

    sets = {r.source: [i for i, other in enumerate(requests) if other.source == r.source] for r in requests}

    def speed(name: str, repeat: int, source: str) -> float:
        return sum(len(outputs[name][i]) for i in sets[source]) / sum(
            seconds[name][repeat][i] for i in sets[source]
        )

    def over(name: str, other: str, repeat: int) -> float:
        return statistics.mean(speed(name, repeat, source) / speed(other, repeat, source) for source in sets)

    return [
        {
            "arm": name,
            "tokens": sum(map(len, outputs[name].values())),
            "seconds": statistics.median(map(sum, seconds[name])),
            "equal to plain": sum(outputs[name][i] == outputs["plain"][i] for i in outputs[name]),
            "tokens/s": {source: spread([speed(name, r, source) for r in range(repeats)]) for source in sets},
            "over": {other: spread([over(name, other, r) for r in range(repeats)]) for other in arms},
        }
        for name in arms
    ]


def _profiles(
    engine: Engine, requests: Sequence[Request], params: SamplingParams, speed: SpeedSection
) -> list[dict[str, Any]]:
    text, rows = [token for request in requests for token in request.ids], []
    for context, output in speed.profiles:
        prompt = list(islice(cycle(text), max(context - len(requests[0].ids), 0))) + requests[0].ids
        found = profile(engine, prompt, replace(params, max_tokens=output, ignore_eos=True))
        rows.append({"prompt tokens": len(prompt), "output tokens": output, **found})
    return rows
