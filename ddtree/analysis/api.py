"""Replay and diagnosis from Python, with no model. docs/research.md describes them."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from ddtree.builders import BestFirst, Builder, TreeSpec
from ddtree.builders.adaptive import AdaptiveHead
from ddtree.errors import DDTreeError
from ddtree.recordings import DrafterFacts, LazyTraces, Recording, Rounds, Trace
from ddtree.recordings.served import AS_SERVED, ServedRecording, ServedTrace, is_served, served_recording
from ddtree.recordings.splits import Markers

from .acceptance import AcceptCurve, histogram, paired_gain
from .diagnosis import Diagnosis, Verdict, judge, summarise, tally
from .estimate import estimate
from .replay import replay as replay_trace
from .statistics import Estimate
from .sweep.folder import sweep_recording
from .sweep.result import SWEEP_FILE

Width = int | Sequence[int] | None
Head = AdaptiveHead | str | Path | None


@dataclass(frozen=True)
class Replayed(AcceptCurve):
    accept_lengths: list[list[int]] = field(repr=False)  # for each trace, the tokens that each round emitted
    is_estimate: bool = False  # as it is for any tree on a server's traces, unless that is "served"

    def gain_over(self, other: "Replayed") -> Estimate:
        """This accept length over that of another replay of the same texts, with a paired interval."""
        if list(map(sum, self.accept_lengths)) != list(map(sum, other.accept_lengths)):
            raise DDTreeError("a paired gain needs two replays of the same texts, in the same order")
        return paired_gain(*([histogram(own) for own in side.accept_lengths] for side in (self, other)))


@dataclass(frozen=True)
class Findings:
    verdict: Verdict
    diagnosis: Diagnosis = field(repr=False)
    is_estimate: bool = False


@dataclass(frozen=True)
class _Replay:
    builder: Builder
    each: Iterator[tuple[Trace, Rounds]]  # One trace is held at a time.
    is_estimate: bool


def load_recording(folder: str | Path, block_size: int | None = None) -> Recording | ServedRecording:
    """The traces of a finished sweep or of a server, in their order. Each is read when it is used."""
    folder = Path(folder).expanduser()
    if (folder / SWEEP_FILE).exists():
        return sweep_recording(folder, block_size)
    if is_served(folder):
        return served_recording(folder, block_size)
    raise DDTreeError(
        f"{folder} has no {SWEEP_FILE}, and nothing that a server recorded; give a finished sweep's folder, "
        "the merged-* one of shards, or the folder of a server that has answered a request"
    )


def replay(
    recording: Iterable[Trace],
    tree: str | Builder = "ddtree",
    budget: int | None = None,
    width: Width = None,
    *,
    head: Head = None,
) -> Replayed:
    """The rounds that live decoding with this tree would run."""
    replayed = _replay_each(recording, tree, budget, width, head)
    accept_lengths = [rounds.emitted.tolist() for _, rounds in replayed.each]
    acceptance = AcceptCurve.of([histogram(own) for own in accept_lengths], replayed.builder.max_depth)
    return Replayed(**vars(acceptance), accept_lengths=accept_lengths, is_estimate=replayed.is_estimate)


def diagnose(
    recording: Iterable[Trace],
    tree: str | Builder = "ddtree",
    budget: int | None = None,
    width: Width = None,
    *,
    head: Head = None,
    split_by: Mapping[str, Sequence[object]] | None = None,
) -> Findings:
    """Why this tree's acceptance falls with depth. `split_by` has, for each name, a label for every trace."""
    replayed = _replay_each(recording, tree, budget, width, head)
    facts = recording.facts if isinstance(recording, LazyTraces) else None
    markers = recording.markers if isinstance(recording, LazyTraces) else Markers()
    window = facts.window if facts else 0
    tallies = [tally(trace, replayed.builder, rounds, window, markers) for trace, rounds in replayed.each]
    for name, labels in (split_by or {}).items():
        if len(labels) != len(tallies):
            raise DDTreeError(f"split_by[{name!r}] has {len(labels)} labels for {len(tallies)} traces")
        tallies = [own.labelled({name: str(label)}) for own, label in zip(tallies, labels, strict=True)]
    diagnosis = summarise(tallies, window)
    verdict = judge(diagnosis, facts or DrafterFacts.assumed(len(diagnosis.drafted)))
    return Findings(verdict, diagnosis, replayed.is_estimate)


def _replay_each(
    recording: Iterable[Trace], tree: str | Builder, budget: int | None, width: Width, head: Head
) -> _Replay:
    if tree == AS_SERVED:
        if (budget, width, head) != (None, None, None):
            raise DDTreeError(
                f'tree "{AS_SERVED}" is the rounds that were run, so it takes no budget, width or head'
            )
        return _as_served(recording)
    spec = TreeSpec.of(tree, budget, width)
    if isinstance(recording, (str, Path, Trace)) or not isinstance(recording, Iterable):
        kind = type(recording).__name__
        raise DDTreeError(f"a recording is a sequence of Trace, such as load_recording gives, not a {kind}")
    traces = _checked(recording)
    first = next(traces, None)
    if first is None:
        raise DDTreeError("the recording has no traces")
    _, depth, _, width = first.lattice.tokens.shape
    head = _adaptive_head(spec, head)
    builder = spec.builder(depth, head)
    if head and isinstance(recording, ServedRecording) and recording.was_seen_by(head):
        warnings.warn(
            "the head was fitted on some of these requests, which flatters it; use recording.unseen_by(head)",
            stacklevel=3,
        )
    if isinstance(recording, LazyTraces) and builder.width > recording.width == width:
        warnings.warn(
            f"tree {spec.name} takes {builder.width} candidates a position, and {width} were recorded, so "
            "its rounds differ from live ones. To record more, sweep with that tree and budget first",
            stacklevel=3,
        )
    each = ((trace, _rounds(trace, builder)) for trace in chain([first], traces))
    return _Replay(builder, each, is_estimate=isinstance(first, ServedTrace))


def _rounds(trace: Trace, builder: Builder) -> Rounds:
    if isinstance(trace, ServedTrace):
        return estimate(trace, builder)
    return replay_trace(trace, [builder])[0]


def _as_served(recording: Iterable[Trace]) -> _Replay:
    if not isinstance(recording, ServedRecording):
        raise DDTreeError(f'tree "{AS_SERVED}" needs a server\'s recording, as load_recording gives it')
    if not recording:
        raise DDTreeError("the recording has no traces")
    # Only its sizes are read. The served builder may be a user's, which is never imported by a stored name.
    candidates = max(server.candidates for server in recording.servers)
    sizes = BestFirst(recording.server.budget, candidates, recording.max_depth)
    return _Replay(sizes, ((trace, trace.served) for trace in recording), is_estimate=False)


def _checked(recording: Iterable[Trace]) -> Iterator[Trace]:
    first_sizes = None
    for index, trace in enumerate(recording):
        if not isinstance(trace, Trace):
            raise DDTreeError(f"item {index} of the recording is a {type(trace).__name__}, not a Trace")
        outputs = len(trace.tokens) - trace.prompt_length
        if trace.prompt_length < 1 or outputs < 1:
            raise DDTreeError(f"trace {index} needs at least one token each of prompt and output")
        shapes = [list(getattr(trace.lattice, name).shape) for name in ("tokens", "logq", "next")]
        shape = shapes[0]
        if len(shape) != 4 or shape[0] != len(trace.anchors) or 0 in shape or shapes != [shape] * 3:
            raise DDTreeError(
                f"the lattice of trace {index} must have three tensors of the shape "
                f"[{outputs} output tokens, depth, states, width], not {shapes}"
            )
        sizes = shape[1], shape[3]
        first_sizes = first_sizes or sizes
        if sizes != first_sizes:
            raise DDTreeError(f"trace {index} has depth and width {sizes}, and the first has {first_sizes}")
        yield trace


def _adaptive_head(spec: TreeSpec, head: Head) -> AdaptiveHead | None:
    if head is not None and not spec.is_adaptive:
        raise DDTreeError(f"only the adaptive tree takes a head, and this is {spec.name}")
    if head is None or isinstance(head, AdaptiveHead):
        return head
    return None if head == "unfitted" else AdaptiveHead.load(Path(head).expanduser())
