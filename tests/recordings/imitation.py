"""What a server would have recorded of whole traces, which have candidates at every position."""

from collections.abc import Iterable, Mapping
from datetime import datetime, timezone
from pathlib import Path

import numpy as np

from ddtree.builders import Builder
from ddtree.recordings import DrafterFacts, Rounds, Trace
from ddtree.recordings.served.format import Opening, ServedDrafter, Server, encode_frame, prompt_key
from ddtree.serving.traffic.log import Log
from ddtree.serving.traffic.options import RecordOptions
from ddtree.serving.traffic.writer import FRAME_ROUNDS

NO_LIMIT = 2**62


def imitated_server(
    tree: str,
    builder: Builder,
    facts: DrafterFacts,
    width: int,
    vocab_size: int,
    step_seconds: Mapping[int, dict[int, float]] | None = None,
) -> Server:
    """`width` is that of the traces."""
    drafter = ServedDrafter(
        path="drafter",
        revision=None,
        shortlist=None,
        description=facts.description,
        block_size=facts.block_size,
        trained_block_size=facts.trained_block_size,
        depth=facts.depth,
        window=facts.window,
    )
    return Server(
        started=datetime.now(timezone.utc).isoformat(),
        target="an imitated server",
        vocab_size=vocab_size,
        markers={},
        drafter=drafter,
        tree=tree,
        budget=builder.budget,
        width=None,
        max_depth=builder.max_depth,
        candidates=builder.width,
        drafted_width=width,
        size="fixed",
        head=None,
        fp64_noise=False,
        device="made-up costs",
        step_seconds=dict(step_seconds or {}),
        step_context=0,
    )


def write_as_served(
    folder: Path, server: Server, requests: Iterable[tuple[Trace, Rounds]], head: Path | None = None
) -> None:
    log = Log(RecordOptions(folder, share=1, max_bytes=NO_LIMIT), server, head)
    for number, (trace, rounds) in enumerate(requests):
        text = trace.tokens.numpy()
        key = prompt_key(text[: trace.prompt_length].tolist())
        opening = Opening(trace.prompt_length, key, trace.seed, trace.temperature, False, {})
        lattice = {name: column.numpy() for name, column in vars(trace.lattice).items() if column is not None}
        if trace.lattice.next.shape[2] == 1:
            del lattice["next"]
        written = 0
        for first in range(0, len(rounds.emitted), FRAME_ROUNDS):
            anchors = rounds.anchors[first : first + FRAME_ROUNDS]
            emitted = rounds.emitted[first : first + FRAME_ROUNDS]
            end = trace.prompt_length + anchors[-1] + emitted[-1]
            columns = {
                "text": text[written:end],
                "position": anchors + trace.prompt_length - 1,
                "emitted": emitted,
                "nodes": np.full_like(emitted, server.budget),
                "load": np.ones_like(emitted),
                **{name: column[anchors] for name, column in lattice.items()},
            }
            log.append(encode_frame(number, None if written else opening, columns))
            written = end
