"""`+experiment=general_scorer`: fit the scorer on several pairs, and judge each with it left out."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from glob import glob
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from pydantic import Field

from ddtree.analysis.api import compare
from ddtree.analysis.stand_in import StandIn
from ddtree.builders.adaptive import AdaptiveHead
from ddtree.builders.adaptive.builder import LATTICE_WIDTH
from ddtree.builders.adaptive.head import GENERAL_FILE
from ddtree.errors import DDTreeError
from ddtree.experiments.data import Request
from ddtree.experiments.harness.schema import Count, Section
from ddtree.experiments.harness.settings import SamplingChanges, Size
from ddtree.experiments.harness.store import open_run
from ddtree.experiments.record.material import FitSection, FitSettings
from ddtree.experiments.record.mix import mix_prompts
from ddtree.experiments.record.models import lazy_models
from ddtree.experiments.record.recordings import record
from ddtree.experiments.record.turns import Workload
from ddtree.prompts import load_tokenizer
from ddtree.recordings import Trace
from ddtree.training.head.scorer import NodeBatch, collect, fit_general_scorer
from ddtree.training.head.variants import as_block, as_weak_block, in_long_contexts

DOCUMENTS = "documents"
STAND_IN_TOKENS = 256  # of each text
CONTEXTS = (800, 2800)  # the fewest and most tokens before a stretch of a document
LONG_STRIDE = 5  # A copy gives several times the nodes of other text.


class PairSection(Section):
    target: str
    drafter: str
    block_size: Size
    prompts: Count  # to fit on, for each sampling
    limit: Count  # to judge on, of each data set


class DocumentsSection(Section):
    folder: str
    patterns: list[str] = Field(min_length=1)  # of text files in it
    drafter: str
    block_size: Size
    stretches: Count  # of each pattern, to fit on; half as many more are judged


class ScorerSection(Section):
    budgets: list[Size] = Field(min_length=1)
    samplings: dict[str, SamplingChanges] = Field(min_length=1)
    pairs: dict[str, PairSection] = Field(min_length=1)
    documents: DocumentsSection
    stand_ins: dict[str, list[float]] = Field(min_length=1)  # shares of rounds that accept 1, 2, ... drafts
    stand_in_texts: Count


class ScorerSettings(FitSettings):
    scorer: ScorerSection


@dataclass(frozen=True)
class PairTraces:
    fitted: list[Trace]
    judged: Mapping[str, Sequence[Trace]]  # by sampling, or by the stand-in's curve


def run(settings: ScorerSettings, folder: Path) -> None:
    open_run(folder, settings)
    fit, study = settings.fit, settings.scorer
    pairs = {name: _recorded(settings, pair) for name, pair in study.pairs.items()}
    pairs[DOCUMENTS] = _along_documents(settings, study.documents)
    pairs["stand-in"] = _stand_ins(study, fit.seed)
    nodes = {name: _nodes(name, pair.fitted, fit.seed) for name, pair in pairs.items()}

    tables = []
    for name, pair in pairs.items():
        head = _fitted_on([nodes[other] for other in pairs if other != name], fit)
        for case, traces in pair.judged.items():
            table = compare(traces, ["ddtree", "adaptive"], study.budgets, head=head)
            tables.append(table[table.tree == "adaptive"].assign(pair=name, case=case))
    gains = pd.concat(tables).set_index(["pair", "case", "budget", "source"])
    gains.to_csv(folder / "gains.csv")
    print(gains[["accept_length", "gain", "gain_low", "gain_high"]].to_string(float_format="{:.3f}".format))
    _fitted_on(list(nodes.values()), fit).save(folder / GENERAL_FILE)
    print(f"Saved {folder / GENERAL_FILE}, which was fitted on all pairs.")


def _recorded(settings: ScorerSettings, pair: PairSection) -> PairTraces:
    settings = settings.changed(
        target={"path": pair.target},
        drafter={"path": pair.drafter, "block_size": pair.block_size},
        data={"limit": pair.limit},
    )
    models = lazy_models(settings)
    own_prompts = mix_prompts(settings.fit, "fit", settings)
    test_prompts = Workload.read(pair.target, settings.data).first
    samplings = settings.scorer.samplings
    fitted: list[Trace] = []
    judged = {}
    for index, (name, sampling) in enumerate(samplings.items()):
        sampled = settings.changed(sampling=sampling)
        fitted += record(sampled, own_prompts[index :: len(samplings)][: pair.prompts], LATTICE_WIDTH, models)
        judged[name] = record(sampled, test_prompts, LATTICE_WIDTH, models)
    return PairTraces(fitted, judged)


def _along_documents(settings: ScorerSettings, documents: DocumentsSection) -> PairTraces:
    """A language model drafting what another wrote, after a long context. It stands for its own target."""
    settings = settings.changed(
        target={"path": documents.drafter},
        drafter={"path": documents.drafter, "block_size": documents.block_size},
    )
    tokenizer = load_tokenizer(documents.drafter)
    rng = random.Random(settings.fit.seed)
    length = settings.sampling.max_tokens
    requests = []
    for pattern in documents.patterns:
        names = sorted(glob(pattern, root_dir=documents.folder, recursive=True))
        text = "\n".join(Path(documents.folder, name).read_text("utf-8") for name in names)
        tokens = tokenizer.encode(text)
        if len(tokens) <= length:
            raise DDTreeError(f"scorer.documents.patterns has {pattern}, which holds too little text")
        for _ in range(documents.stretches * 3 // 2):
            start = rng.randrange(1, len(tokens) - length)
            before = tokens[:start][-rng.randint(*CONTEXTS) :]
            requests.append(Request(Path(pattern).suffix, before, answer=tokens[start : start + length]))
    traces = list(record(settings, requests, LATTICE_WIDTH))
    return PairTraces(traces[0::3] + traces[1::3], {"logged": traces[2::3]})


def _stand_ins(study: ScorerSection, seed: int) -> PairTraces:
    rng = np.random.default_rng(seed)
    count = study.stand_in_texts
    fitted = []
    judged = {}
    for name, survival in study.stand_ins.items():
        stand_in = StandIn.fitted(survival)
        fitted += [stand_in.trace(STAND_IN_TOKENS, rng) for _ in range(1 + count // 4)]
        judged[name] = [stand_in.trace(STAND_IN_TOKENS, rng) for _ in range(count)]
    return PairTraces(fitted, judged)


def _nodes(name: str, traces: Sequence[Trace], seed: int) -> dict[str, NodeBatch]:
    """Those of a pair's traces and of their variants, by kind. Each kind counts the same in a fit."""
    generator = torch.Generator().manual_seed(seed)
    rng = random.Random(seed)
    kinds = {name: traces}
    if name != DOCUMENTS and traces[0].lattice.tokens.shape[2] > 1:
        kinds = {
            "language models": traces,
            "as blocks": [as_block(trace, generator) for trace in traces],
            "as weak blocks": [as_weak_block(trace, generator) for trace in [*traces, *traces]],
            # A log doesn't say how its text was drawn, and counts as greedy.
            "as logged": [replace(trace, temperature=0.0) for trace in traces if trace.temperature],
        }
    # A sampler's noise goes by position, so only greedy texts can be moved.
    greedy = [trace for trace in chain(*kinds.values()) if not trace.temperature]
    long = [rng.choice(in_long_contexts(trace, traces, rng)) for trace in greedy]
    vocab_size = 1 + max(int(max(trace.tokens.max(), trace.lattice.tokens.max())) for trace in traces)
    sources = AdaptiveHead.unfitted(vocab_size).sources
    nodes = {kind: collect(each, sources, None, generator) for kind, each in kinds.items() if each}
    if blocks := kinds.get("as blocks"):  # With nothing to copy, it must fall back on the drafter's chances.
        nodes["with no context"] = collect(blocks, replace(sources, context=False), None, generator)
    return nodes | {"in long contexts": collect(long, sources, None, generator, LONG_STRIDE)}


def _fitted_on(pairs: Sequence[Mapping[str, NodeBatch]], fit: FitSection) -> AdaptiveHead:
    kinds = dict.fromkeys(chain(*pairs))
    groups = [NodeBatch.joined(nodes[kind] for nodes in pairs if kind in nodes) for kind in kinds]
    return replace(AdaptiveHead.unfitted(), scorer=fit_general_scorer(groups, fit.steps, fit.seed))
