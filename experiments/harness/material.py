"""The answers and recordings that adaptive heads are fitted on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import Field, NonNegativeInt

from ddtree.analysis.recordings import Recording
from ddtree.builders.adaptive import ENGINE_NOISE, AdaptiveHead
from ddtree.builders.adaptive.builder import LATTICE_WIDTH
from ddtree.builders.adaptive.proposals import Sources
from ddtree.builders.adaptive.table import FOLLOWERS, NGramTable
from ddtree.errors import DDTreeError
from ddtree.experiments.data import Request

from .answers import Answer, collect_answers, in_shards, load_shard
from .mix import PromptMix, mix_digest, mix_prompts
from .presets import check_models
from .recordings import record
from .schema import Count, Section
from .scorer import fit_scorer
from .settings import SamplingChanges, Settings
from .setup import Models, revisions, vocab_size
from .store import RUN_FILE, open_run
from .vllm_backend import VllmBackend


class HeldOut(Section):
    prompts: NonNegativeInt
    sampling: SamplingChanges


class FitSection(PromptMix):
    prompts: Count = 384
    recording: str | None = None
    answers: str | None = None
    contexts: Count = 150_000
    held_out: list[HeldOut] = Field(
        default=[
            HeldOut(prompts=64, sampling={"temperature": 0.0, "top_p": 1.0, "top_k": 0}),
            HeldOut(prompts=32, sampling={"temperature": 1.0, "top_p": 1.0, "top_k": 0}),
            HeldOut(prompts=32, sampling={"temperature": 0.6, "top_p": 0.95, "top_k": 20}),
        ]
    )
    steps: Count = 2000
    shortlist: Count | None = 64_000


class FitSettings(Settings):
    """These keys are the harness's, because both `fit` and `ablation` fit heads."""

    fit: FitSection = FitSection()


@dataclass(frozen=True)
class Material:
    """What heads are fitted on."""

    settings: FitSettings
    vocab_size: int
    answers: list[Answer]
    table: NGramTable  # counted on `answers`
    recordings: list[Recording]  # of other prompts

    @classmethod
    def gather(cls, settings: FitSettings, folder: Path, models: Callable[[], Models]) -> "Material":
        fit = settings.fit
        settings.needed_drafter()
        if fit.recording is not None:
            raise DDTreeError(f"{settings.study} takes no fit.recording; name its prompts in fit.sources")
        if not (folder / RUN_FILE).exists():
            check_models(settings)  # This takes a moment, and fetching data sets can take minutes.
        requests = mix_prompts(fit, "fit", settings)
        # A scorer that had seen the table's own texts would trust it too much.
        start = len(requests) - sum(held_out.prompts for held_out in fit.held_out)
        if start < 1:
            raise DDTreeError(f"fit.held_out leaves none of the {len(requests)} prompts for the table")
        open_run(folder, settings, revisions(settings, with_head=False), prompts=mix_digest(requests))

        answers = _answers(settings, models, requests[:start], folder)
        recordings = []
        for held_out in fit.held_out:
            sampled = settings.changed(sampling=held_out.sampling | {"max_tokens": fit.max_tokens})
            recordings.append(
                record(sampled, requests[start : start + held_out.prompts], LATTICE_WIDTH, models)
            )
            start += held_out.prompts
        table = _count_table(answers, vocab_size(settings), fit.contexts)
        return cls(settings, vocab_size(settings), answers, table, recordings)

    def fit(self, table: bool = True, context: bool = True, noise: bool = True) -> AdaptiveHead:
        """A head with these sources of proposals beside the drafter."""
        sources = Sources(
            self.vocab_size, self.table if table else None, context, ENGINE_NOISE if noise else None
        )
        traces = (trace for recording in self.recordings for trace in recording)
        scorer = fit_scorer(traces, sources, self.settings.fit.steps, self.settings.fit.seed)
        return AdaptiveHead(sources, scorer)


def _count_table(answers: Sequence[Answer], vocab_size: int, contexts: int) -> NGramTable:
    texts = [
        (answer.tokens, answer.top_tokens[:, :FOLLOWERS], answer.top_logp[:, :FOLLOWERS].float().exp())
        for answer in answers
    ]
    # Packing rounds the table, and the scorer must see it as it will be loaded.
    return NGramTable.unpack(NGramTable.count(texts, vocab_size, contexts).pack())


def _answers(
    settings: FitSettings, models: Callable[[], Models], requests: list[Request], folder: Path
) -> list[Answer]:
    fit = settings.fit
    if fit.answers is None and settings.target.backend == "vllm":
        backend = VllmBackend(settings)
        return in_shards(lambda shard: backend.answers(shard, fit.max_tokens), requests, folder / "answers")
    if fit.answers is None:
        batch_size = settings.recordings.batch_size
        return collect_answers(models().target, requests, fit.max_tokens, (), batch_size, folder / "answers")
    shards = sorted(Path(fit.answers).expanduser().glob("*.safetensors"))
    answers = [answer for shard in shards for answer in load_shard(shard)][: len(requests)]
    prompts = [answer.tokens[: answer.first_anchor + 1].tolist() for answer in answers]
    if prompts != [request.ids for request in requests]:
        raise DDTreeError(
            f"{fit.answers} does not hold answers to the first {len(requests)} of these prompts"
        )
    return answers
