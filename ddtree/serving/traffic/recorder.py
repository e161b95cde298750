"""What the serving thread does for a recording: it queues copies to the host, and waits for none."""

from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import torch
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.async_utils import AsyncOutput, async_copy_to_np, stream
from vllm.v1.worker.gpu.input_batch import InputBatch

from ddtree.hub import weights_digest
from ddtree.recordings.served.format import Opening, ServedDrafter, Server, to_stored
from ddtree.recordings.splits import MARKERS

from ..drafting.history import ending_ids
from ..scheduling.sizing import StepCosts
from ..startup.costs import PROMPT_TOKENS
from ..startup.draft_config import draft_config
from ..verifying.step import count_trees
from .log import LiveRequest, Log
from .options import RecordOptions
from .writer import Stepped, Writer

if TYPE_CHECKING:
    from ..runner import TreeRunner

Name = TypeVar("Name")
logger = init_logger(f"vllm.{__name__}")

PENALTIES = ("presence_penalty", "frequency_penalty", "repetition_penalty")
SAMPLING_KEYS = ("max_tokens", "top_p", "top_k", "min_p", *PENALTIES)


class TrafficRecorder(Writer):
    """The writer, fed by vLLM's runner. It is made after the warm-up, so that it sees no made-up request."""

    def __init__(self, runner: "TreeRunner", options: RecordOptions, costs: StepCosts | None) -> None:
        log = Log(options, _describe(runner, costs), runner.speculator.config.head_file())
        super().__init__(log, logger.warning)
        self.runner = runner
        self.send(partial(current_platform.set_device, runner.device))
        logger.info(
            "Recording %.4g%% of requests, prompts included, in %s", 100 * options.share, options.folder
        )

    def record_arrivals(self, new_requests: list[NewRequestData]) -> None:
        """After vLLM has given them slots, and seeds to those that have none."""
        runner = self.runner
        for request in new_requests:
            params = request.sampling_params
            has_tokens = request.prompt_token_ids is not None and request.prompt_embeds is None
            is_salted = getattr(request, "is_salted", True)  # Only our scheduler can tell that it is not.
            if params is None or not has_tokens or not self.log.options.takes(request.req_id, is_salted):
                continue
            slot = runner.req_states.req_id_to_index[request.req_id]
            tokens = list(request.prefill_token_ids)  # In one process this is the scheduler's own list.
            opening = Opening(
                prompt_length=len(tokens),
                seed=int(runner.sampler.sampling_states.seeds.np[slot]),
                temperature=float(params.temperature),
                has_grammar=params.structured_outputs is not None,
                sampling={name: getattr(params, name) for name in SAMPLING_KEYS},
                stop_ids=ending_ids(params),
            )
            max_length = min(request.prompt_len + params.max_tokens, runner.max_model_len)
            self.admit(request.req_id, LiveRequest(opening, tokens, max_length))

    def record_step(self, batch: InputBatch, output: AsyncOutput, has_drafted: bool) -> None:
        """After the draft is launched. `output` is vLLM's, whose tokens are on their way to the host."""
        rows = {name: row for row, name in enumerate(batch.req_ids) if name in self.recorded}
        if not rows:
            return
        if not self.has_room():
            for request_id in rows:
                self.leave(request_id)
            return
        # These copies are on the device, because the next draft overwrites the speculator's buffers.
        drafts = to_stored(self.runner.speculator.drafted(batch.num_reqs)) if has_drafted else {}
        if drafts and len(rows) < batch.num_reqs:
            chosen = async_tensor_h2d(np.array(list(rows.values())), device=self.runner.device)
            drafts = {name: column[chosen] for name, column in drafts.items()}

        # vLLM copies the step's tokens on this stream too, so one event covers them.
        main_stream = self.runner.main_stream
        copy_stream = self.runner.output_copy_stream
        copied = torch.Event(blocking=True)
        with stream(copy_stream, main_stream):
            copy_stream.wait_stream(main_stream)
            on_host = {name: async_copy_to_np(column) for name, column in drafts.items()}
            copied.record(copy_stream)
        for column in drafts.values():
            column.record_stream(copy_stream)  # Its memory isn't reused before the copy has read it.

        trees = count_trees(batch)
        step = Stepped(
            rows=rows,
            nodes=output.num_verified_tokens_per_req_np[:trees] if trees else np.empty(0),
            sampled=output.sampled_token_ids,
            counts=output.num_sampled_tokens_np,
            drafts=on_host,
            wait=copied.synchronize,
        )
        self.step(step)


def _describe(runner: "TreeRunner", costs: StepCosts | None) -> Server:
    spec = runner.speculative_config
    config = runner.speculator.config
    builder = runner.speculator.builder
    options = config.options
    drafter = draft_config(spec)
    tokenizer = cached_tokenizer_from_config(runner.model_config)
    vocabulary = tokenizer.get_vocab() if tokenizer else {}
    ranks = runner.parallel_config.tensor_parallel_size
    device = current_platform.get_device_name(runner.device.index or 0)
    checkpoints = {"target": runner.model_config, "drafter": spec}
    weights = {role: weights_digest(each.model, each.revision) for role, each in checkpoints.items()}
    return Server(
        started=datetime.now(timezone.utc).isoformat(),
        target=_findable(runner.model_config.model),
        vocab_size=runner.vocab_size,
        markers={name: vocabulary[name] for name in MARKERS if name in vocabulary},
        drafter=ServedDrafter(
            path=_findable(spec.model),
            revision=spec.revision,
            shortlist=_findable(options["shortlist"]),
            description=f"{drafter.family}, taps {list(drafter.taps)}, block {drafter.block_size}",
            block_size=config.num_query_tokens,
            trained_block_size=drafter.block_size,
            depth=config.depth,
            window=min((window for window in drafter.windows if window), default=0),
        ),
        tree=options["tree"],
        budget=builder.budget,
        width=options["width"],
        max_depth=runner.speculator.trees.max_depth,
        candidates=builder.width,
        drafted_width=runner.speculator.lattice_width,
        size=config.sizing,
        head=_findable(options["head"]),
        fp64_noise=runner.speculator.use_fp64_gumbel,
        device=f"{ranks} x {device}" if ranks > 1 else device,
        step_seconds={size: dict(row) for size, row in costs.seconds.items()} if costs else {},
        step_context=PROMPT_TOKENS,
        token_seconds=dict(costs.per_token) if costs else {},
        weights={role: digest for role, digest in weights.items() if digest},
    )


def _findable(name: Name) -> Name | str:
    """A local path is made absolute, and a hub id or any other value is left alone."""
    if isinstance(name, str) and Path(name).expanduser().exists():
        return str(Path(name).expanduser().absolute())
    return name
