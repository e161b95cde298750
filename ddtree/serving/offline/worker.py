"""A vLLM worker that records. To vLLM it decodes plainly, with no speculation and no tree.

It keeps the target's taps while it prefills a text, and then drafts from every position of that text at once.
vLLM's own drafter can draft only after a request's last token, and at one block size. So the standalone
engine's drafter runs here, between vLLM's embedding and lm_head, however those are sharded and quantised.
"""

from dataclasses import asdict, dataclass, field
from itertools import accumulate

import torch
from safetensors.torch import save
from torch import Tensor
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.models.interfaces import supports_eagle3
from vllm.utils.mem_utils import DeviceMemoryProfiler
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.eagle.utils import get_target_lm_head
from vllm.v1.worker.gpu_worker import Worker

from ...drafters.block import BlockDrafter
from ...drafters.load import Borrowed, load_block_drafter
from ...drafters.recording import ANCHORS_PER_PASS, candidates_along, joined_on_cpu
from ...errors import DDTreeError
from ...kernels.backend import DELTANET_KERNELS, EXPERT_KERNELS, load_kernels
from ...recordings import DrafterFacts
from ..drafting.draft import VocabProjection
from ..seam import check_seam, patch
from . import DRAFTER_KEY, READ_KEY, DrafterRequest
from .draws import Draws

SCORED_ROWS = 256  # The target's logits are made for this many positions at once.


@dataclass
class Prefilled:
    """The target's states along one prompt, on the host, in the chunks that vLLM prefilled."""

    request_id: str
    tokens: list[int]
    taps: list[Tensor] = field(default_factory=list)  # each [n, taps x hidden]
    hidden: list[Tensor] = field(default_factory=list)  # each [n, hidden]


class RecordingRunner(GPUModelRunner):
    drafter: BlockDrafter
    draws: Draws
    prefilled: Prefilled | None = None

    def load_model(self, *args: object, **kwargs: object) -> None:
        super().load_model(*args, **kwargs)
        if not supports_eagle3(self.model):
            raise DDTreeError(f"vLLM's {type(self.model).__name__} can't show a drafter its hidden states")
        asked = DrafterRequest(**self.vllm_config.additional_config[DRAFTER_KEY])
        borrowed = self._borrowed(asked.kernels)
        with DeviceMemoryProfiler() as memory:
            self.drafter = load_block_drafter(
                asked.checkpoint, borrowed, asked.block_size, asked.min_confidence, asked.shortlist
            )
        self.model_memory_usage += memory.consumed_memory

        # vLLM counts the embedding as layer 0, and returns each layer once, in order.
        self.tapped_layers = sorted(set(self.drafter.taps))
        self.model.set_aux_hidden_state_layers(tuple(tap + 1 for tap in self.tapped_layers))
        self.use_aux_hidden_state_outputs = True
        self.draws = Draws(self.req_states, borrowed.kernels, self.device)
        patch(self.sampler, "sample", self.draws)

    def _borrowed(self, kernels: str) -> Borrowed:
        config = self.model_config
        model = self.model
        language_model = model.get_language_model() if hasattr(model, "get_language_model") else model
        decoder = getattr(language_model, "model", language_model)
        # The target's own logits processor may scale or cap, and the drafter's config says how it does.
        lm_head = VocabProjection(get_target_lm_head(model, language_model), LogitsProcessor(self.vocab_size))
        hidden_size = config.get_hidden_size()
        return Borrowed(
            layers=config.get_total_num_hidden_layers(),
            hidden_size=hidden_size,
            vocab_size=self.vocab_size,
            embedding_scale=hidden_size**0.5 if config.hf_text_config.model_type.startswith("gemma") else 1.0,
            embed=getattr(decoder, "embed_tokens", None) or decoder.embedding,
            lm_head=lm_head,
            lm_head_for=lambda ids: lambda hidden: lm_head(hidden)[..., ids],
            kernels=load_kernels(kernels, self.device, self.dtype, DELTANET_KERNELS | EXPERT_KERNELS),
            device=self.device,
            dtype=self.dtype,
        )

    @torch.inference_mode()
    def profile_run(self, *args: object, **kwargs: object) -> None:
        """vLLM gives its cache whatever memory this leaves, so the drafter's working memory must show."""
        super().profile_run(*args, **kwargs)
        drafter = self.drafter
        tokens = torch.zeros(ANCHORS_PER_PASS, dtype=torch.int64, device=self.device)
        features = len(drafter.taps) * self.model_config.get_hidden_size()
        taps = tokens.new_zeros(len(tokens), features, dtype=self.dtype)
        joined_on_cpu(candidates_along(drafter, tokens, [taps], 0, drafter.block_size, width=1))

    def add_requests(self, scheduler_output: SchedulerOutput) -> None:
        super().add_requests(scheduler_output)
        for request in scheduler_output.scheduled_new_reqs:
            self.draws.admit(request)
            if READ_KEY in (request.sampling_params.extra_args or {}):
                earlier, cached = self.prefilled, request.num_computed_tokens
                self.prefilled = Prefilled(request.req_id, request.prompt_token_ids)
                if cached and earlier and earlier.tokens[:cached] == request.prompt_token_ids[:cached]:
                    starts = accumulate(map(len, earlier.taps), initial=0)
                    chunks = zip(starts, earlier.taps, strict=False)
                    self.prefilled.taps = [taps[: cached - start] for start, taps in chunks if start < cached]

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> object:
        step = self.execute_model_state
        if step and self.prefilled and self.prefilled.request_id in step.input_batch.req_ids:
            row = step.input_batch.req_ids.index(self.prefilled.request_id)
            rows = slice(*step.input_batch.query_start_loc_np[row : row + 2])
            by_layer = dict(zip(self.tapped_layers, step.aux_hidden_states, strict=True))
            self.prefilled.taps.append(torch.cat([by_layer[tap][rows] for tap in self.drafter.taps], 1).cpu())
            self.prefilled.hidden.append(step.hidden_states[rows].to("cpu", copy=True))
        return super().sample_tokens(grammar_output)

    def shutdown(self) -> None:
        self.__dict__.pop("drafter", None)  # It holds the target's embedding and lm_head.
        super().shutdown()


class RecordingWorker(Worker):
    """The back end calls the public methods on every rank at once, since the lm_head gathers from all."""

    def _make_model_runner(self) -> RecordingRunner:
        check_seam()
        return RecordingRunner(self.vllm_config, self.device)

    def drafter_facts(self) -> dict[str, object]:
        return asdict(DrafterFacts.of(self.model_runner.drafter))

    def takes_shortlist(self) -> bool:
        return bool(self.model_runner.drafter.takes_shortlist)

    def has_whole_text(self) -> bool:
        """Whether it has taps for all of the prompt that was read last, though vLLM may skip some."""
        text = self.model_runner.prefilled
        return sum(map(len, text.taps)) == len(text.tokens)

    @torch.inference_mode()
    def candidates(self, first: int, block_size: int, width: int) -> bytes | None:
        """The lattice's tensors, for anchors from `first` to the end of the prompt that was read last."""
        runner = self.model_runner
        tokens = torch.tensor(runner.prefilled.tokens, device=self.device)
        taps = (chunk.to(self.device) for chunk in runner.prefilled.taps)
        lattice = joined_on_cpu(candidates_along(runner.drafter, tokens, taps, first, block_size, width))
        return self._sent({name: column for name, column in vars(lattice).items() if column is not None})

    @torch.inference_mode()
    def predictions(self, first: int, count: int) -> bytes | None:
        """The target's `count` likeliest tokens after each of the same positions, as `tokens` and `logp`."""
        runner = self.model_runner
        tokens = []
        logp = []
        for rows in torch.cat(runner.prefilled.hidden)[first:].split(SCORED_ROWS):
            logits = runner.model.compute_logits(rows.to(self.device)).float()
            if runner.masked_token_ids is not None:
                logits.index_fill_(-1, runner.masked_token_ids, -torch.inf)
            top = logits.log_softmax(-1).topk(min(count, runner.vocab_size))
            tokens.append(top.indices.cpu())
            logp.append(top.values.cpu())
        return self._sent({"tokens": torch.cat(tokens), "logp": torch.cat(logp)})

    def _sent(self, tensors: dict[str, Tensor]) -> bytes | None:
        """All ranks hold the same, so only the first sends it."""
        return save(tensors) if self.rank == 0 else None
