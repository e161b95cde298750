"""Training data: the target's greedy answers, with its taps and its top predictions, in shards on disk."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm

from ddtree.engine import Engine, Output
from ddtree.errors import DDTreeError
from ddtree.experiments.data import read_examples
from ddtree.files import atomic, check_format
from ddtree.prompts import encode
from ddtree.sampling import SamplingParams
from ddtree.target import Target

SHARD_FORMAT = 1
SHARD_PROMPTS = 128
TOP_TOKENS = 32


@dataclass(frozen=True)
class Answer:
    """A text of S tokens, whose last n are the target's."""

    tokens: Tensor  # [S]
    taps: Tensor  # [S - 1, taps x hidden] bfloat16
    top_tokens: Tensor  # [n, TOP_TOKENS]: the target's best guesses for each of its tokens
    top_logp: Tensor  # [n, TOP_TOKENS]

    @property
    def first_anchor(self) -> int:
        return len(self.tokens) - len(self.top_tokens) - 1


def mix_prompts(train: DictConfig, tokenizer: Any, data: DictConfig) -> list[list[int]]:
    """Shuffle each source, and interleave them in proportion to their weights until one runs out."""
    mixed = []
    for order, source in enumerate(train.sources):
        examples = read_examples(Path(source.path), data.field, data.chat)
        random.Random(train.seed).shuffle(examples)
        mixed += [((rank + 0.5) / source.weight, order, example) for rank, example in enumerate(examples)]
    prompts: list[list[int]] = []
    for *_, example in sorted(mixed, key=lambda row: row[:2]):
        ids = encode(example.prompt, tokenizer, **data.chat_template_kwargs)
        if len(ids) <= train.max_prompt_tokens:
            prompts.append(ids)
        if len(prompts) == train.prompts:
            break
    if not prompts:
        raise DDTreeError(f"train.sources hold no prompt of at most {train.max_prompt_tokens} tokens")
    return prompts


def regenerate(
    engine: Engine, prompts: list[list[int]], max_tokens: int, taps: tuple[int, ...], folder: Path
) -> list[Answer]:
    """Answer every prompt, skipping the shards that `folder` already holds."""
    answers = []
    for start in tqdm(range(0, len(prompts), SHARD_PROMPTS), desc="answers", unit="shard"):
        file = folder / f"{start // SHARD_PROMPTS:05d}.safetensors"
        if not file.exists():
            params, outputs = SamplingParams(max_tokens=max_tokens, temperature=0), []
            # A batch pays for its longest text, so prompts of like length go together.
            shard = sorted(prompts[start : start + SHARD_PROMPTS], key=len)
            for first in range(0, len(shard), engine.batch_size):
                outputs += engine.generate(shard[first : first + engine.batch_size], params)
            _save([_annotate(engine.target, output, taps) for output in outputs], file)
        answers += load_shard(file)
    return answers


@torch.inference_mode()
def _annotate(target: Target, output: Output, taps: tuple[int, ...]) -> Answer:
    tokens = torch.tensor(output.prompt_token_ids + output.token_ids)
    hidden, tapped = target.read(tokens[:-1].to(target.device), taps)
    logp = target.head(hidden[-len(output.token_ids) :]).float().log_softmax(-1)
    top = logp.topk(min(TOP_TOKENS, target.vocab_size))
    return Answer(tokens.int(), tapped.bfloat16().cpu(), top.indices.int().cpu(), top.values.half().cpu())


def _save(answers: Sequence[Answer], file: Path) -> None:
    tensors = {name: torch.cat([getattr(a, name) for a in answers]) for name in vars(answers[0])}
    tensors["lengths"] = torch.tensor([len(a.tokens) for a in answers])
    tensors["prompt_lengths"] = torch.tensor([a.first_anchor + 1 for a in answers])
    with atomic(file) as partial:
        save_file(tensors, partial, metadata={"format": str(SHARD_FORMAT)})


def load_shard(file: Path) -> list[Answer]:
    """The tensors are memory-mapped, so the data may be larger than memory."""
    with safe_open(file, "pt") as shard:
        check_format(file, shard.metadata().get("format"), SHARD_FORMAT)
        lengths = shard.get_tensor("lengths")
        new = lengths - shard.get_tensor("prompt_lengths")
        sizes = {"tokens": lengths, "taps": lengths - 1, "top_tokens": new, "top_logp": new}
        columns = [shard.get_tensor(name).split(size.tolist()) for name, size in sizes.items()]
    return [Answer(*row) for row in zip(*columns, strict=True)]
