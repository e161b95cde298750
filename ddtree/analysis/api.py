"""Replay, comparison and diagnosis from Python, with no model. docs/research.md describes them."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ddtree.builders import BestFirst, Builder, TreeSpec
from ddtree.builders.adaptive import AdaptiveHead
from ddtree.errors import DDTreeError
from ddtree.recordings import DrafterFacts, LazyTraces, Rounds, Trace
from ddtree.recordings.served import AS_SERVED, ServedRecording, ServedTrace, is_served, served_recording
from ddtree.recordings.splits import Markers
from ddtree.tree import DEFAULT_BUDGET

from .acceptance import AcceptCurve, histogram, paired_gain, scores
from .diagnosis import Findings, tally
from .estimate import estimate
from .replay import FirstNodes
from .replay import replay as replay_trace
from .statistics import Estimate
from .sweep.folder import SweepRecording, SweptFiles, sweep_recording
from .sweep.result import SWEEP_FILE

if TYPE_CHECKING:
    from pandas import DataFrame

AnyTree = (
    str | TreeSpec | Builder | Callable[..., Builder]
)  # The last is a builder's class, or a partial of it.
Width = int | Sequence[int] | None
Head = AdaptiveHead | str | Path | None


@dataclass(frozen=True, kw_only=True)
class Replayed(AcceptCurve):
    accept_lengths: list[list[int]] = field(repr=False)  # for each trace, the tokens that each round emitted
    conversations: list[int] = field(repr=False)
    block_end: int  # the last depth that the drafter offers
    is_estimate: bool  # as it is for any tree on a server's traces, unless that is "served"

    def gain_over(self, other: "Replayed") -> Estimate:
        """This accept length over that of another replay of the same texts, with a paired interval."""
        if list(map(sum, self.accept_lengths)) != list(map(sum, other.accept_lengths)):
            raise DDTreeError("a paired gain needs two replays of the same texts, in the same order")
        return paired_gain(self.histograms, other.histograms, self.conversations)


@dataclass(frozen=True)
class _Pass:
    """Some builders on a recording, which is read once and one trace at a time."""

    builders: list[Builder]
    rounds: Iterator[tuple[Trace, Sequence[Rounds]]]  # each builder's
    block_end: int
    is_estimate: bool


def load_recording(folder: str | Path, block_size: int | None = None) -> SweepRecording | ServedRecording:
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
    tree: AnyTree = "ddtree",
    budget: int | None = None,
    width: Width = None,
    *,
    head: Head = None,
) -> Replayed:
    """The rounds that live decoding with this tree would run."""
    run = _start(recording, [(tree, budget, width)], head)
    lengths = [rounds.emitted.tolist() for _, (rounds,) in run.rounds]
    units = _conversations(recording)
    depth = min(run.builders[0].max_depth, run.block_end)
    curve = AcceptCurve.of(list(map(histogram, lengths)), depth, units)
    return Replayed(
        **vars(curve),
        accept_lengths=lengths,
        conversations=units,
        block_end=run.block_end,
        is_estimate=run.is_estimate,
    )


def compare(
    recording: Iterable[Trace],
    trees: Sequence[AnyTree] | Mapping[str, AnyTree],
    budgets: Iterable[int] = (DEFAULT_BUDGET,),
    *,
    head: Head = None,
) -> "DataFrame":
    """A row for each tree, budget and data set. Gains are over the first tree at the same budget."""
    from pandas import DataFrame  # slow to import

    if isinstance(trees, str) or not isinstance(trees, Sequence | Mapping):
        raise DDTreeError("compare takes a list of trees, or a dict from labels to trees")
    named = dict(trees) if isinstance(trees, Mapping) else {_name(tree): tree for tree in trees}
    if len(named) < len(trees):
        raise DDTreeError("the trees need different names; give a dict from labels to trees")
    sizes = list(dict.fromkeys(budgets)) if isinstance(budgets, Iterable) else [budgets]
    if not (named and sizes) or None in sizes:
        raise DDTreeError("compare needs at least one tree and one budget, and budgets are whole numbers")
    counts: dict[tuple[int, str], list[list[int]]] = {key: [] for key in product(sizes, named)}
    run = _start(recording, [_at_budget(named[name], budget) for budget, name in counts], head)
    sources = []
    for trace, rounds in run.rounds:
        sources.append(trace.source)
        for histograms, each in zip(counts.values(), rounds, strict=True):
            histograms.append(histogram(each.emitted))
    rows = [
        vars(score) | {"is_estimate": run.is_estimate}
        for budget in sizes
        for score in scores(
            [(name, budget, counts[budget, name]) for name in named], sources, _conversations(recording)
        )
    ]
    return DataFrame(rows)


def diagnose(
    recording: Iterable[Trace],
    tree: AnyTree = "ddtree",
    budget: int | None = None,
    width: Width = None,
    *,
    head: Head = None,
    split_by: Mapping[str, Sequence[object]] | None = None,
) -> Findings:
    """Why this tree's acceptance falls with depth. `split_by` has, for each name, a label for every trace."""
    run = _start(recording, [(tree, budget, width)], head)
    facts = getattr(recording, "facts", None) or DrafterFacts.assumed(run.block_end)
    markers = getattr(recording, "markers", Markers())
    tallies = [tally(trace, run.builders[0], each, facts.window, markers) for trace, (each,) in run.rounds]
    for name, labels in (split_by or {}).items():
        if len(labels) != len(tallies):
            raise DDTreeError(f"split_by[{name!r}] has {len(labels)} labels for {len(tallies)} traces")
        tallies = [each.labelled({name: str(label)}) for each, label in zip(tallies, labels, strict=True)]
    return replace(Findings.of(tallies, facts, _conversations(recording)), is_estimate=run.is_estimate)


def head_for(recording: Iterable[Trace], head: Head = None) -> AdaptiveHead | None:
    """The head that is given, or else the recording's. None is unfitted."""
    file = getattr(recording, "head", None)
    if head is None and file and not file.exists():
        raise DDTreeError(
            'this sweep kept no copy of its head, and that has changed or moved; give its file or "unfitted" '
            "as the head"
        )
    head = head or file
    if head is None or isinstance(head, AdaptiveHead):
        return head
    vocab_size = recording.server.vocab_size if isinstance(recording, ServedRecording) else None
    return None if head == "unfitted" else AdaptiveHead.load(Path(head).expanduser(), vocab_size)


def _conversations(recording: Iterable[Trace]) -> list[int]:
    files = getattr(recording, "requests", ())
    return [each.conversation for each in files if isinstance(each, SweptFiles)]


def _is_class(tree: Any) -> bool:
    """Whether it makes builders, and isn't one."""
    return isinstance(tree, type) or (callable(tree) and not hasattr(tree, "budget"))


def _name(tree: Any) -> str:
    if isinstance(tree, partial):
        options = ", ".join(f"{name}={value}" for name, value in tree.keywords.items())
        return f"{_name(tree.func)}({options})"
    return str(getattr(tree, "__name__", None) or TreeSpec.of(tree).name)


def _at_budget(tree: Any, budget: int) -> tuple[AnyTree, int | None, None]:
    """A builder object has one size, so a smaller budget takes its first nodes, as a server does."""
    if isinstance(tree, TreeSpec):
        return replace(tree, budget=budget), None, None
    is_object = callable(tree) and not _is_class(tree)
    if is_object and tree.budget < budget:
        warnings.warn(
            f"{_name(tree)} has only {tree.budget} nodes in the rows for a budget of {budget}; "
            "give its class, which is built at each budget",
            stacklevel=3,
        )
    return FirstNodes(tree, budget) if is_object and tree.budget > budget else tree, budget, None


def _start(recording: Iterable[Trace], trees: Sequence[tuple[Any, int | None, Width]], head: Head) -> _Pass:
    """`trees` come with their budgets and widths."""
    if trees[0][0] == AS_SERVED:
        if (*trees, head) != ((AS_SERVED, None, None), None):
            raise DDTreeError(
                f'tree "{AS_SERVED}" is the rounds that were run: it takes no budget, width or head'
            )
        return _as_served(recording)
    if isinstance(recording, (str, Path, Trace)) or not isinstance(recording, Iterable):
        kind = type(recording).__name__
        raise DDTreeError(f"a recording is a sequence of Trace, such as load_recording gives, not a {kind}")
    traces = _checked(recording)
    first = next(traces, None)
    if first is None:
        raise DDTreeError("the recording has no traces")
    _, depth, _, recorded_width = first.lattice.tokens.shape

    specs = [
        TreeSpec.of(
            tree(depth=depth, budget=DEFAULT_BUDGET if budget is None else budget, width=width), budget
        )
        if _is_class(tree)
        else TreeSpec.of(tree, budget, width)
        for tree, budget, width in trees
    ]
    takes_head = any(spec.is_adaptive for spec in specs)
    if head is not None and not takes_head:
        raise DDTreeError(f"only the adaptive tree takes a head, and this is {specs[0].name}")
    fitted = head_for(recording, head) if takes_head else None
    if fitted and isinstance(recording, ServedRecording) and recording.was_seen_by(fitted):
        warnings.warn(
            "the head was fitted on some of these requests, which flatters it; use recording.unseen_by(head)",
            stacklevel=3,
        )
    builders = [spec.builder(depth, fitted) for spec in specs]
    for spec, builder in zip(specs, builders, strict=True):
        if isinstance(recording, LazyTraces) and builder.width > recording.width == recorded_width:
            warnings.warn(
                f"tree {spec.name} takes {builder.width} candidates a position, and {recorded_width} were "
                "recorded, so its rounds differ from live ones. "
                "To record more, sweep that tree and budget",
                stacklevel=3,
            )
    rounds = ((trace, _rounds(trace, builders)) for trace in chain([first], traces))
    return _Pass(builders, rounds, depth, is_estimate=isinstance(first, ServedTrace))


def _rounds(trace: Trace, builders: Sequence[Builder]) -> Sequence[Rounds]:
    if isinstance(trace, ServedTrace):
        return [estimate(trace, builder) for builder in builders]
    return replay_trace(trace, builders)


def _as_served(recording: Iterable[Trace]) -> _Pass:
    if not (isinstance(recording, ServedRecording) and recording):
        raise DDTreeError(f'tree "{AS_SERVED}" needs a server\'s recording with some traces')
    # Only its sizes are read. The served builder may be a user's, which is never imported by a stored name.
    candidates = max(server.candidates for server in recording.servers)
    sizes = BestFirst(recording.server.budget, candidates, recording.max_depth)
    return _Pass([sizes], ((trace, [trace.served]) for trace in recording), recording.facts.depth, False)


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
