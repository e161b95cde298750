"""`+experiment=train`: collect answers, distil or fine-tune a drafter, export it, and measure it."""

from collections.abc import Sequence
from pathlib import Path

import torch

from ddtree.builders.adaptive.privacy import common_tokens
from ddtree.drafters.config import DraftConfig
from ddtree.drafters.load import Borrowed, check_fit, load_block_drafter
from ddtree.drafters.shortlist import SHORTLIST_FILE, save_shortlist
from ddtree.engine.preflight import check_pair
from ddtree.experiments.harness.privacy import why_peoples_text
from ddtree.experiments.harness.schema import as_override
from ddtree.experiments.harness.store import open_run
from ddtree.experiments.record.backend import EngineBackend
from ddtree.experiments.record.mix import conversation_numbers
from ddtree.experiments.record.models import load_configured_target
from ddtree.hub import revision
from ddtree.target import Target
from ddtree.training.answers import Answer
from ddtree.training.drafter.dspark import DSparkDistillation
from ddtree.training.drafter.export import export, extend_shortlist, serving_flags
from ddtree.training.drafter.loop import distil
from ddtree.training.drafter.loss import Distillation
from ddtree.training.drafter.start import new_backbone, read_dflash, with_markov_head

from .gains import HELD_OUT, TrainingGain, chain_histograms, report_gains
from .prompts import Prompts
from .settings import TrainRecord, TrainSection, TrainSettings
from .shards import collect

DRAFTER_FOLDER = "drafter"
Weights = dict[str, torch.Tensor]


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
    config, weights = _starting_point(train, target)
    backend = EngineBackend(target, None, cuda_graphs=settings.target.cuda_graphs, scored_taps=config.taps)
    answers = collect(backend, prompts.requests, train, folder / "answers")
    learnt = [answers[index] for index in prompts.trained]
    allowed = torch.ones(target.vocab_size, dtype=torch.bool)
    if why_peoples_text(settings):
        numbers = conversation_numbers([prompts.requests[index] for index in prompts.trained])
        allowed = common_tokens([answer.tokens for answer in learnt], numbers, target.vocab_size)
    _train(target, config, weights, learnt, train, allowed, folder)
    if prompts.held_out or prompts.tests:
        report_gains(_measure(backend, prompts, answers, train, folder), folder)
    _print_next_steps(settings, config, folder / DRAFTER_FOLDER)


def _starting_point(train: TrainSection, target: Target) -> tuple[DraftConfig, Weights | None]:
    """The config to train, and the backbone's weights for a warm start."""
    config, weights = (
        read_dflash(train.init, target) if train.init else (train.model.config_for(target), None)
    )
    check_fit(config, target.hidden_size, target.vocab_size, len(target.layers))
    if train.markov_head:
        config = with_markov_head(config, train.markov_head, train.markov_rank, is_trained=bool(weights))
    return config, weights


def _train(
    target: Target,
    config: DraftConfig,
    weights: Weights | None,
    learnt: list[Answer],
    train: TrainSection,
    allowed: torch.Tensor,
    folder: Path,
) -> None:
    """`allowed` [vocab] says which tokens the answers may bring into the shortlist."""
    torch.manual_seed(train.seed)
    backbone = new_backbone(config).to(target.device)
    if weights:
        backbone.load_state_dict(weights)
    loss_class = DSparkDistillation if config.markov_rank else Distillation
    loss = loss_class(backbone, target.embed.weight, target.lm_head.matrix, learnt)
    if weights:
        backbone.fc.weight.data /= loss.tap_scale  # The export multiplies it back.
    schedule = train.schedule(config, sum(len(answer.top_tokens) for answer in learnt))
    distil(loss, learnt, schedule, folder / "checkpoint.safetensors")

    export(loss, target, train.init, folder / DRAFTER_FOLDER)
    if config.markov_rank:
        return  # DSpark takes no shortlist.
    if train.shortlist == "auto":
        extend_shortlist(str(train.init), loss.softmax.mass, learnt, allowed, folder / DRAFTER_FOLDER)
    elif train.shortlist and train.shortlist < target.vocab_size:
        likeliest = (loss.softmax.mass.cpu() * allowed).argsort(descending=True, stable=True)
        save_shortlist(folder / DRAFTER_FOLDER / SHORTLIST_FILE, likeliest[: train.shortlist])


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
    for flag in serving_flags(config, drafter):
        print(f"  {flag}")
    if settings.train.init:
        print(
            "An adaptive head suits only the drafter that it was fitted to; fit another with +experiment=fit."
        )
    if why_peoples_text(settings):
        print(
            "The answers hold people's text and the drafter may repeat it, so only their owner can read them."
        )
