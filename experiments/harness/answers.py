"""Training data: the target's greedy answers, with its taps and its top predictions, in shards on disk."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import Field
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm

from ddtree.errors import DDTreeError
from ddtree.experiments.data import DataSettings, read_examples
from ddtree.files import atomic, check_format
from ddtree.prompts import encode
from ddtree.target import Target
from ddtree.tree import Tree

from .schema import Count, Section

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


class Source(Section):
    path: str
    weight: float = Field(gt=0)


class PromptMix(Section):
    """The keys that choose what a drafter or an adaptive head learns from."""

    sources: list[Source] = Field([])
    prompts: Count
    max_prompt_tokens: Count = 192
    max_tokens: Count = 256
    seed: int = 0


def mix_prompts(train: PromptMix, tokenizer: Any, data: DataSettings) -> list[list[int]]:
    """Shuffle each source, and interleave them in proportion to their weights for as long as each lasts."""
    mixed = []
    for order, source in enumerate(train.sources):
        examples = read_examples(Path(source.path).expanduser(), data.field, data.chat)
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
    target: Target,
    prompts: list[list[int]],
    max_tokens: int,
    taps: tuple[int, ...],
    batch_size: int,
    folder: Path,
) -> list[Answer]:
    """Answer every prompt, in order, skipping the shards that `folder` already holds."""
    answers = []
    for start in tqdm(range(0, len(prompts), SHARD_PROMPTS), desc="answers", unit="shard"):
        file = folder / f"{start // SHARD_PROMPTS:05d}.safetensors"
        if not file.exists():
            shard, done = prompts[start : start + SHARD_PROMPTS], dict[int, Answer]()
            # A batch pays for its longest text, so prompts of like length go together.
            order = sorted(range(len(shard)), key=lambda index: len(shard[index]))
            for first in range(0, len(order), batch_size):
                batch = order[first : first + batch_size]
                done.update(
                    zip(batch, answer(target, [shard[i] for i in batch], max_tokens, taps), strict=True)
                )
            _save([done[index] for index in range(len(shard))], file)
        answers += load_shard(file)
    return answers


@torch.inference_mode()
def answer(target: Target, prompts: list[list[int]], max_tokens: int, taps: tuple[int, ...]) -> list[Answer]:
    """Decode greedily. Unlike an engine, this keeps the taps, which saves a second pass over every text."""
    cache = target.new_cache(len(prompts), max(map(len, prompts)) + max_tokens)
    texts, device = [list(ids) for ids in prompts], target.device
    tapped: list[list[Tensor]] = [[] for _ in prompts]
    tops: list[list[tuple[Tensor, Tensor]]] = [[] for _ in prompts]
    for slot, ids in enumerate(prompts):
        if len(ids) > 1:
            read = target.prefill(torch.tensor([ids[:-1]], device=device), cache.slot(slot), 0, taps)
            tapped[slot].append(read.taps[0].bfloat16().cpu())

    running = list(range(len(prompts)))  # the text in each slot
    while running:
        tree = Tree.chain(torch.tensor([texts[i][-1:] for i in running], device=device))
        context = torch.tensor([len(texts[i]) - 1 for i in running], device=device)
        verified = target.verify(tree, cache.first(len(running)), context, int(context.max()), taps)
        target.commit(verified, tree.depth, torch.ones_like(context), in_place=True)
        top = target.head(verified.hidden).float().log_softmax(-1).topk(min(TOP_TOKENS, target.vocab_size))
        taps_now, tokens, logp = (
            verified.taps.bfloat16().cpu(),
            top.indices.int().cpu(),
            top.values.half().cpu(),
        )
        for slot, i in reversed(list(enumerate(running))):
            texts[i].append(int(tokens[slot, 0, 0]))
            tapped[i].append(taps_now[slot])
            tops[i].append((tokens[slot], logp[slot]))
            full = len(tops[i]) == max_tokens or len(texts[i]) >= target.max_length
            if full or texts[i][-1] in target.stop_ids:  # the last slot moves in, so the batch shrinks
                cache.copy(len(running) - 1, slot)
                running[slot] = running[-1]
                running.pop()
    return [
        Answer(torch.tensor(text).int(), torch.cat(rows), *map(torch.cat, zip(*top_rows, strict=True)))
        for text, rows, top_rows in zip(texts, tapped, tops, strict=True)
    ]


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
