"""`+experiment=train`: collect answers, distil a drafter, and save it in z-lab's layout."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn
from torch.optim import Adam, Optimizer
from tqdm import tqdm

from ddtree.drafters.config import to_zlab
from ddtree.drafters.shortlist import SHORTLIST_FILE, save_shortlist
from ddtree.drafters.weights import DRAFT_HEAD_NAMES
from ddtree.engine.preflight import check_pair
from ddtree.errors import DDTreeError
from ddtree.experiments.harness.answers import Answer, collect_answers
from ddtree.experiments.harness.mix import mix_digest, mix_prompts
from ddtree.experiments.harness.setup import load_configured_target
from ddtree.experiments.harness.store import open_run
from ddtree.files import atomic, write_json
from ddtree.hub import revision

from .checkpoint import restore_checkpoint, save_checkpoint
from .dspark import DSparkDistillation
from .loss import BlockLoss, Distillation
from .muon import Muon
from .settings import TrainRecord, TrainSection, TrainSettings
from .start import new_backbone, starting_point

DRAFTER_FORMAT = 1
ADAM_BETAS = (0.9, 0.99)
# Adam moves every weight by about its rate a step, which is too much for the layers that DSpark adds.
DSPARK_RATE_SHARE = 0.25
WARM_UP_STEPS = 20
DECAY_SHARE = 0.6  # of the steps
SHOWN_DEPTHS = 8


def run(settings: TrainSettings, folder: Path) -> None:
    train = settings.train
    check_pair(settings.target.checkpoint, train.init, settings.target.device, settings.target.dtype)
    requests = mix_prompts(train, "train", settings)
    record = TrainRecord(target=settings.target.path, dtype=settings.target.dtype, train=train)
    revisions = {"target": revision(settings.target.checkpoint)}
    if train.init:
        revisions["initial drafter"] = revision(train.init)
    open_run(folder, record, revisions, prompts=mix_digest(requests))

    target = load_configured_target(settings)
    config, weights = starting_point(train, target)
    answers = collect_answers(
        target, requests, train.max_tokens, config.taps, train.generation_batch, folder / "answers"
    )
    torch.manual_seed(train.seed)
    backbone = new_backbone(config).to(target.device)
    if weights:
        backbone.load_state_dict(weights)
    loss_class = DSparkDistillation if config.markov_rank else Distillation
    loss = loss_class(backbone, target.embed.weight, target.lm_head.matrix, answers)
    if weights:
        backbone.fc.weight.data /= loss.tap_scale  # The export multiplies it back.
    distil(loss, answers, train, folder / "checkpoint.safetensors")

    drafter_folder = folder / "drafter"
    export(loss, len(target.layers), drafter_folder)
    if train.shortlist and train.shortlist < target.vocab_size and not config.markov_rank:
        save_shortlist(drafter_folder / SHORTLIST_FILE, loss.softmax.mass.topk(train.shortlist).indices)
    print(f"Saved the drafter. Use it with drafter.path={drafter_folder}")


def distil(loss: Distillation, answers: Sequence[Answer], train: TrainSection, checkpoint: Path) -> None:
    """Each step's data and rate follow from its number alone, so a resumed run equals an unbroken one."""
    model = loss.backbone
    rate_shares = _optimisers(model, train)
    optimisers = list(rate_shares)
    first = restore_checkpoint(checkpoint, model, optimisers) if checkpoint.exists() else 0
    right = torch.zeros(model.config.block_size, device=loss.lm_head.device)
    guessed = torch.zeros_like(right)
    progress = tqdm(range(first, train.steps), desc="training", initial=first, total=train.steps)
    for step in progress:
        for blocks in _backward_passes(loss, answers, train, step):
            right[: len(blocks.right)] += blocks.right
            guessed[: len(blocks.guessed)] += blocks.guessed
        if not nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            raise DDTreeError(f"training diverged at step {step}; lower train.learning_rate")
        for optimiser, share in rate_shares.items():
            optimiser.param_groups[0]["lr"] = _learning_rate(train, step) * share
            optimiser.step()
        model.zero_grad()

        done = step + 1
        if done % train.save_every == 0 or done == train.steps:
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
    loss: Distillation, answers: Sequence[Answer], train: TrainSection, step: int
) -> list[BlockLoss]:
    """Add up the gradients of one step's answers."""
    generator = torch.Generator().manual_seed(train.seed << 20 | step)
    results = []
    for item in range(step * train.answers_per_step, (step + 1) * train.answers_per_step):
        epoch, place = divmod(item, len(answers))
        order = torch.randperm(len(answers), generator=torch.Generator().manual_seed(train.seed + epoch))
        rows = min(train.block_mix[item % len(train.block_mix)], loss.backbone.config.block_size)
        blocks = max(train.rows_per_answer // rows, 1)
        result = loss(answers[int(order[place])], blocks, rows, generator)
        (result.total / (train.rows_per_answer * train.answers_per_step)).backward()
        results.append(result)
    return results


def _learning_rate(train: TrainSection, step: int) -> float:
    """A short warm-up, a plateau, and a linear decay."""
    warm_up = (step + 1) / WARM_UP_STEPS
    decay = (train.steps - step) / (DECAY_SHARE * train.steps)
    return train.learning_rate * min(warm_up, 1, decay)


def export(loss: Distillation, target_layers: int, folder: Path) -> None:
    tensors = dict(loss.backbone.state_dict())
    tensors["fc.weight"] = tensors["fc.weight"] * loss.tap_scale
    tensors = {name: tensor.bfloat16().cpu() for name, tensor in tensors.items()}
    with atomic(folder / "model.safetensors") as partial:
        save_file(tensors, partial, metadata={"format": "pt"})
    config = to_zlab(loss.backbone.config, target_layers)
    write_json(folder / "config.json", config | {"ddtree_format": DRAFTER_FORMAT})
