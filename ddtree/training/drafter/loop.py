"""The training loop of a drafter, its schedule, and the checkpoint that it resumes from."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.optim import Adam, Optimizer
from tqdm import tqdm

from ddtree.drafters.weights import DRAFT_HEAD_NAMES
from ddtree.errors import DDTreeError
from ddtree.files import damaged, read_checked_tensors, write_tensors

from ..answers import Answer
from ..muon import Muon
from .loss import BlockLoss, Distillation, Weighting

WARM_UP_STEPS = 20
DECAY_SHARE = 0.6  # of the steps
ADAM_BETAS = (0.9, 0.99)
# Adam moves every weight by about its rate a step, which is too much for the layers that DSpark adds.
DSPARK_RATE_SHARE = 0.25
SHOWN_DEPTHS = 8
CHECKPOINT_FORMAT = 1


@dataclass(frozen=True)
class Schedule:
    steps: int
    shapes: list[tuple[int, int]]  # the blocks and their rows for each answer, in turn
    peak_rate: float
    weight_decay: float
    answers_per_step: int
    rows_per_answer: int
    weighting: Weighting
    save_every: int
    seed: int

    def learning_rate(self, step: int) -> float:
        """A short warm-up, a plateau, and a linear decay."""
        warm_up = (step + 1) / WARM_UP_STEPS
        decay = (self.steps - step) / (DECAY_SHARE * self.steps)
        return self.peak_rate * min(warm_up, 1, decay)


def distil(loss: Distillation, answers: Sequence[Answer], schedule: Schedule, checkpoint: Path) -> None:
    """Train the loss's backbone, resuming from `checkpoint` if that exists.

    Each step's data and rate follow from its number alone, so a resumed run equals an unbroken one.
    """
    model = loss.backbone
    rate_shares = _optimisers(model, schedule)
    optimisers = list(rate_shares)
    first = restore_checkpoint(checkpoint, model, optimisers) if checkpoint.exists() else 0
    right = torch.zeros(model.config.block_size, device=loss.lm_head.device)
    guessed = torch.zeros_like(right)
    progress = tqdm(range(first, schedule.steps), desc="training", initial=first, total=schedule.steps)
    for step in progress:
        for blocks in _backward_passes(loss, answers, schedule, step):
            right[: len(blocks.right)] += blocks.right
            guessed[: len(blocks.guessed)] += blocks.guessed
        if not nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            raise DDTreeError(f"training diverged at step {step}; lower train.learning_rate")
        for optimiser, share in rate_shares.items():
            optimiser.param_groups[0]["lr"] = schedule.learning_rate(step) * share
            optimiser.step()
        model.zero_grad()

        done = step + 1
        if done % schedule.save_every == 0 or done == schedule.steps:
            save_checkpoint(checkpoint, done, model, optimisers)
            accuracy = (right / guessed.clamp(min=1))[:SHOWN_DEPTHS].tolist()
            shown = " ".join(f"{share:.3f}" for share in accuracy)
            progress.write(f"step {done}: training accuracy by depth {shown}")
            right.zero_()
            guessed.zero_()


def _optimisers(model: nn.Module, schedule: Schedule) -> dict[Optimizer, float]:
    """Each optimiser with its share of the learning rate, in the order that checkpoints number them."""
    body = [p for name, p in model.named_parameters() if not name.startswith(DRAFT_HEAD_NAMES)]
    dspark = [p for name, p in model.named_parameters() if name.startswith(DRAFT_HEAD_NAMES)]
    optimisers: dict[Optimizer, float] = {
        Muon([p for p in body if p.dim() == 2], schedule.peak_rate, schedule.weight_decay): 1,
        Adam([p for p in body if p.dim() != 2], betas=ADAM_BETAS): 1,
    }
    if dspark:
        optimisers[Adam(dspark, betas=ADAM_BETAS)] = DSPARK_RATE_SHARE
    return optimisers


def _backward_passes(
    loss: Distillation, answers: Sequence[Answer], schedule: Schedule, step: int
) -> list[BlockLoss]:
    """Add up the gradients of one step's answers."""
    generator = torch.Generator().manual_seed(schedule.seed << 20 | step)
    results = []
    for item in range(step * schedule.answers_per_step, (step + 1) * schedule.answers_per_step):
        epoch, turn = divmod(item, len(answers))
        order = torch.randperm(len(answers), generator=torch.Generator().manual_seed(schedule.seed + epoch))
        blocks, rows = schedule.shapes[item % len(schedule.shapes)]
        result = loss(answers[int(order[turn])], blocks, rows, generator, schedule.weighting)
        (result.total / (schedule.rows_per_answer * schedule.answers_per_step)).backward()
        results.append(result)
    return results


def save_checkpoint(file: Path, step: int, model: nn.Module, optimisers: Sequence[Optimizer]) -> None:
    """Tensors are named model/NAME, or OPTIMISER/PARAMETER/NAME with the first two as numbers."""
    tensors = {f"model/{name}": tensor for name, tensor in model.state_dict().items()}
    for number, optimiser in enumerate(optimisers):
        for index, state in optimiser.state_dict()["state"].items():
            tensors |= {f"{number}/{index}/{name}": tensor for name, tensor in state.items()}
    write_tensors(file, tensors, CHECKPOINT_FORMAT, step=step)


def restore_checkpoint(file: Path, model: nn.Module, optimisers: Sequence[Optimizer]) -> int:
    """Returns the number of steps that were done."""
    tensors, notes = read_checked_tensors(file, CHECKPOINT_FORMAT)
    weights = {}
    states = [optimiser.state_dict() for optimiser in optimisers]
    try:
        for key, tensor in tensors.items():
            owner, *path = key.split("/")
            if owner == "model":
                weights[path[0]] = tensor
            else:
                index, name = path
                states[int(owner)]["state"].setdefault(int(index), {})[name] = tensor.clone()
        model.load_state_dict(weights)
        step = int(notes["step"])
    except (LookupError, ValueError, RuntimeError):
        raise damaged(file, "it doesn't hold this drafter's tensors and a step") from None
    for optimiser, state in zip(optimisers, states, strict=True):
        optimiser.load_state_dict(state)
    return step
