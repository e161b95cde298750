import random

import pytest
import torch

from ddtree.target.cache import Cache
from ddtree.target.pages import PAGE_SIZE, Pages

CPU = torch.device("cpu")


def places(cache, slot, length):
    """The page and the offset of each of a request's first tokens, as kernels find them."""
    positions = torch.arange(length)
    if cache.table is None:
        return torch.full_like(positions, slot), positions
    return cache.table[slot, positions // PAGE_SIZE].long(), positions % PAGE_SIZE


def test_requests_keep_their_values_as_others_come_go_and_grow():
    rng, lengths, layouts = random.Random(0), [0, 0, 0], set()
    pages = Pages([40] * 3, CPU)
    cache = Cache.allocate(pages, torch.float32, [(2, 2, 3), (1, 1, 5)])
    for _ in range(120):
        slot = rng.randrange(3)
        if rng.random() < 0.35:
            pages.release(slot)
            cache.slot(slot).clear()
            lengths[slot] = 0
        written = lengths[slot]
        lengths[slot] += rng.choice([1, 30, 70, 70, 900])
        if not pages.reserve(slot, lengths[slot]):
            pages.lay_out(lengths)
            assert pages.reserve(slot, lengths[slot])
        layouts.add(pages.table is None)
        for kv in cache.kv:
            page, offset = (index[written:] for index in places(cache, slot, lengths[slot]))
            assert not kv[:, :, page, :, offset].any()
            kv[:, :, page, :, offset] = (
                1 + slot + 3.0 * torch.arange(written, lengths[slot]).view(-1, 1, 1, 1, 1)
            )
            for other, length in enumerate(lengths):
                page, offset = places(cache, other, length)
                assert (1 + other + 3 * torch.arange(length) == kv[:, :, page, :, offset].flatten(1).T).all()
    assert layouts == {True, False}


def test_a_pool_still_moves_when_there_is_no_room_for_two(monkeypatch):
    pages = Pages([40], CPU)
    cache = Cache.allocate(pages, torch.float32, [(2, 2, 3)])
    values, empty = cache.kv[0].normal_().clone(), torch.empty

    def fail_once(*args, **kwargs):
        monkeypatch.setattr(torch, "empty", empty)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch, "empty", fail_once)
    pages.lay_out([200])
    assert torch.empty is empty and cache.kv[0][..., :64, :].equal(values)


@pytest.mark.parametrize(
    ("lengths", "device", "dense"),
    [
        ([9000], "cpu", True),
        ([100, 400, 250], "cpu", True),
        ([9000, 50], "cpu", False),
        ([64], "meta", False),
    ],
)
def test_only_like_requests_on_a_cpu_go_without_a_table(lengths, device, dense):
    assert (Pages(lengths, torch.device(device)).table is None) == dense
