"""Training data: answers to prompts, with the target's taps and top predictions, in shards on disk."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from ddtree.experiments.data import Request
from ddtree.files import damaged, read_checked_tensors, write_tensors
from ddtree.kernels.sampling.noise_ref import gumbel_noise
from ddtree.target import Target
from ddtree.tree import Tree

SHARD_FORMAT = 1
SHARD_PROMPTS = 128
TOP_TOKENS = 32
PREFILL_TOKENS = 2048  # A longer prompt is read in pieces.
SCORED_ROWS = 256  # Logits are made for this many positions at once.


@dataclass(frozen=True)
class Answer:
    """A text of S tokens, whose last n answer the others."""

    tokens: Tensor  # [S] int32
    taps: Tensor  # [S - 1, taps x hidden] bfloat16
    top_tokens: Tensor  # [n, TOP_TOKENS] int32: the target's best guesses for each token of the answer
    top_logp: Tensor  # [n, TOP_TOKENS] float16

    @property
    def first_anchor(self) -> int:
        return len(self.tokens) - len(self.top_tokens) - 1


@dataclass
class _Decoding:
    """An answer in the making. Each list gains an item a step."""

    tokens: list[int]
    taps: list[Tensor] = field(default_factory=list)
    top_tokens: list[Tensor] = field(default_factory=list)
    top_logp: list[Tensor] = field(default_factory=list)

    def draw(self, top_tokens: Tensor, top_logp: Tensor, temperature: float) -> int:
        """One of the target's top tokens [k]. The noise follows from the text, whatever batch it is in."""
        if not temperature:
            return int(top_tokens[0])
        noise = gumbel_noise(
            torch.tensor(sum(self.tokens)), torch.tensor(len(self.tokens)), top_tokens.long()
        )
        return int(top_tokens[(top_logp + temperature * noise).argmax()])

    def finished(self) -> Answer:
        tokens = torch.tensor(self.tokens, dtype=torch.int32)
        return Answer(tokens, torch.cat(self.taps), torch.cat(self.top_tokens), torch.cat(self.top_logp))


def collect_answers(
    target: Target,
    requests: Sequence[Request],
    max_tokens: int,
    taps: tuple[int, ...],
    batch_size: int,
    folder: Path,
    temperature: float = 0.0,
) -> list[Answer]:
    """Each request's logged answer, or else one that the target writes. Shards in `folder` are reused."""
    return in_shards(
        lambda shard: answer_shard(target, shard, max_tokens, taps, batch_size, temperature),
        requests,
        folder,
    )


def in_shards(
    answer: Callable[[Sequence[Request]], list[Answer]],
    requests: Sequence[Request],
    folder: Path,
    size: int = SHARD_PROMPTS,
) -> list[Answer]:
    """`answer` is called for each shard that `folder` lacks."""
    if any(request.sampling and not request.answer for request in requests):
        warnings.warn("answers to learn from don't follow the rows' sampling settings", stacklevel=1)
    answers = []
    for start in tqdm(range(0, len(requests), size), desc="answers", unit="shard"):
        file = folder / f"{start // size:05d}.safetensors"
        if not file.exists():
            _save_shard(answer(requests[start : start + size]), file)
        answers += load_shard(file)
    return answers


def answer_shard(
    target: Target,
    requests: Sequence[Request],
    max_tokens: int,
    taps: tuple[int, ...],
    batch_size: int,
    temperature: float,
) -> list[Answer]:
    answers = {}
    for index, request in enumerate(requests):
        if request.answer:
            answers[index] = score(target, request.ids, request.answer[:max_tokens], taps)
    # A batch pays for its longest text, so prompts of like length go together.
    unanswered = [index for index in range(len(requests)) if index not in answers]
    unanswered.sort(key=lambda index: len(requests[index].ids))
    for first in range(0, len(unanswered), batch_size):
        batch = unanswered[first : first + batch_size]
        decoded = decode(target, [requests[index].ids for index in batch], max_tokens, taps, temperature)
        answers.update(zip(batch, decoded, strict=True))
    return [answers[index] for index in range(len(requests))]


@torch.inference_mode()
def decode(
    target: Target, prompts: list[list[int]], max_tokens: int, taps: tuple[int, ...], temperature: float = 0.0
) -> list[Answer]:
    """Unlike an engine, this keeps the taps, which saves a second pass over every text."""
    device = target.device
    cache = target.new_cache(len(prompts), max(map(len, prompts)) + max_tokens)
    texts = [_Decoding(list(ids)) for ids in prompts]
    for slot, text in enumerate(texts):
        for start in range(0, len(text.tokens) - 1, PREFILL_TOKENS):
            piece = torch.tensor([text.tokens[:-1][start : start + PREFILL_TOKENS]], device=device)
            read = target.prefill(piece, cache.slot(slot), start, taps)
            text.taps.append(read.taps[0].bfloat16().cpu())

    running = list(texts)  # by slot
    while running:
        tree = Tree.chain(torch.tensor([text.tokens[-1:] for text in running], device=device))
        context = torch.tensor([len(text.tokens) - 1 for text in running], device=device)
        verified = target.verify(tree, cache.first(len(running)), context, int(context.max()), taps)
        target.commit(verified, tree.depth, torch.ones_like(context), in_place=True)
        top_tokens, top_logp = _top_predictions(target, verified.hidden)  # [running, 1, TOP_TOKENS]
        new_taps = verified.taps.bfloat16().cpu()
        for slot, text in reversed(list(enumerate(running))):
            text.tokens.append(text.draw(top_tokens[slot, 0], top_logp[slot, 0], temperature))
            text.taps.append(new_taps[slot])
            text.top_tokens.append(top_tokens[slot])
            text.top_logp.append(top_logp[slot])
            is_full = len(text.top_tokens) == max_tokens or len(text.tokens) >= target.max_length
            if is_full or text.tokens[-1] in target.stop_ids:
                # The last slot moves into this one, so that the batch shrinks.
                cache.copy(len(running) - 1, slot)
                running[slot] = running[-1]
                running.pop()
    return [text.finished() for text in texts]


@torch.inference_mode()
def score(target: Target, prompt: list[int], answer: list[int], taps: tuple[int, ...]) -> Answer:
    """The target's taps and predictions along an answer that is given."""
    tokens = torch.tensor(prompt + answer)
    hidden, tapped = target.read(tokens[:-1].to(target.device), taps)
    parts = [_top_predictions(target, rows) for rows in hidden[len(prompt) - 1 :].split(SCORED_ROWS)]
    top_tokens, top_logp = map(torch.cat, zip(*parts, strict=True))
    return Answer(tokens.int(), tapped.bfloat16().cpu(), top_tokens, top_logp)


def _top_predictions(target: Target, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """From [..., hidden] to token ids and log-probabilities [..., TOP_TOKENS], on the host."""
    top = target.lm_head(hidden).float().log_softmax(-1).topk(min(TOP_TOKENS, target.vocab_size))
    return top.indices.int().cpu(), top.values.half().cpu()


def token_mass(answers: Sequence[Answer], vocab_size: int) -> Tensor:
    """[vocab]: how many times the target expects each token in these answers."""
    mass = torch.zeros(vocab_size)
    for answer in answers:
        mass.index_add_(0, answer.top_tokens.flatten(), answer.top_logp.float().exp().flatten())
    return mass


def _save_shard(answers: Sequence[Answer], file: Path) -> None:
    names = [column.name for column in fields(Answer)]
    tensors = {name: torch.cat([getattr(answer, name) for answer in answers]) for name in names}
    tensors["lengths"] = torch.tensor([len(answer.tokens) for answer in answers])
    tensors["prompt_lengths"] = torch.tensor([answer.first_anchor + 1 for answer in answers])
    write_tensors(file, tensors, SHARD_FORMAT)


def load_shard(file: Path) -> list[Answer]:
    """The tensors are memory-mapped, so the data may be larger than memory."""
    tensors, _ = read_checked_tensors(file, SHARD_FORMAT)
    try:
        lengths = tensors["lengths"]
        answered = lengths - tensors["prompt_lengths"]
        sizes = {"tokens": lengths, "taps": lengths - 1, "top_tokens": answered, "top_logp": answered}
        columns = [tensors[name].split(size.tolist()) for name, size in sizes.items()]
    except (KeyError, RuntimeError):
        raise damaged(file, "its tensors are missing, or don't match its lengths") from None
    return [Answer(*row) for row in zip(*columns, strict=True)]
