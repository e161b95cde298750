"""The main job by decoding each arm in our engine."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from tqdm import tqdm

from ddtree.analysis.diagnosis.lossless import Difference, first_difference
from ddtree.engine import Engine
from ddtree.experiments.data import Request
from ddtree.experiments.record.models import Models
from ddtree.files import read_stored, write_stored

from .rows import ROW_FORMAT, Generation, Outcome, arm_name, row_files


@dataclass(frozen=True)
class _ChosenBudget:
    budget: int


class LiveArms:
    def __init__(self, models: Models, requests: Sequence[Request], folder: Path) -> None:
        self.models = models
        self.requests = requests
        self.folder = folder
        self.prompts = [request.ids for request in requests]
        self.params = [request.params(models.settings.sampling) for request in requests]
        drafter = models.drafter
        self.block_size = models.settings.drafter.block_size or (drafter.block_size if drafter else 0)
        self.block_end = drafter.depth(self.block_size) if drafter else None

    def outcomes(self, trees: Sequence[str], block_size: int | None = None) -> dict[str, Outcome]:
        """Each row is saved as it ends, and those that are saved already are not run again."""
        engines = {
            arm_name(tree, block_size, self.block_size): self._engine(tree, block_size) for tree in trees
        }
        files = {arm: row_files(self.folder, arm, len(self.requests)) for arm in engines}
        self._generate(engines, files)
        outcomes = {}
        for tree, (arm, engine) in zip(trees, engines.items(), strict=True):
            depth = engine.speculation.builder.max_depth if engine.speculation else 0
            outcomes[tree] = Outcome(engine.budget, depth, list(map(Generation.read, files[arm])))
        return outcomes

    def differences(self, rows: Sequence[Generation], plain_rows: Sequence[Generation]) -> list[Difference]:
        target, tokenizer = self.models.target, self.models.tokenizer
        differences = (
            first_difference(target, prompt, plain.token_ids, row.token_ids, params, tokenizer, row.index)
            for row, plain, prompt, params in zip(rows, plain_rows, self.prompts, self.params, strict=True)
        )
        return list(filter(None, differences))

    def _engine(self, tree: str, block_size: int | None) -> Engine:
        """A budget that is chosen by timing is saved, so that a resumed run keeps it."""
        if block_size:
            return self.models.engine(tree, block_size=block_size)
        if tree != "adaptive" or self.models.settings.tree.budget is not None:
            return self.models.engine(tree)
        file = self.folder / "budget.json"
        if not file.exists():
            engine = self.models.engine(tree)
            engine.warm_up(self.prompts, self.params)
            write_stored(file, _ChosenBudget(engine.budget), ROW_FORMAT)
        budget = read_stored(file, _ChosenBudget, ROW_FORMAT).budget
        print(f"budget:  {budget} nodes, the fastest on this device; tree.budget sets another")
        return self.models.engine(tree, budget=budget)

    def _generate(self, engines: Mapping[str, Engine], files: Mapping[str, Sequence[Path]]) -> None:
        indices = range(len(self.requests))
        for engine in engines.values():
            engine.warm_up(self.prompts, self.params)
        batch_size = self.models.settings.batch_size
        at_a_time = (
            1 if batch_size == 1 else 4 * batch_size
        )  # Arms take turns, so a slow spell hits them alike.
        has_own_settings = any(request.sampling for request in self.requests)
        done = sum(file.exists() for of_arm in files.values() for file in of_arm)
        with tqdm(total=len(engines) * len(indices), initial=done, desc="generating") as progress:
            for first, (arm, engine) in product(indices[::at_a_time], engines.items()):
                todo = [
                    index for index in indices[first : first + at_a_time] if not files[arm][index].exists()
                ]
                prompts = [self.prompts[index] for index in todo]
                params = [self.params[index] for index in todo]
                # A last or resumed batch may be smaller, and a row's own settings may need other stages.
                if todo and (batch_size > 1 or has_own_settings):
                    engine.warm_up(prompts, params)
                start = time.perf_counter()
                for number, output in engine.as_completed(prompts, params):
                    index = todo[number]
                    row = Generation.of(arm, index, self.requests[index], output, time.perf_counter() - start)
                    write_stored(files[arm][index], row, ROW_FORMAT)
                    progress.update()
                    start = time.perf_counter()
