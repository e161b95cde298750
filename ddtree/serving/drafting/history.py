# mypy: allow-untyped-defs
"""The requests' texts as builders read them: in batch order and as int64.

vLLM keeps them by request slot and as int32. A row here usually holds the same request from one round to
the next, so a round copies only its new tokens.
"""

import numpy as np
import torch
from torch import Tensor
from vllm import SamplingParams
from vllm.triton_utils import tl, triton
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.states import RequestState

from ddtree.tree import STOP_TOKENS, History, stop_row

BLOCK = 4096


def ending_ids(params: SamplingParams) -> tuple[int, ...]:
    """The tokens that end a request. With `ignore_eos`, vLLM gives it no `eos_token_id`."""
    return tuple(sorted({params.eos_token_id, *(params.stop_token_ids or ())} - {None}))


@triton.jit
def _catch_up(
    slot_ptr,
    anchor_position_ptr,
    all_tokens_ptr,
    total_length_ptr,
    all_seeds_ptr,
    all_temperatures_ptr,
    all_stops_ptr,
    held_slot_ptr,
    held_length_ptr,
    tokens_ptr,
    position_ptr,
    seed_ptr,
    temperature_ptr,
    stops_ptr,
    slot_stride,
    anchor_position_stride,
    capacity,
    BLOCK: tl.constexpr,
    STOPS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slot_ptr + row * slot_stride)
    position = tl.load(anchor_position_ptr + row * anchor_position_stride)
    tl.store(position_ptr + row, position)
    if slot < 0:  # This row pads a graph's batch.
        return
    tl.store(seed_ptr + row, tl.load(all_seeds_ptr + slot))
    tl.store(temperature_ptr + row, tl.load(all_temperatures_ptr + slot))
    stop = tl.arange(0, STOPS)
    tl.store(stops_ptr + row * STOPS + stop, tl.load(all_stops_ptr + slot * STOPS + stop))

    start = tl.where(tl.load(held_slot_ptr + row) == slot, tl.load(held_length_ptr + row), 0)
    end = tl.minimum(tl.load(total_length_ptr + slot), capacity)
    while start < end:
        column = start + tl.arange(0, BLOCK)
        tokens = tl.load(all_tokens_ptr + slot * capacity + column, mask=column < end)
        tl.store(tokens_ptr + row * capacity + column, tokens.to(tl.int64), mask=column < end)
        start += BLOCK
    tl.debug_barrier()  # Every thread has read what the row held.
    tl.store(held_slot_ptr + row, slot)
    tl.store(held_length_ptr + row, end)


class Histories:
    """Fixed buffers for up to R requests, which a graph can refresh."""

    def __init__(self, request_states: RequestState, requests: int) -> None:
        self.request_states = request_states
        self.capacity = request_states.all_token_ids.gpu.shape[1]
        with request_states.device:
            self.held_slot = torch.full((requests,), -1)  # whose text each row holds
            self.held_length = torch.zeros(requests, dtype=torch.int32)
            self.tokens = torch.zeros(requests, self.capacity, dtype=torch.int64)
            self.position = torch.zeros(requests, dtype=torch.int64)
            self.seed = torch.zeros(requests, dtype=torch.int64)
            self.temperature = torch.zeros(requests, dtype=torch.float32)
            self.stops = torch.full((requests, STOP_TOKENS), -1)
            self.stops_by_slot = torch.full((request_states.max_num_reqs, STOP_TOKENS), -1)

    def admit(self, slot: int, params: SamplingParams | None) -> None:
        """Call when a new request takes `slot`."""
        stops = np.array(stop_row(ending_ids(params) if params else ()))
        self.stops_by_slot[slot] = async_tensor_h2d(stops, device=self.stops.device)
        self.held_slot.masked_fill_(self.held_slot == slot, -1)

    def refresh(self, slots: Tensor, anchor_positions: Tensor, seeds: Tensor, temperatures: Tensor) -> None:
        """slots and anchor_positions: [B], with slot -1 for padding. The others are by request slot."""
        _catch_up[(len(slots),)](
            slot_ptr=slots,
            anchor_position_ptr=anchor_positions,
            all_tokens_ptr=self.request_states.all_token_ids.gpu,
            total_length_ptr=self.request_states.total_len.gpu,
            all_seeds_ptr=seeds,
            all_temperatures_ptr=temperatures,
            all_stops_ptr=self.stops_by_slot,
            held_slot_ptr=self.held_slot,
            held_length_ptr=self.held_length,
            tokens_ptr=self.tokens,
            position_ptr=self.position,
            seed_ptr=self.seed,
            temperature_ptr=self.temperature,
            stops_ptr=self.stops,
            slot_stride=slots.stride(0),
            anchor_position_stride=anchor_positions.stride(0),
            capacity=self.capacity,
            BLOCK=BLOCK,
            STOPS=STOP_TOKENS,
        )

    def first(self, requests: int) -> History:
        return History(
            tokens=self.tokens[:requests],
            position=self.position[:requests],
            max_position=self.capacity - 1,
            seed=self.seed[:requests],
            temperature=self.temperature[:requests],
            stop_tokens=self.stops[:requests],
        )
