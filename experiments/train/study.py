"""`+experiment=train`: collect answers, distil or fine-tune a drafter, export it, and measure it."""

from collections.abc import Sequence
from pathlib import Path

import torch

from ddtree.builders.adaptive.privacy import common_tokens
from ddtree.drafters.config import DraftConfig
from ddtree.drafters.load import Borrowed, check_fit, load_block_drafter
from ddtree.drafters.shortlist import SHORTLIST_FILE, read_shortlist, save_shortlist
from ddtree.engine.preflight import check_pair
from ddtree.experiments.harness.privacy import why_peoples_text
from ddtree.experiments.harness.schema import as_override
from ddtree.experiments.harness.store import open_run
from ddtree.experiments.record.backend import EngineBackend
from ddtree.experiments.record.mix import conversation_numbers
from ddtree.experiments.record.models import load_configured_target
from ddtree.hub import CONFIG_FILES, locate, revision
from ddtree.serving.flags import chain_config, speculative_config, speculative_flag
from ddtree.training.answers import Answer
from ddtree.training.drafter.loop import distil
from ddtree.training.drafter.weights import export, read_dflash, starting_loss, with_markov_head

from .gains import HELD_OUT, TrainingGain, chain_histograms, report_gains
from .prompts import Prompts, collect
from .settings import TrainRecord, TrainSection, TrainSettings

DRAFTER_FOLDER = "drafter"
LEAST_MASS = 0.1  # A token joins a shortlist if the target expects it this many times in the new answers.


def run(settings: TrainSettings, folder: Path) -> None:
    train = settings.train
    check_pair(settings.target.checkpoint, train.init, settings.target.device, settings.target.dtype)
    prompts = Prompts.read(settings)
    record = TrainRecord(target=settings.target.path, dtype=settings.target.dtype, train=train)
    revisions = {"target": revision(settings.target.checkpoint)}
    if train.init:
        revisions["initial drafter"] = revision(train.init)
    open_run(folder, record, revisions, prompts=prompts.digest)

    target = load_configured_target(settings)
    config, weights = read_dflash(train.init, target) if train.init else (train.model.config_for(target), {})
    check_fit(config, target.hidden_size, target.vocab_size, len(target.layers))
    if train.markov_head:
        config = with_markov_head(config, train.markov_head, train.markov_rank, is_trained=bool(weights))
    backend = EngineBackend(target, None, cuda_graphs=settings.target.cuda_graphs, scored_taps=config.taps)
    answers = collect(backend, prompts.requests, train, folder / "answers")
    learnt = [answers[index] for index in prompts.trained]

    torch.manual_seed(train.seed)
    loss = starting_loss(config, weights, target, learnt)
    schedule = train.schedule(config, sum(len(answer.top_tokens) for answer in learnt))
    distil(loss, learnt, schedule, folder / "checkpoint.safetensors")
    export(loss, target, train.init, folder / DRAFTER_FOLDER)
    if not config.markov_rank:  # DSpark takes no shortlist.
        _write_shortlist(settings, prompts, learnt, loss.softmax.mass, folder / DRAFTER_FOLDER)
    if prompts.held_out or prompts.tests:
        report_gains(_measure(backend, prompts, answers, train, folder), folder)
    _print_next_steps(settings, config, folder / DRAFTER_FOLDER)


def _write_shortlist(
    settings: TrainSettings, prompts: Prompts, learnt: Sequence[Answer], mass: torch.Tensor, folder: Path
) -> None:
    """`mass` [vocab] counts how often the target expects each token in the answers."""
    train = settings.train
    texts = [answer.tokens.long() for answer in learnt]
    allowed = torch.ones(len(mass), dtype=torch.bool)
    if why_peoples_text(settings):
        numbers = conversation_numbers([prompts.requests[index] for index in prompts.trained])
        allowed = common_tokens(texts, numbers, len(mass))
    if train.shortlist == "auto":
        file = locate(str(train.init), CONFIG_FILES) / SHORTLIST_FILE
        if not file.exists():
            return  # It drafted every token, and still does.
        old = read_shortlist(file, len(mass))
        new = torch.cat([(mass >= LEAST_MASS).nonzero()[:, 0], *texts])  # Answers quote their prompts.
        token_ids = torch.cat([old, new[allowed[new]]]).unique()
        save_shortlist(folder / SHORTLIST_FILE, token_ids)
        print(f"The shortlist keeps its {len(old):,} tokens, and gains {len(token_ids) - len(old):,}.")
    elif train.shortlist and train.shortlist < len(mass):
        likeliest = (mass * allowed).argsort(descending=True, stable=True)
        save_shortlist(folder / SHORTLIST_FILE, likeliest[: train.shortlist])


def _measure(
    backend: EngineBackend, prompts: Prompts, answers: Sequence[Answer], train: TrainSection, folder: Path
) -> dict[str, TrainingGain]:
    """The gain on each set. Both drafters are loaded as a server would, each with its own shortlist."""
    target = backend.target
    names = [str(name) for name in (folder / DRAFTER_FOLDER, train.init) if name]
    drafters = [load_block_drafter(name, Borrowed.of(target), None, 0.0, None) for name in names]
    depth = drafters[0].depth(drafters[0].block_size)
    sets = {}
    if held_out := prompts.held_out:
        sets[HELD_OUT] = [prompts.requests[i] for i in held_out], [answers[i] for i in held_out]
    for number, (path, requests) in enumerate(prompts.tests.items()):
        sets[path] = requests, collect(backend, requests, train, folder / f"test-{number}")
    return {
        name: TrainingGain.of(*(chain_histograms(target, each, *texts) for each in drafters), depth=depth)
        for name, texts in sets.items()
    }


def _print_next_steps(settings: TrainSettings, config: DraftConfig, drafter: Path) -> None:
    print(f"\nSaved the drafter. Use it with {as_override('drafter.path', drafter)}, or serve it with:")
    print(f"  {speculative_flag(speculative_config(str(drafter)))}")
    if config.family == "DFlash":  # vLLM's own chain takes it too.
        depth = config.block_size - (not config.anchor_first)
        print(f"  {speculative_flag(chain_config(str(drafter), None, depth, 'dflash'))}")
    if settings.train.init:
        print(
            "An adaptive head suits only the drafter that it was fitted to; fit another with +experiment=fit."
        )
    if why_peoples_text(settings):
        print(
            "The answers hold people's text and the drafter may repeat it, so only their owner can read them."
        )
