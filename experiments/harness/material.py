"""The answers and recordings that adaptive heads are fitted on."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pydantic import Field

from ddtree.analysis.recordings import Recording
from ddtree.builders.adaptive import ENGINE_NOISE, AdaptiveHead
from ddtree.builders.adaptive.builder import LATTICE_WIDTH
from ddtree.builders.adaptive.proposals import Sources
from ddtree.builders.adaptive.table import FOLLOWERS, NGramTable
from ddtree.errors import DDTreeError
from ddtree.files import sha256_of
from ddtree.target import Target

from .answers import Answer, PromptMix, load_shard, mix_prompts, regenerate
from .recordings import record
from .schema import Count, Section
from .scorer import fit_scorer
from .settings import SamplingChanges, Settings
from .setup import Models, Request, revisions
from .store import open_run


class HeldOut(Section):
    prompts: Count
    sampling: SamplingChanges


class FitSection(PromptMix):
    prompts: Count = 384
    answers: str | None = None
    contexts: Count = 150_000
    held_out: list[HeldOut] = Field(
        [
            HeldOut(prompts=64, sampling={"temperature": 0.0, "top_p": 1.0, "top_k": 0}),
            HeldOut(prompts=32, sampling={"temperature": 1.0, "top_p": 1.0, "top_k": 0}),
            HeldOut(prompts=32, sampling={"temperature": 0.6, "top_p": 0.95, "top_k": 20}),
        ]
    )
    steps: Count = 2000


class FitSettings(Settings):
    """They are here because both `fit` and `ablation` fit heads."""

    fit: FitSection = FitSection()


@dataclass(frozen=True)
class Material:
    """What heads are fitted on."""

    settings: FitSettings
    vocab_size: int
    table: NGramTable
    recordings: list[Recording]

    @classmethod
    def gather(cls, settings: FitSettings, folder: Path, models: Callable[[], Models]) -> "Material":
        fit = settings.fit
        if not fit.sources or settings.drafter.path is None:
            raise DDTreeError("set drafter.path, and name the prompts: 'fit.sources=[{path:FILE,weight:1}]'")
        prompts, target = mix_prompts(fit, models().tokenizer, settings.data), models().target
        open_run(folder, settings, revisions(settings, with_head=False), prompts=sha256_of(prompts))
        # A scorer that had seen the table's own texts would trust it too much.
        split = len(prompts) - sum(sampling.prompts for sampling in fit.held_out)
        if split < 1:
            raise DDTreeError(f"fit.held_out leaves none of the {len(prompts)} prompts for the table")
        answers = _answers(settings, target, prompts[:split], folder)
        texts = [
            (a.tokens, a.top_tokens[:, :FOLLOWERS], a.top_logp[:, :FOLLOWERS].float().exp()) for a in answers
        ]
        table = NGramTable.unpack(
            NGramTable.count(texts, target.vocab_size, fit.contexts).pack()
        )  # as it will be loaded

        recordings = []
        for held in fit.held_out:
            sampled = settings.changed(sampling=held.sampling | {"max_tokens": fit.max_tokens})
            requests = [Request("fit", ids) for ids in prompts[split : split + held.prompts]]
            recordings.append(record(sampled, requests, LATTICE_WIDTH, models))
            split += held.prompts
        return cls(settings, target.vocab_size, table, recordings)

    def fit(self, table: bool = True, context: bool = True, noise: bool = True) -> AdaptiveHead:
        sources = Sources(
            self.vocab_size, self.table if table else None, context, ENGINE_NOISE if noise else None
        )
        traces = (trace for recording in self.recordings for trace in recording)
        return AdaptiveHead(
            sources, fit_scorer(traces, sources, self.settings.fit.steps, self.settings.fit.seed)
        )


def _answers(settings: FitSettings, target: Target, prompts: list[list[int]], folder: Path) -> list[Answer]:
    if settings.fit.answers is None:
        return regenerate(
            target, prompts, settings.fit.max_tokens, (), settings.recordings.batch_size, folder / "answers"
        )
    shards = sorted(Path(settings.fit.answers).expanduser().glob("*.safetensors"))
    answers = [answer for shard in shards for answer in load_shard(shard)][: len(prompts)]
    if [answer.tokens[: answer.first_anchor + 1].tolist() for answer in answers] != prompts:
        raise DDTreeError(
            f"{settings.fit.answers} does not hold answers to the first {len(prompts)} of these prompts"
        )
    return answers
