"""The answers and recordings that adaptive heads are fitted on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

from pydantic import Field, NonNegativeInt

from ddtree.builders.adaptive import ENGINE_NOISE, AdaptiveHead
from ddtree.builders.adaptive.adapter import Adapter
from ddtree.builders.adaptive.builder import LATTICE_WIDTH
from ddtree.builders.adaptive.proposals import Sources
from ddtree.builders.adaptive.table import FOLLOWERS, CountedText, NGramTable
from ddtree.errors import DDTreeError
from ddtree.experiments.data import Request
from ddtree.experiments.harness.privacy import why_peoples_text
from ddtree.experiments.harness.schema import Count, Section
from ddtree.experiments.harness.settings import SamplingChanges, ServedChain, Settings
from ddtree.experiments.harness.setup import revisions
from ddtree.experiments.harness.store import RUN_FILE, open_run
from ddtree.hub import fingerprint, locate
from ddtree.recordings import Recording
from ddtree.training.answers import Answer, load_shard
from ddtree.training.head.adapter import fit_adapter, is_wanted, kept_if_better, read_embeddings
from ddtree.training.head.scorer import fit_scorer

from .answers import answer_requests, collect_answers, collect_drafts
from .heads import count_table, read_earlier_head
from .mix import PromptMix, conversation_numbers, mix_digest, mix_prompts
from .models import Models, backend_of, check_models, vocab_size
from .recordings import record

TABLE_TEMPERATURE = 0.5  # It leaves a row fewer followers than 1 would, and the trees are as good.


class AdapterSection(Section):
    passes: NonNegativeInt = 0
    stride: Count = 3
    tokens: Count = 32768


class HeldOut(Section):
    prompts: NonNegativeInt
    sampling: SamplingChanges


class FitSection(PromptMix):
    recording: str | None = None
    answers: str | None = None
    contexts: Count
    earlier_head: str | None = None
    held_out: list[HeldOut]
    steps: Count
    temperature: float = Field(default=0.0, ge=0)
    adapter: AdapterSection = AdapterSection()
    shortlist: Count | None = None


class FitSettings(Settings):
    """The keys of `fit`, which `ablation` has too."""

    fit: FitSection
    sweep: ServedChain = ServedChain()


@dataclass(frozen=True)
class Material:
    """What heads are fitted on."""

    settings: FitSettings
    vocab_size: int
    answers: list[Answer]
    table: NGramTable  # counted on `answers`
    adapter: Adapter | None  # fitted on them too
    recordings: list[Recording]  # of other prompts
    conversations: list[int] | None  # of each answer, if these are people's text
    earlier: AdaptiveHead | None  # whose counts the table has too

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
        if start == len(requests):
            raise DDTreeError("there is nothing to fit on; raise fit.held_out")
        if start < 1:
            raise DDTreeError(f"fit.held_out leaves none of the {len(requests)} prompts for the table")
        size = vocab_size(settings)
        earlier = read_earlier_head(fit.earlier_head, size)
        files = revisions(settings, with_head=False) | earlier_head_revision(fit)
        open_run(folder, settings, files, prompts=mix_digest(requests))

        answers = _answers(settings, models, requests[:start], folder)
        conversations = conversation_numbers(requests)[:start] if why_peoples_text(settings) else None
        recordings = []
        for held_out in fit.held_out:
            sampled = settings.changed(sampling=held_out.sampling | {"max_tokens": fit.max_tokens})
            prompts = requests[start : start + held_out.prompts]
            recordings.append(record(sampled, prompts, LATTICE_WIDTH, models))
            start += held_out.prompts
        texts = map(_counted_text, answers)
        table = count_table(texts, conversations, earlier, size, fit.contexts)
        adapter = None
        if is_wanted(fit.adapter.passes, next(chain.from_iterable(recordings)).lattice):
            adapter = _adapter(settings, models, answers, recordings[0].facts.block_size, folder)
            adapter = kept_if_better(adapter, chain.from_iterable(recordings))
        return cls(settings, size, answers, table, adapter, recordings, conversations, earlier)

    def fit(
        self, table: bool = True, context: bool = True, noise: bool = True, adapter: bool = True
    ) -> AdaptiveHead:
        """A head with these ingredients."""
        counted = self.table if table else None
        sources = Sources(self.vocab_size, counted, context, ENGINE_NOISE if noise else None)
        fit = self.settings.fit
        kept = self.adapter if adapter else None
        scorer = fit_scorer(chain.from_iterable(self.recordings), sources, fit.steps, fit.seed, kept)
        head = AdaptiveHead(sources, scorer, kept, from_traffic=self.conversations is not None)
        return head.after(self.earlier)


def _adapter(
    settings: FitSettings, models: Callable[[], Models], answers: list[Answer], block_size: int, folder: Path
) -> Adapter:
    """It is kept in `folder`, so that a run that resumes doesn't fit it again."""
    fit, size = settings.fit, vocab_size(settings)
    file = folder / "heads" / "adapter.head"
    if not file.exists():
        backend = backend_of(settings, models)
        drafts = collect_drafts(backend, block_size, answers, fit.adapter.stride, folder / "drafts")
        embeddings = read_embeddings(locate(settings.target.checkpoint), size)
        fitted = fit_adapter(drafts, embeddings, size, fit.adapter.passes, fit.adapter.tokens, fit.seed)
        from_traffic = why_peoples_text(settings) is not None
        AdaptiveHead(Sources(size), adapter=fitted, from_traffic=from_traffic).save(file)
    adapter = AdaptiveHead.load(file).adapter
    assert adapter is not None
    return adapter


def earlier_head_revision(fit: FitSection) -> dict[str, str]:
    """For run.json, so that a run doesn't resume on another file of the same name."""
    return {"earlier head": fingerprint(Path(fit.earlier_head).expanduser())} if fit.earlier_head else {}


def _counted_text(answer: Answer) -> CountedText:
    chances = (answer.top_logp[:, :FOLLOWERS].float() / TABLE_TEMPERATURE).softmax(-1)
    return answer.tokens, answer.top_tokens[:, :FOLLOWERS], chances


def _answers(
    settings: FitSettings, models: Callable[[], Models], requests: list[Request], folder: Path
) -> list[Answer]:
    fit = settings.fit
    if fit.answers is None:
        draw = partial(answer_requests, max_tokens=fit.max_tokens, temperature=fit.temperature)
        kept = folder / "answers"
        return collect_answers(lambda shard: draw(backend_of(settings, models), shard), requests, kept)
    shards = sorted(Path(fit.answers).expanduser().glob("*.safetensors"))
    answers = [answer for shard in shards for answer in load_shard(shard)][: len(requests)]
    prompts = [answer.tokens[: answer.first_anchor + 1].tolist() for answer in answers]
    if prompts != [request.ids for request in requests]:
        raise DDTreeError(f"{fit.answers} does not hold answers to the first {len(requests)} prompts")
    return answers
