"""`+experiment=train`: regenerate answers, distil a drafter, and save it in z-lab's layout."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from tqdm import tqdm

from ddtree.drafters.config import to_zlab
from ddtree.drafters.shortlist import SHORTLIST_FILE, save_shortlist
from ddtree.drafters.weights import HEAD_NAMES
from ddtree.engine.preflight import check_pair
from ddtree.errors import DDTreeError
from ddtree.experiments.harness.answers import Answer, mix_prompts, regenerate
from ddtree.experiments.harness.store import open_run
from ddtree.files import atomic, check_format, sha256_of, write_json
from ddtree.hub import revision
from ddtree.prompts import load_tokenizer
from ddtree.target import load_target

from .dspark import DSparkDistillation
from .loss import Distillation
from .muon import Muon
from .settings import TrainRecord, TrainSection, TrainSettings
from .start import new_backbone, starting_point

CHECKPOINT_FORMAT = 1
DRAFTER_FORMAT = 1
HEAD_RATE = 0.25  # of the learning rate: Adam moves every weight of a head by about that much a step


def run(settings: TrainSettings, folder: Path) -> None:
    train, tokenizer = settings.train, load_tokenizer(settings.target.checkpoint)
    if not train.sources:
        raise DDTreeError("name the training prompts: 'train.sources=[{path:FILE,weight:1}]'")
    prompts = mix_prompts(train, tokenizer, settings.data)
    record = TrainRecord(target=settings.target.path, dtype=settings.target.dtype, train=train)
    open_run(folder, record, {"target": revision(settings.target.checkpoint)}, prompts=sha256_of(prompts))

    check_pair(settings.target.checkpoint, train.init, settings.target.device, settings.target.dtype)
    target = load_target(
        settings.target.checkpoint, settings.target.device, settings.target.dtype, settings.target.kernels
    )
    config, weights = starting_point(train, target)
    answers = regenerate(
        target, prompts, train.max_tokens, config.taps, train.generation_batch, folder / "answers"
    )
    torch.manual_seed(train.seed)
    backbone = new_backbone(config).to(target.device)
    if weights:
        backbone.load_state_dict(weights)
    kind = DSparkDistillation if config.markov_rank else Distillation
    loss = kind(backbone, target.embed.weight, target.head.matrix, answers)
    if weights:
        backbone.fc.weight.data /= loss.tap_scale  # export multiplies it back
    fit(loss, answers, train, folder / "checkpoint.safetensors")
    export(loss, len(target.layers), folder / "drafter")
    if train.shortlist and train.shortlist < target.vocab_size and not config.markov_rank:
        save_shortlist(folder / "drafter" / SHORTLIST_FILE, loss.shortlist.mass.topk(train.shortlist).indices)
    print(f"Saved the drafter. Use it with drafter.path={folder / 'drafter'}")


def fit(loss: Distillation, answers: Sequence[Answer], train: TrainSection, checkpoint: Path) -> None:
    """Each step's data and rate follow from its number alone, so a resumed run equals an unbroken one."""
    model = loss.backbone
    body = [p for name, p in model.named_parameters() if not name.startswith(HEAD_NAMES)]
    optimisers = [
        Muon([p for p in body if p.dim() == 2], train.learning_rate, train.weight_decay),
        torch.optim.Adam([p for p in body if p.dim() != 2], betas=(0.9, 0.99)),
    ]
    if heads := [p for name, p in model.named_parameters() if name.startswith(HEAD_NAMES)]:
        optimisers.append(torch.optim.Adam(heads, betas=(0.9, 0.99)))
    first = _restore(checkpoint, model, optimisers) if checkpoint.exists() else 0
    right, guessed = torch.zeros(2, model.config.block_size, device=loss.head.device)
    progress = tqdm(range(first, train.steps), desc="training", initial=first, total=train.steps)
    for step in progress:
        generator = torch.Generator().manual_seed(train.seed << 20 | step)
        for item in range(step * train.answers_per_step, (step + 1) * train.answers_per_step):
            epoch, place = divmod(item, len(answers))
            order = torch.randperm(len(answers), generator=torch.Generator().manual_seed(train.seed + epoch))
            rows = min(train.block_mix[item % len(train.block_mix)], model.config.block_size)
            total, hits, tries = loss(
                answers[int(order[place])], max(train.rows_per_answer // rows, 1), rows, generator
            )
            (total / (train.rows_per_answer * train.answers_per_step)).backward()
            right[: len(hits)] += hits
            guessed[: len(tries)] += tries
        if not nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            raise DDTreeError(f"training diverged at step {step}; lower train.learning_rate")
        # A short warm-up, a plateau, and a linear decay over the last 60%.
        rate = train.learning_rate * min((step + 1) / 20, 1, (train.steps - step) / (0.6 * train.steps))
        for optimiser, share in zip(optimisers, (1, 1, HEAD_RATE), strict=False):
            optimiser.param_groups[0]["lr"] = rate * share
            optimiser.step()
        model.zero_grad()
        if (step + 1) % train.save_every == 0 or step + 1 == train.steps:
            _save(checkpoint, step + 1, model, optimisers)
            accuracy = " ".join(f"{share:.3f}" for share in (right / guessed.clamp(min=1))[:8].tolist())
            progress.write(f"step {step + 1}: training accuracy by depth {accuracy}")
            right, guessed = torch.zeros_like(right), torch.zeros_like(guessed)


def _save(file: Path, step: int, model: nn.Module, optimisers: Sequence[torch.optim.Optimizer]) -> None:
    tensors = {f"model/{name}": tensor for name, tensor in model.state_dict().items()}
    for number, optimiser in enumerate(optimisers):
        for index, state in optimiser.state_dict()["state"].items():
            tensors |= {f"{number}/{index}/{name}": tensor for name, tensor in state.items()}
    with atomic(file) as partial:
        save_file(tensors, partial, metadata={"format": str(CHECKPOINT_FORMAT), "step": str(step)})


def _restore(file: Path, model: nn.Module, optimisers: Sequence[torch.optim.Optimizer]) -> int:
    with safe_open(file, "pt") as opened:
        metadata = opened.metadata()
    check_format(file, metadata.get("format"), CHECKPOINT_FORMAT)
    weights, states = {}, [optimiser.state_dict() for optimiser in optimisers]
    for key, tensor in load_file(file).items():
        owner, *path = key.split("/")
        if owner == "model":
            weights[path[0]] = tensor
        else:
            states[int(owner)]["state"].setdefault(int(path[0]), {})[path[1]] = tensor.clone()
    model.load_state_dict(weights)
    for optimiser, state in zip(optimisers, states, strict=True):
        optimiser.load_state_dict(state)
    return int(metadata["step"])


def export(loss: Distillation, target_layers: int, folder: Path) -> None:
    tensors = dict(loss.backbone.state_dict())
    tensors["fc.weight"] = tensors["fc.weight"] * loss.tap_scale
    with atomic(folder / "model.safetensors") as partial:
        save_file(
            {name: t.bfloat16().cpu() for name, t in tensors.items()}, partial, metadata={"format": "pt"}
        )
    config = to_zlab(loss.backbone.config, target_layers)
    write_json(folder / "config.json", config | {"ddtree_format": DRAFTER_FORMAT})
