"""What a server would have recorded of whole traces, which have candidates at every position."""

from collections.abc import Iterable, Mapping
from datetime import datetime, timezone
from pathlib import Path

from ddtree.builders import Builder
from ddtree.recordings import DrafterFacts, Rounds, Trace
from ddtree.recordings.served.format import Opening, ServedDrafter, Server, to_stored
from ddtree.serving.traffic.log import LiveRequest, Log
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
        for entry in growing(number, trace, rounds, server.budget):
            log.append(entry)


def growing(number, trace, rounds, nodes):
    """A request's entry, each time that it has a frame's worth of rounds."""
    opening = Opening(trace.prompt_length, trace.seed, trace.temperature, False, {}, trace.stop_ids)
    entry = LiveRequest(opening, [], len(trace.tokens), number)
    lattice = {name: column.numpy() for name, column in to_stored(trace.lattice).items()}
    for anchor, emitted in zip(rounds.anchors, rounds.emitted, strict=True):
        position = anchor + trace.prompt_length - 1
        facts = {"position": position, "emitted": emitted, "nodes": nodes, "load": 1}
        entry.rounds.append(facts | {name: column[anchor] for name, column in lattice.items()})
        if len(entry.rounds) == FRAME_ROUNDS or anchor == rounds.anchors[-1]:
            entry.tokens = trace.tokens[: position + 1 + emitted].tolist()
            yield entry
