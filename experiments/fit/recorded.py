"""`fit.recording=FOLDER`: fit the head on a server's own traffic, with no model."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

import torch
from tqdm import tqdm

from ddtree.analysis.api import Replayed, load_recording, replay
from ddtree.builders.adaptive import ENGINE_NOISE, HEAD_FILE, AdaptiveHead
from ddtree.builders.adaptive.adapter import Adapter
from ddtree.builders.adaptive.proposals import Sources
from ddtree.builders.adaptive.table import NGramTable
from ddtree.errors import DDTreeError
from ddtree.experiments.harness.store import open_run
from ddtree.files import private_files
from ddtree.hub import folder_at_hand
from ddtree.recordings.served import LoggedRequest, ServedRecording
from ddtree.recordings.served.format import Server
from ddtree.serving.flags import speculative_config, speculative_flag
from ddtree.training.head.adapter import fit_adapter, is_wanted, kept_if_better
from ddtree.training.head.drafts import Drafts, drafts_of_trace
from ddtree.training.head.embeddings import read_embeddings
from ddtree.training.head.scorer import NODES_PER_STEP, fit_scorer
from ddtree.tree import DEFAULT_BUDGET

from .material import FitSection, FitSettings, count_table, earlier_head_revision, earlier_table

# Shares of the prompts; the table and the adapter have the rest. A scorer that saw their texts would
# trust them too much.
HELD_OUT_SHARE = 0.2
SCORER_SHARE = 0.3
# Output tokens. More would cost time and memory, and change little.
MOST_HELD_OUT = 50_000
MOST_FOR_SCORER = 100_000
MOST_FOR_TABLE = 4_000_000
MOST_DRAFTS = 200_000  # for the adapter, which holds 3.1 kB of each in memory
MIN_PROMPTS = 5
# The scorer sees a token no more often than about this, or it would learn a small recording by heart.
PASSES = 16
MIN_STEPS = 100


@dataclass(frozen=True)
class _Parts:
    table: ServedRecording
    scorer: ServedRecording
    held_out: ServedRecording


def fit_on_recording(settings: FitSettings, source: Path, folder: Path) -> None:
    fit = settings.fit
    if fit.sources or fit.answers:
        raise DDTreeError(
            "fit.recording takes the place of fit.sources and fit.answers; give one or the other"
        )
    recording = load_recording(source, settings.drafter.block_size)
    if not isinstance(recording, ServedRecording):
        raise DDTreeError(
            f"{source} is a sweep's; fit.recording takes a server's, and fit.sources takes prompts"
        )
    parts = _split(recording, fit.seed)
    earlier = earlier_table(fit, recording.server.vocab_size)
    open_run(folder, settings, earlier_head_revision(fit))
    for name, part in (("table", parts.table), ("scorer", parts.scorer), ("held out", parts.held_out)):
        print(f"{name + ':':<10}{len(part):,} requests, {_tokens(part.requests):,} tokens")

    head = _fit(parts, fit, earlier)
    file = (folder / HEAD_FILE).absolute()
    with private_files():
        head.save(file)
    _print_gains(parts.held_out, AdaptiveHead.load(file), settings.tree.budget or DEFAULT_BUDGET)
    print(f"\nSaved {file}. It holds runs of people's text, so only its owner can read it. To serve it:")
    print(_flag(recording.server, file))


def _tokens(requests: Sequence[LoggedRequest]) -> int:
    return sum(request.output_length for request in requests)


def _split(recording: ServedRecording, seed: int) -> _Parts:
    """At random, and by conversation, since retries and later turns would flatter the gain."""
    groups = recording.conversations()
    everything = len(groups)
    if everything < MIN_PROMPTS:
        raise DDTreeError(f"the recording has {everything} conversations, and a fit needs {MIN_PROMPTS}")
    random.Random(seed).shuffle(groups)

    def take(share: float, most_tokens: int) -> ServedRecording:
        wanted = groups[: round(share * everything)]
        count = 1 + sum(total < most_tokens for total in accumulate(map(_tokens, wanted[:-1])))
        requests = [request for group in groups[:count] for request in group]
        del groups[:count]
        return replace(recording, requests=requests)

    held_out = take(HELD_OUT_SHARE, MOST_HELD_OUT)
    scorer = take(SCORER_SHARE, MOST_FOR_SCORER)
    return _Parts(take(1, MOST_FOR_TABLE), scorer, held_out)


def _fit(parts: _Parts, fit: FitSection, earlier: NGramTable | None) -> AdaptiveHead:
    vocab_size = parts.table.server.vocab_size
    texts = []
    for request in parts.table.requests:
        tokens = request.tokens()
        # A server keeps no probabilities of the target's, so each token counts as its certain choice.
        written = tokens[request.opening.prompt_length :, None]
        texts.append((tokens, written, torch.ones(written.shape)))
    table = count_table(texts, earlier, vocab_size, fit.contexts)
    sources = Sources(vocab_size, table, noise=ENGINE_NOISE)

    steps = min(fit.steps, max(MIN_STEPS, PASSES * _tokens(parts.scorer.requests) // NODES_PER_STEP))
    if steps < fit.steps:
        print(f"The scorer takes {steps} of fit.steps={fit.steps}, since more would overfit so few tokens.")
    adapter = _fit_adapter(parts, fit)
    scorer = fit_scorer(tqdm(parts.scorer, "scorer"), sources, steps, fit.seed, adapter)
    return AdaptiveHead(sources, scorer, adapter)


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


def _print_gains(held_out: ServedRecording, head: AdaptiveHead, budget: int) -> None:
    new = replay(held_out, "adaptive", budget, head=head)
    others: dict[str, Replayed] = {
        "ddtree": replay(held_out, "ddtree", budget),
        "adaptive, unfitted": replay(held_out, "adaptive", budget),
    }
    if held_out.head:
        others["adaptive with the server's head"] = replay(held_out, "adaptive", budget, head=held_out.head)
    print(f"\nOn the held-out requests at budget {budget}, estimated, with 95% intervals over requests:")
    print(f"  adaptive with the new head: accept length {new.accept_length_interval}")
    for name, other in others.items():
        print(f"  gain over {name} ({other.accept_length:.2f}): {new.gain_over(other)}")
    best = max(others, key=lambda name: others[name].accept_length)
    if not new.gain_over(others[best]).low > 1:
        print(f"The new head isn't clearly better than {best}. Record more traffic before you serve it.")


def _flag(server: Server, head: Path) -> str:
    """The server's drafter with this head."""
    drafter = server.drafter
    is_resized = server.tree != "chain" and server.budget != DEFAULT_BUDGET  # perhaps lowered to save memory
    config = speculative_config(
        drafter.path,
        drafter.revision,
        server.budget if is_resized else None,
        tree="adaptive",
        head=head,
        block_size=drafter.block_size if drafter.block_size != drafter.trained_block_size else None,
        shortlist=drafter.shortlist,
    )
    return speculative_flag(config)
