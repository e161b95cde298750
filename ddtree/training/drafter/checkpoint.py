"""The state of training, from which a run resumes."""

from collections.abc import Sequence
from pathlib import Path

from torch import nn
from torch.optim import Optimizer

from ddtree.files import damaged, read_checked_tensors, write_tensors

CHECKPOINT_FORMAT = 1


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
