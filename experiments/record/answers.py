"""The target's answers and the drafter's drafts along them, from either back end, in reusable shards."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from tqdm import tqdm

from ddtree.builders.adaptive.adapter import CANDIDATES
from ddtree.drafters.recording import ANCHORS_PER_PASS, Turn, joined_on_cpu
from ddtree.experiments.data import Request
from ddtree.files import damaged, read_checked_tensors, write_tensors
from ddtree.sampling import SamplingParams
from ddtree.training.answers import TOP_TOKENS, Answer, load_shard, save_shard
from ddtree.training.head.drafts import Drafts, drafts_of_answer
from ddtree.tree import Lattice

from .backend import Backend, EngineBackend

SHARD_PROMPTS = 128
DRAFTS_FORMAT = 1


def answer_requests(
    backend: Backend, requests: Sequence[Request], max_tokens: int, temperature: float = 0.0
) -> Iterator[Answer]:
    """Each request's logged answer, or else a new one, in order.

    A new one is drawn from the tokens that an `Answer` keeps. Its seed follows from its prompt, so it is the
    same in any batch and from either back end.
    """
    outputs = {index: request.answer[:max_tokens] for index, request in enumerate(requests) if request.answer}
    if unanswered := [index for index in range(len(requests)) if index not in outputs]:
        prompts = [requests[index].ids for index in unanswered]
        params = [SamplingParams(max_tokens, temperature, top_k=TOP_TOKENS, seed=sum(ids)) for ids in prompts]
        for number, tokens, _ in backend.continuations(prompts, params):
            outputs[unanswered[number]] = tokens
    for index, request in enumerate(requests):
        yield backend.score(request.ids, outputs[index])


def collect_answers(
    answer: Callable[[Sequence[Request]], Iterator[Answer]],
    requests: Sequence[Request],
    folder: Path,
    shard_size: int = SHARD_PROMPTS,
) -> list[Answer]:
    """Each request's answer. `answer` is called for each shard that `folder` lacks."""
    if any(request.sampling and not request.answer for request in requests):
        warnings.warn("answers to learn from don't follow the rows' sampling settings", stacklevel=1)
    answers = []
    for file, rows in _shards(folder, len(requests), shard_size):
        if not file.exists():
            save_shard(list(answer(requests[rows])), file)
        answers += load_shard(file)
    return answers


def collect_drafts(
    backend: Backend, block_size: int, answers: Sequence[Answer], stride: int, folder: Path
) -> Drafts:
    """The drafts at every `stride`-th position of the answers."""
    shards = []
    for file, rows in _shards(folder, len(answers), SHARD_PROMPTS):
        if not file.exists():
            drafts = Drafts.joined(_draft(backend, block_size, answer, stride) for answer in answers[rows])
            write_tensors(file, drafts._asdict(), DRAFTS_FORMAT)
        tensors, _ = read_checked_tensors(file, DRAFTS_FORMAT)
        if tensors.keys() != set(Drafts._fields):
            raise damaged(file, "it doesn't hold drafts")
        shards.append(Drafts(**tensors))
    return Drafts.joined(shards)


def _shards(folder: Path, count: int, size: int) -> Iterator[tuple[Path, slice]]:
    """Each shard's file, and which of the `count` texts it holds."""
    for start in tqdm(range(0, count, size), desc=folder.name, unit="shard"):
        yield folder / f"{start // size:05d}.safetensors", slice(start, start + size)


@torch.inference_mode()
def _draft(backend: Backend, block_size: int, answer: Answer, stride: int) -> Drafts:
    text = answer.tokens[:-1].long()
    # Counting from the end makes the first position vary, so that none of an answer's is always left out.
    positions = torch.arange(len(text) - 1, answer.first_anchor - 1, -stride).flip(0)
    if isinstance(backend, EngineBackend):  # It can leave out the positions in between.
        drafter = backend.drafter
        assert drafter is not None
        text = text.to(backend.target.device)
        _, taps = backend.target.read(text, drafter.taps)
        lattice = joined_on_cpu(
            drafter.lattices_at(text, taps, part, block_size, CANDIDATES)
            for part in positions.to(text.device).split(ANCHORS_PER_PASS)
        )
    else:
        (by_size,) = backend.candidates([Turn(text, answer.first_anchor, {block_size: CANDIDATES})])
        whole = by_size[block_size]
        rows = positions - answer.first_anchor
        lattice = Lattice(whole.tokens[rows], whole.logq[rows], whole.next[rows])
    return drafts_of_answer(answer, positions, lattice)
