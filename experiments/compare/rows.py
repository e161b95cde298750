"""One arm's result for one request: decoded live, or replayed."""

from dataclasses import dataclass, fields
from pathlib import Path

from ddtree.engine import Output
from ddtree.experiments.data import Request
from ddtree.files import damaged, read_stored

ROW_FORMAT = 1
WHOLE_PROMPT_TOKENS = 1024  # A logged turn that repeats more of the turn before doesn't store those again.


@dataclass(frozen=True, kw_only=True)
class Generation:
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
    def of(
        cls, arm: str, index: int, request: Request, output: Output, seconds: float | None
    ) -> "Generation":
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
    def read(cls, file: Path) -> "Generation":
        row = read_stored(file, cls, ROW_FORMAT)
        if min(row.accept_lengths, default=0) < 1 or sum(row.accept_lengths) != len(row.token_ids):
            raise damaged(file, "its rounds don't add up to its tokens")
        return row


def row_files(folder: Path, arm: str, requests: int) -> list[Path]:
    return [folder / "results" / arm / f"{index:06d}.json" for index in range(requests)]


@dataclass(frozen=True)
class Outcome:
    """One arm on all requests."""

    budget: int
    depth: int  # that its trees can reach
    rows: list[Generation]


def arm_name(tree: str, block_size: int | None, usual_block_size: int) -> str:
    """At the run's own block size a tree is one of its arms, and so is not run a second time."""
    return tree if block_size in (None, usual_block_size) else f"{tree}_block{block_size}"
