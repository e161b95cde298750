"""Watches a worker's rounds, and steers its drafter towards texts that the test knows."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from ddtree.tree import Lattice

TEXTS = 16


@dataclass
class Round:
    step: int
    request: str
    context: int
    tokens: list[int]  # of the verified nodes, without the root
    parent: list[int]
    path: list[int]
    mixed: bool  # beside requests without a tree

    @property
    def branched(self):
        return self.path != list(range(len(self.path)))


class Probe:
    """Steering uses fixed buffers only, so that it works inside a graph."""

    def __init__(self, runner):
        self.runner, self.speculator = runner, runner.speculator
        self.texts = torch.full((TEXTS, runner.max_model_len), -1)
        self.doubt = torch.zeros(())  # Above 0, the steered drafter is surer at some anchors than at others.
        self.steps = 0
        self.rounds, self.drafts, self.unsteered = [], [], None
        self.lattice, self.speculator.lattice = self.speculator.lattice, self.steer
        self.propose, self.speculator.propose = self.speculator.propose, self.watch

    def expect(self, texts):
        self.texts.fill_(-1)
        for row, text in zip(self.texts, texts, strict=False):
            row[: len(text)] = torch.tensor(text)
        self.rounds, self.drafts = [], []

    def steer(self, hidden, history, width):
        """Where the history starts a known text, offer its next tokens, every third one in second place."""
        vocab = self.runner.vocab_size
        own = self.lattice(hidden, history, vocab)
        columns = own.tokens, own.logq, own.next
        if self.unsteered is None:
            self.unsteered = [x.new_zeros(self.runner.max_num_reqs, *x.shape[1:]) for x in columns]
        for kept, x in zip(self.unsteered, columns, strict=True):
            kept[: len(x)] = x

        future = torch.arange(self.texts.shape[1]) > history.position[:, None, None]
        known, text = ((self.texts == history.tokens[:, None]) | future).all(2).max(1)
        positions = history.position[:, None] + 1 + torch.arange(hidden.shape[1])
        true = F.pad(self.texts[text], (0, hidden.shape[1])).gather(1, positions)
        rank = torch.arange(own.tokens.shape[3])
        tokens = (true[..., None] + rank - (positions % 3 == 0).long()[..., None]) % vocab
        logq = torch.where(rank == 0, -0.3, torch.where(rank == 1, -0.8, -9.0))
        logq = logq * (1 + self.doubt * ((history.position + text) % 3) ** 3).view(-1, 1, 1, 1)
        steered = tokens[:, :, None], logq, 0
        mixed = (torch.where(known.view(-1, 1, 1, 1), *pair) for pair in zip(steered, columns, strict=True))
        return Lattice(*mixed, own.entropy).narrow(width)

    def watch(self, input_batch, *args, **kwargs):
        if kwargs.get("dummy_run"):
            return self.propose(input_batch, *args, **kwargs)
        batch, trees, states = input_batch, self.speculator.trees, self.runner.req_states
        sizes = batch.num_draft_tokens_per_req
        self.steps += 1
        for row, slot in enumerate(batch.idx_mapping_np):
            if sizes is not None and sizes[row]:
                size = int(batch.cu_num_logits.diff()[row]) - 1
                path = trees.path[slot, : trees.count[slot]].tolist()
                context = int(states.num_computed_tokens.gpu[slot]) - len(path)
                tree = states.draft_tokens[slot, :size].tolist(), trees.parent[slot, : size + 1].tolist()
                self.rounds.append(
                    Round(self.steps, batch.req_ids[row], context, *tree, path, not sizes.all())
                )
        tokens = self.propose(batch, *args, **kwargs)
        for row, slot in enumerate(batch.idx_mapping_np if kwargs["num_speculative_tokens"] else ()):
            text = states.all_token_ids.gpu[slot, : states.num_computed_tokens.gpu[slot] + 1].tolist()
            self.drafts.append((text, Lattice(*(x[row : row + 1].clone() for x in self.unsteered))))
        return tokens
