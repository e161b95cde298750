"""One arm's result for one request: decoded live, or replayed."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from tqdm import tqdm

from ddtree.engine import Engine, Output
from ddtree.experiments.data import Request
from ddtree.files import damaged, read_stored, write_stored
from ddtree.sampling import SamplingParams

ROW_FORMAT = 1
WHOLE_PROMPT_TOKENS = 1024  # A logged turn that repeats more of the turn before doesn't store those again.


@dataclass(frozen=True, kw_only=True)
class Row:
    arm: str
    index: int
    shared_tokens: int = 0  # of the previous row's prompt and output, which come before `prompt_token_ids`
    prompt_token_ids: list[int]
    token_ids: list[int]
    text: str
    logprobs: list[float]
    accept_lengths: list[int]
    finish_reason: str
    stop_reason: str | int | None = None
    top_logprobs: list[dict[int, float]] | None = None
    source: str
    turn: int
    key: str | None = None  # of the prompt's row, by which runs are paired
    seconds: float | None  # None if it was replayed

    @classmethod
    def of(cls, arm: str, index: int, request: Request, output: Output, seconds: float | None) -> "Row":
        names = {field.name for field in fields(cls)}
        decoded = {name: value for name, value in vars(output).items() if name in names}
        if request.shared > WHOLE_PROMPT_TOKENS:
            decoded |= {"shared_tokens": request.shared, "prompt_token_ids": request.new_ids}
        return cls(
            arm=arm,
            index=index,
            source=request.source,
            turn=request.turn,
            key=request.key,
            seconds=seconds,
            **decoded,
        )

    @classmethod
    def read(cls, file: Path) -> "Row":
        row = read_stored(file, cls, ROW_FORMAT)
        if min(row.accept_lengths, default=0) < 1 or sum(row.accept_lengths) != len(row.token_ids):
            raise damaged(file, "its rounds don't add up to its tokens")
        return row


def row_files(folder: Path, arm: str, requests: int) -> list[Path]:
    return [folder / arm / f"{index:06d}.json" for index in range(requests)]


def generate(
    engines: Mapping[str, Engine], requests: Sequence[Request], run_params: SamplingParams, folder: Path
) -> dict[str, list[Row]]:
    """Every arm's rows. Each is saved as it ends, and those already in `folder` are not run again."""
    files = {arm: row_files(folder, arm, len(requests)) for arm in engines}
    prompts = [request.ids for request in requests]
    params = [request.params(run_params) for request in requests]
    for engine in engines.values():
        engine.warm_up(prompts, params)
    batch_size = next(iter(engines.values())).batch_size
    at_a_time = 1 if batch_size == 1 else 4 * batch_size  # Arms take turns, so a slow spell hits them alike.
    has_own_settings = any(request.sampling for request in requests)
    done = sum(file.exists() for own in files.values() for file in own)
    with tqdm(total=len(engines) * len(requests), initial=done, desc="generating") as progress:
        for first in range(0, len(requests), at_a_time):
            for arm, engine in engines.items():
                todo = [
                    i for i in range(len(requests))[first : first + at_a_time] if not files[arm][i].exists()
                ]
                own_prompts = [prompts[index] for index in todo]
                own_params = [params[index] for index in todo]
                # A last or resumed batch may be smaller, and a row's own settings may need other stages.
                if todo and (batch_size > 1 or has_own_settings):
                    engine.warm_up(own_prompts, own_params)
                start = time.perf_counter()
                for place, output in engine.as_completed(own_prompts, own_params):
                    index = todo[place]
                    row = Row.of(arm, index, requests[index], output, time.perf_counter() - start)
                    write_stored(files[arm][index], row, ROW_FORMAT)
                    progress.update()
                    start = time.perf_counter()
    return {arm: [Row.read(file) for file in own] for arm, own in files.items()}
