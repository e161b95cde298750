"""`fit.recording=FOLDER`: fit the head on a server's own traffic, with no model."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from pathlib import Path

import torch
from tqdm import tqdm

from ddtree.analysis.api import load_recording, replay
from ddtree.analysis.estimate import estimate_points
from ddtree.analysis.plan import Plan, Planner
from ddtree.analysis.report import RESULT_FORMAT, Chapter, Report
from ddtree.analysis.report.conclusion import plan_chapter
from ddtree.analysis.statistics import Estimate
from ddtree.builders import TreeSpec
from ddtree.builders.adaptive import ENGINE_NOISE, AdaptiveHead
from ddtree.builders.adaptive.adapter import Adapter
from ddtree.builders.adaptive.proposals import Sources
from ddtree.builders.adaptive.table import CountedText
from ddtree.errors import DDTreeError
from ddtree.experiments.harness.store import open_run
from ddtree.experiments.record.heads import count_table, read_earlier_head, save_head
from ddtree.experiments.record.material import FitSection, FitSettings, earlier_head_revision
from ddtree.files import write_stored
from ddtree.hub import folder_at_hand
from ddtree.recordings.served import LoggedRequest, ServedRecording
from ddtree.training.head.adapter import fit_adapter, is_wanted, kept_if_better, read_embeddings
from ddtree.training.head.drafts import Drafts, drafts_of_trace
from ddtree.training.head.scorer import NODES_PER_STEP, fit_scorer
from ddtree.tree import DEFAULT_BUDGET

# Shares of the conversations; the table and the adapter have the rest. A scorer that saw their texts would
# trust them too much.
HELD_OUT_SHARE = 0.2
SCORER_SHARE = 0.3
# Output tokens. More would cost time and memory, and change little.
MOST_HELD_OUT = 50_000
MOST_FOR_SCORER = 100_000
MOST_FOR_TABLE = 4_000_000
MOST_DRAFTS = 200_000  # for the adapter, which holds 3.1 kB of each in memory
FEWEST_CONVERSATIONS = 5
# The scorer sees a token no more often than about this, or it would learn a small recording by heart.
PASSES = 16
MIN_STEPS = 100
FIT_FILE = "fit.json"


@dataclass(frozen=True)
class FitResult:
    """The content of fit.json: estimates on the held-out requests."""

    budget: int
    accept_length: Estimate  # of `adaptive` with the new head
    gains: dict[str, Estimate]  # of that, over other trees and heads
    plan: Plan


@dataclass(frozen=True)
class _Parts:
    conversations: list[int]  # of each of the table's requests
    table: ServedRecording
    scorer: ServedRecording
    held_out: ServedRecording


def fit_on_recording(settings: FitSettings, source: Path, folder: Path) -> None:
    fit = settings.fit
    if fit.sources or fit.answers:
        raise DDTreeError("fit.recording replaces fit.sources and fit.answers; give one or the other")
    recording = load_recording(source, settings.drafter.block_size)
    if not isinstance(recording, ServedRecording):
        raise DDTreeError(f"{source} is a sweep's; fit.recording takes a server's, and fit.sources prompts")
    planner = Planner(recording, [TreeSpec("ddtree"), TreeSpec("adaptive")], settings.sweep.served_chain)
    earlier = read_earlier_head(fit.earlier_head, recording.server.vocab_size)
    served = AdaptiveHead.load(recording.head) if recording.head else None
    parts = _split(recording, fit.seed, [head for head in (earlier, served) if head])
    open_run(folder, settings, earlier_head_revision(fit))
    for name, part in (("table", parts.table), ("scorer", parts.scorer), ("held out", parts.held_out)):
        print(f"{name + ':':<10}{len(part):,} requests, {_tokens(part.requests):,} tokens")

    file = save_head(_fit(parts, fit, earlier), folder)
    print(f"\nSaved {file}. It holds runs of people's text, so only its owner can read it.")
    head = AdaptiveHead.load(file)
    plan = planner.plan(parts.held_out, estimate_points(parts.held_out, planner.specs(), head), file)
    result = _figures(parts.held_out, head, settings.tree.budget or DEFAULT_BUDGET, plan)
    write_stored(folder / FIT_FILE, result, RESULT_FORMAT)
    print(f"\n{Report('', [_gains_chapter(result), plan_chapter(result.plan)]).text()}")


def _tokens(requests: Sequence[LoggedRequest]) -> int:
    return sum(request.output_length for request in requests)


def _split(recording: ServedRecording, seed: int, heads: Sequence[AdaptiveHead] = ()) -> _Parts:
    """At random, and by conversation, since retries and later turns would flatter the gain.

    Nothing is held out that one of `heads` was fitted on, and the scorer gets as little of that as can be.
    """
    groups = recording.conversations()
    if len(groups) < FEWEST_CONVERSATIONS:
        raise DDTreeError(
            f"the recording has {len(groups)} conversations; a fit needs {FEWEST_CONVERSATIONS}"
        )

    def is_seen(group: Sequence[LoggedRequest]) -> list[bool]:
        return [any(request.identity in head.fitted_on for request in group) for head in heads]

    random.Random(seed).shuffle(groups)
    groups.sort(key=is_seen)
    if any(is_seen(groups[0])):
        raise DDTreeError(
            "fit.earlier_head or the server's head was fitted on every conversation of this recording, which "
            "leaves none to judge a new head on; record more"
        )
    unseen_count = sum(not any(is_seen(group)) for group in groups)
    held_out_count = min(round(HELD_OUT_SHARE * len(groups)), unseen_count)
    scorer_count = round(SCORER_SHARE * len(groups))

    def take(most_groups: int, most_tokens: int) -> list[list[LoggedRequest]]:
        count = 1 + sum(total < most_tokens for total in accumulate(map(_tokens, groups[:most_groups][:-1])))
        taken = groups[:count]
        del groups[:count]
        return taken

    held_out = take(held_out_count, MOST_HELD_OUT)
    scorer = take(scorer_count, MOST_FOR_SCORER)
    table = take(len(groups), MOST_FOR_TABLE)
    parts = (replace(recording, requests=list(chain(*part))) for part in (table, scorer, held_out))
    return _Parts([number for number, group in enumerate(table) for _ in group], *parts)


def _counted_text(request: LoggedRequest) -> CountedText:
    """A server keeps no probabilities of the target's, so each token counts as its certain choice."""
    tokens = request.tokens()
    written = tokens[request.opening.prompt_length :, None]
    return tokens, written, torch.ones(written.shape)


def _fit(parts: _Parts, fit: FitSection, earlier: AdaptiveHead | None) -> AdaptiveHead:
    vocab_size = parts.table.server.vocab_size
    texts = map(_counted_text, parts.table.requests)
    table = count_table(texts, parts.conversations, earlier, vocab_size, fit.contexts)
    sources = Sources(vocab_size, table, noise=ENGINE_NOISE)

    steps = min(fit.steps, max(MIN_STEPS, PASSES * _tokens(parts.scorer.requests) // NODES_PER_STEP))
    if steps < fit.steps:
        print(f"The scorer takes {steps} of fit.steps={fit.steps}, since more would overfit so few tokens.")
    adapter = _fit_adapter(parts, fit)
    scorer = fit_scorer(tqdm(parts.scorer, "scorer"), sources, steps, fit.seed, adapter)
    fitted_on = frozenset(each.identity for each in chain(parts.table.requests, parts.scorer.requests))
    return AdaptiveHead(sources, scorer, adapter, from_traffic=True, fitted_on=fitted_on).after(earlier)


def _fit_adapter(parts: _Parts, fit: FitSection) -> Adapter | None:
    if not is_wanted(fit.adapter.passes, parts.table[0].lattice):
        return None
    drafts = []
    count = 0
    for trace in parts.table:
        drafts.append(drafts_of_trace(trace))
        count += len(trace.anchors)
        if count >= MOST_DRAFTS:
            break
    server = parts.table.server
    folder = folder_at_hand(server.target)
    embeddings = read_embeddings(folder, server.vocab_size) if folder else None
    adapter = fit_adapter(
        Drafts.joined(drafts), embeddings, server.vocab_size, fit.adapter.passes, fit.adapter.tokens, fit.seed
    )
    # Packing rounds it, and the scorer must see what will be loaded.
    return kept_if_better(adapter.rounded(), parts.scorer)


def _figures(held_out: ServedRecording, head: AdaptiveHead, budget: int, plan: Plan) -> FitResult:
    new = replay(held_out, "adaptive", budget, head=head)
    others = {
        "ddtree": replay(held_out, "ddtree", budget),
        "adaptive, unfitted": replay(held_out, "adaptive", budget, head="unfitted"),
    }
    if held_out.head:
        others["adaptive with the server's head"] = replay(held_out, "adaptive", budget)
    gains = {name: new.gain_over(other) for name, other in others.items()}
    return FitResult(budget, new.accept_length_interval, gains, plan)


def _gains_chapter(result: FitResult) -> Chapter:
    text = [
        f"Estimated at budget {result.budget}, with 95% intervals over requests.",
        f"adaptive with the new head: accept length {result.accept_length}",
        *(f"gain over {name}: {gain}" for name, gain in result.gains.items()),
    ]
    if unclear := [name for name, gain in result.gains.items() if not gain.low > 1]:
        text.append(f"The new head isn't clearly better than {unclear[0]}. Record more before you serve it.")
    return Chapter("gains", f"On the {HELD_OUT_SHARE:.0%} of the traffic that was held out", text)
