"""Choosing the adaptive tree's budget: expected tokens per round over the measured time of a round."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import mean, median
from time import perf_counter

import torch
from torch import Tensor

from ..builders.adaptive import Adaptive
from ..drafters.block import BlockDrafter
from ..sampling import SamplingParams, Stages
from ..target import Target
from .batch import Batch, Speculation
from .request import EngineRequest
from .timing import PREFILL_CHUNK, round_seconds

# With the root, these fill the tiles of a matrix product.
CPU_BUDGETS = (1, 3, 7, 11, 15, 23, 31)
GPU_BUDGETS = (1, 3, 7, 15, 31, 63, 127)
GPU_TILE_ROWS = (64, 128, 256)  # A batch of any size gets the budgets that come closest to filling these.
MAX_ROWS = 2048  # A pass this large is bound by arithmetic on any device, and its logits take gigabytes.

PROBE_PROMPTS = 2
PROBE_ROUNDS = 10
# Only the ends of texts are prefilled, so that sizing costs little however long the prompts are.
PROBE_TOKENS = 512
TIMED_TOKENS = 128


@dataclass
class BudgetChooser:
    """Measures once for each kind of load, and remembers."""

    target: Target
    speculation: Speculation  # with the adaptive tree at any budget
    cuda_graphs: bool
    _chosen: dict[tuple[int, Stages, int], Speculation | None] = field(default_factory=dict)

    def fastest(
        self, requests: Sequence[EngineRequest], batch_size: int, stages: Stages
    ) -> Speculation | None:
        """The fastest size of tree for requests like these; None if plain decoding beats them all."""
        context = round(mean(len(request.prompt) for request in requests))
        load = (batch_size, stages, (context // PROBE_TOKENS).bit_length())
        if load not in self._chosen:
            self._chosen[load] = self._measure(requests, batch_size, context)
        return self._chosen[load]

    def _measure(
        self, requests: Sequence[EngineRequest], batch_size: int, context: int
    ) -> Speculation | None:
        template = self.speculation.builder
        assert isinstance(template, Adaptive)
        depth = self.speculation.drafter.depth(self.speculation.block_size)
        budgets = candidate_budgets(self.target.device, batch_size)
        builders = [Adaptive.make(depth, budget, template.children, template.head) for budget in budgets]
        params = requests[0].params
        prompts = [request.prompt for request in requests if request.sample == 0][:PROBE_PROMPTS]

        # On a CPU the adapter takes a tenth of a round, which it doesn't always earn.
        heads = [template.head]
        if template.head.adapter and self.target.device.type == "cpu":
            heads.append(replace(template.head, adapter=None))
        probed = [replace(builders[-1], head=head) for head in heads]
        expected_tokens, build_seconds, texts = self._probe(probed, prompts, params)

        def median_seconds(length: int, texts: Sequence[list[int]] = ()) -> Tensor:
            """[1 + builders]: of a round at `length` tokens, plain decoding first."""
            seconds = round_seconds(
                self.target,
                self.speculation.drafter,
                [None, *builders],
                batch_size,
                length,
                block_size=self.speculation.block_size,
                texts=texts,
                params=params,
                repeats=3,
                cuda_graphs=self.cuda_graphs,
            )
            return torch.tensor([median(times) for times in seconds])

        short = min(max(map(len, texts)), TIMED_TOKENS, self.target.max_length - 1)
        seconds = median_seconds(short, texts)
        if context >= PROBE_TOKENS:
            # Attention costs the same whatever the cache holds, so an empty one shows what the context adds.
            seconds += (median_seconds(context) - median_seconds(short)).clamp(min=0)
        saved = batch_size * (build_seconds[0] - build_seconds)[:, None]
        speeds = expected_tokens[:, budgets] / (seconds[1:] - saved.minimum(seconds[1:] / 2))
        if speeds.max() <= 1 / seconds[0]:
            return None
        head, size = divmod(int(speeds.argmax()), len(budgets))
        return self._with(replace(builders[size], head=heads[head]))

    def _with(self, builder: Adaptive) -> Speculation:
        """A causal drafter's first rows don't depend on later ones, so it drafts no deeper than the tree."""
        drafter, block_size = self.speculation.drafter, self.speculation.block_size
        if isinstance(drafter, BlockDrafter) and all(drafter.config.causal):
            block_size = min(block_size, builder.budget + 1)
        return Speculation(drafter, builder, block_size)

    def _probe(
        self, builders: Sequence[Adaptive], prompts: Sequence[list[int]], params: SamplingParams
    ) -> tuple[Tensor, Tensor, list[list[int]]]:
        """Decode a little with the first builder, and run all on its drafts.

        Returns each one's expected tokens per round by budget, its seconds a build, and the texts. A node's
        score is its chance of acceptance, and the start of a tree is the best smaller tree.
        """
        most_tokens = PROBE_ROUNDS * (builders[0].max_depth + 1)
        params = replace(params, max_tokens=most_tokens, min_tokens=0)
        speculation = replace(self.speculation, builder=builders[0])
        length = min(max(map(len, prompts)), PROBE_TOKENS) + most_tokens
        batch = Batch(self.target, speculation, 1, length, Stages.needed_by([params]))
        chances, seconds, texts = [], [], []
        for prompt in prompts:
            text = prompt[-PROBE_TOKENS:]
            batch.admit(0, text, params, params.seed or 0, PREFILL_CHUNK)
            for _ in range(PROBE_ROUNDS):
                history = replace(batch.history(len(text) - 1), position=batch.position.clone())
                text += batch.step()[0].token_ids
                assert batch.last_round and batch.last_round.lattice
                for builder in builders:
                    start = perf_counter()
                    chances.append(
                        builder(batch.last_round.lattice, history, self.target.kernels).score.exp()
                    )
                    seconds.append(perf_counter() - start)
                if len(text) >= self.target.max_length:
                    break
            texts.append(text)
        expected_tokens = torch.cat(chances).unflatten(0, (-1, len(builders))).mean(0).cumsum(1).cpu()
        return expected_tokens, torch.tensor(seconds).view(-1, len(builders)).median(0).values, texts


def candidate_budgets(device: torch.device, batch_size: int) -> list[int]:
    """In rising order."""
    if device.type == "cpu":
        budgets = set(CPU_BUDGETS)
    else:
        filling = (rows // batch_size - 1 for rows in GPU_TILE_ROWS)
        budgets = {*GPU_BUDGETS, *(budget for budget in filling if 1 <= budget <= GPU_BUDGETS[-1])}
    return sorted(budget for budget in budgets if budget == 1 or (budget + 1) * batch_size <= MAX_ROWS)
