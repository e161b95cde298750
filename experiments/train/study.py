"""`+experiment=train`: collect answers, distil or fine-tune a drafter, export it, and measure it."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import nn
from torch.optim import Adam, Optimizer
from tqdm import tqdm

from ddtree.drafters.borrowed import Borrowed
from ddtree.drafters.config import DraftConfig
from ddtree.drafters.load import load_block_drafter
from ddtree.drafters.weights import DRAFT_HEAD_NAMES
from ddtree.engine.preflight import check_pair
from ddtree.errors import DDTreeError
from ddtree.experiments.harness.store import open_run
from ddtree.experiments.record.models import load_configured_target
from ddtree.files import private_files
from ddtree.hub import locate, revision
from ddtree.target import Target
from ddtree.training.answers import Answer
from ddtree.training.drafter.checkpoint import restore_checkpoint, save_checkpoint
from ddtree.training.drafter.dspark import DSparkDistillation
from ddtree.training.drafter.export import export, export_shortlist, serving_flags
from ddtree.training.drafter.loss import BlockLoss, Distillation
from ddtree.training.drafter.schedule import Schedule
from ddtree.training.drafter.start import new_backbone, starting_point
from ddtree.training.muon import Muon

from .gains import HELD_OUT, Gain, report_gains
from .measure import chain_histograms
from .prompts import Prompts
from .settings import TrainRecord, TrainSection, TrainSettings
from .shards import collect

ADAM_BETAS = (0.9, 0.99)
# Adam moves every weight by about its rate a step, which is too much for the layers that DSpark adds.
DSPARK_RATE_SHARE = 0.25
SHOWN_DEPTHS = 8
DRAFTER_FOLDER = "drafter"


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
    if train.init:
        locate(train.init)  # Fetched later, its public weights would be private in a shared cache.
    with private_files() if settings.has_given_answers else nullcontext():
        config, answers = _train(target, prompts, train, folder)
        if prompts.held_out or prompts.tests:
            report_gains(_measure(target, prompts, answers, train, folder), folder)
    _print_next_steps(settings, config, folder / DRAFTER_FOLDER)


def _train(
    target: Target, prompts: Prompts, train: TrainSection, folder: Path
) -> tuple[DraftConfig, list[Answer]]:
    """Returns the exported drafter's config, and the answer to each of `prompts.requests`."""
    config, weights = starting_point(train, target)
    answers = collect(target, prompts.requests, train, config.taps, folder / "answers")
    learnt = [answers[place] for place in prompts.trained]
    torch.manual_seed(train.seed)
    backbone = new_backbone(config).to(target.device)
    if weights:
        backbone.load_state_dict(weights)
    loss_class = DSparkDistillation if config.markov_rank else Distillation
    loss = loss_class(backbone, target.embed.weight, target.lm_head.matrix, learnt)
    if weights:
        backbone.fc.weight.data /= loss.tap_scale  # The export multiplies it back.
    distil(loss, learnt, train, folder / "checkpoint.safetensors")

    export(loss, target, train.init, folder / DRAFTER_FOLDER)
    if not config.markov_rank:
        export_shortlist(train, loss.softmax.mass, learnt, folder / DRAFTER_FOLDER)
    return config, answers


def _measure(
    target: Target, prompts: Prompts, answers: Sequence[Answer], train: TrainSection, folder: Path
) -> dict[str, Gain]:
    """Both drafters are loaded as a server would load them, each with its own shortlist."""
    names = [str(name) for name in (folder / DRAFTER_FOLDER, train.init) if name]
    drafters = [load_block_drafter(name, Borrowed.of(target), None, 0.0, None) for name in names]
    new = drafters[0]
    sets = {}
    if places := prompts.held_out:
        sets[HELD_OUT] = [prompts.requests[place] for place in places], [answers[place] for place in places]
    for number, (path, requests) in enumerate(prompts.tests.items()):
        sets[path] = requests, collect(target, requests, train, new.taps, folder / f"test-{number}")
    return {
        name: Gain.of(*chain_histograms(target, drafters, *texts), depth=new.depth(new.block_size))
        for name, texts in sets.items()
    }


def _print_next_steps(settings: TrainSettings, config: DraftConfig, drafter: Path) -> None:
    print(f"\nSaved the drafter. Use it with drafter.path={drafter}, or serve it with:")
    for flag in serving_flags(config, drafter):
        print(f"  {flag}")
    if settings.train.init:
        print(
            "An adaptive head suits only the drafter that it was fitted to; fit another with +experiment=fit."
        )
    if settings.has_given_answers:
        print(
            "The answers hold people's text and the drafter may repeat it, so only their owner can read them."
        )


def distil(loss: Distillation, answers: Sequence[Answer], train: TrainSection, checkpoint: Path) -> None:
    """Each step's data and rate follow from its number alone, so a resumed run equals an unbroken one."""
    model = loss.backbone
    schedule = Schedule.of(train, model.config, answers)
    rate_shares = _optimisers(model, train)
    optimisers = list(rate_shares)
    first = restore_checkpoint(checkpoint, model, optimisers) if checkpoint.exists() else 0
    right = torch.zeros(model.config.block_size, device=loss.lm_head.device)
    guessed = torch.zeros_like(right)
    progress = tqdm(range(first, schedule.steps), desc="training", initial=first, total=schedule.steps)
    for step in progress:
        for blocks in _backward_passes(loss, answers, train, schedule, step):
            right[: len(blocks.right)] += blocks.right
            guessed[: len(blocks.guessed)] += blocks.guessed
        if not nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            raise DDTreeError(f"training diverged at step {step}; lower train.learning_rate")
        for optimiser, share in rate_shares.items():
            optimiser.param_groups[0]["lr"] = schedule.learning_rate(step) * share
            optimiser.step()
        model.zero_grad()

        done = step + 1
        if done % train.save_every == 0 or done == schedule.steps:
            save_checkpoint(checkpoint, done, model, optimisers)
            accuracy = (right / guessed.clamp(min=1))[:SHOWN_DEPTHS].tolist()
            progress.write(
                f"step {done}: training accuracy by depth {' '.join(f'{a:.3f}' for a in accuracy)}"
            )
            right.zero_()
            guessed.zero_()


def _optimisers(model: nn.Module, train: TrainSection) -> dict[Optimizer, float]:
    """Each optimiser with its share of the learning rate, in the order that checkpoints number them."""
    body = [p for name, p in model.named_parameters() if not name.startswith(DRAFT_HEAD_NAMES)]
    dspark = [p for name, p in model.named_parameters() if name.startswith(DRAFT_HEAD_NAMES)]
    optimisers: dict[Optimizer, float] = {
        Muon([p for p in body if p.dim() == 2], train.learning_rate, train.weight_decay): 1,
        Adam([p for p in body if p.dim() != 2], betas=ADAM_BETAS): 1,
    }
    if dspark:
        optimisers[Adam(dspark, betas=ADAM_BETAS)] = DSPARK_RATE_SHARE
    return optimisers


def _backward_passes(
    loss: Distillation, answers: Sequence[Answer], train: TrainSection, schedule: Schedule, step: int
) -> list[BlockLoss]:
    """Add up the gradients of one step's answers."""
    generator = torch.Generator().manual_seed(train.seed << 20 | step)
    results = []
    for item in range(step * train.answers_per_step, (step + 1) * train.answers_per_step):
        epoch, place = divmod(item, len(answers))
        order = torch.randperm(len(answers), generator=torch.Generator().manual_seed(train.seed + epoch))
        blocks, rows = schedule.shapes[item % len(schedule.shapes)]
        result = loss(answers[int(order[place])], blocks, rows, generator, train.weighting)
        (result.total / (train.rows_per_answer * train.answers_per_step)).backward()
        results.append(result)
    return results
