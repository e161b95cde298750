"""What an adapter learns from: drafts along texts, with what the target made of each candidate."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from ddtree.builders.adaptive.adapter import CANDIDATES
from ddtree.drafters.recording import ANCHORS_PER_PASS, joined_on_cpu
from ddtree.experiments.record.backend import Backend, EngineBackend
from ddtree.files import damaged, read_checked_tensors, write_tensors
from ddtree.recordings import Trace
from ddtree.tree import Lattice

from ..answers import SHARD_PROMPTS, Answer

DRAFTS_FORMAT = 1
DEPTHS = 6  # All depths share the adapter's weights, so it can learn from those that most rounds reach.


class Drafts(NamedTuple):
    """n drafts of D depths, with K candidates each."""

    anchor: Tensor  # [n] int32
    tokens: Tensor  # [n, D, K] int32
    logq: Tensor  # [n, D, K] float16
    future: Tensor  # [n, D] int32: the text after the anchor, and -1 past its end
    teacher: Tensor  # [n, D, K] float16: the target's probability of each candidate, after that text

    @classmethod
    def joined(cls, parts: Iterable["Drafts"]) -> "Drafts":
        return cls(*(torch.cat(column) for column in zip(*parts, strict=True)))

    def select(self, rows: Tensor) -> "Drafts":
        return Drafts(*(column[rows] for column in self))


def drafts_of_trace(trace: Trace) -> Drafts:
    """A trace keeps no probabilities of the target's, so each token counts as its certain choice."""
    places = trace.anchors + trace.prompt_length - 1
    drafts = _untaught(trace.lattice, trace.tokens, places)
    return drafts._replace(teacher=(drafts.tokens == drafts.future[..., None]).half())


def drafts_of_answer(answer: Answer, places: Tensor, lattice: Lattice) -> Drafts:
    """`lattice` was drafted with the anchor at each of `places` [n] in the answer's text."""
    drafts = _untaught(lattice, answer.tokens, places)
    predicted = places[:, None] - answer.first_anchor + torch.arange(drafts.future.shape[1])  # [n, D]
    predicted = predicted.clamp(max=len(answer.top_tokens) - 1)
    is_same = drafts.tokens[..., None] == answer.top_tokens[predicted][:, :, None]
    chances = answer.top_logp[predicted].float().exp()[:, :, None]
    return drafts._replace(teacher=(is_same * chances).sum(-1).half())


def _untaught(lattice: Lattice, text: Tensor, places: Tensor) -> Drafts:
    tokens = lattice.tokens[:, :DEPTHS, 0, :CANDIDATES].int()
    logq = lattice.logq[:, :DEPTHS, 0, :CANDIDATES].half()
    padded = F.pad(text.int(), (0, DEPTHS), value=-1)
    future = padded[places[:, None] + 1 + torch.arange(tokens.shape[1])]
    return Drafts(padded[places], tokens, logq, future, teacher=torch.zeros_like(logq))


def collect_drafts(
    backend: Backend, block_size: int, answers: Sequence[Answer], stride: int, folder: Path
) -> Drafts:
    """At every `stride`-th position of the answers. Shards in `folder` are reused."""
    shards = []
    for start in tqdm(range(0, len(answers), SHARD_PROMPTS), desc="drafts", unit="shard"):
        file = folder / f"{start // SHARD_PROMPTS:05d}.safetensors"
        if not file.exists():
            shard = answers[start : start + SHARD_PROMPTS]
            drafts = Drafts.joined(_draft(backend, block_size, answer, stride) for answer in shard)
            write_tensors(file, drafts._asdict(), DRAFTS_FORMAT)
        tensors, _ = read_checked_tensors(file, DRAFTS_FORMAT)
        if tensors.keys() != set(Drafts._fields):
            raise damaged(file, "it doesn't hold drafts")
        shards.append(Drafts(**tensors))
    return Drafts.joined(shards)


@torch.inference_mode()
def _draft(backend: Backend, block_size: int, answer: Answer, stride: int) -> Drafts:
    text = answer.tokens[:-1].long()
    # Counting from the end makes the first place vary, so that no position of an answer is always left out.
    places = torch.arange(len(text) - 1, answer.first_anchor - 1, -stride).flip(0)
    if isinstance(backend, EngineBackend):  # It can leave out the places in between.
        drafter = backend.drafter
        assert drafter is not None
        text = text.to(backend.target.device)
        _, taps = backend.target.read(text, drafter.taps)
        lattice = joined_on_cpu(
            drafter.lattices_at(text, taps, part, block_size, CANDIDATES)
            for part in places.to(text.device).split(ANCHORS_PER_PASS)
        )
    else:
        ((_, whole),) = backend.candidates(text, answer.first_anchor, {block_size: CANDIDATES})
        rows = places - answer.first_anchor
        lattice = Lattice(whole.tokens[rows], whole.logq[rows], whole.next[rows])
    return drafts_of_answer(answer, places, lattice)
