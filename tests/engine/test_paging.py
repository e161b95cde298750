"""Memory follows the tokens in use, and the output doesn't depend on where they are kept."""

import random
from dataclasses import replace

import pytest
import torch

from ddtree import Engine
from ddtree.drafters import load_drafter
from ddtree.engine import batch as batch_module
from ddtree.engine.intake import make_requests
from ddtree.engine.sizing import candidate_budgets
from ddtree.target import load_target
from tests.engine.common import GREEDY, PROMPTS, Hinted, HintedOnPages, oracle_for, tokens_of
from tests.tiny import VOCAB, save_drafter, save_target

LENGTHS = [3, 70, 9, 33, 1]


def text(length):
    return random.Random(length).choices(range(3, VOCAB), k=length)


@pytest.fixture(scope="module")
def drafter_folder(tmp_path_factory):
    return save_drafter(tmp_path_factory.mktemp("drafter"))


@pytest.fixture(scope="module")
def ragged(target):
    """Prompts, their settings, and their plain outputs from a dense cache that never grows."""
    prompts = [text(length) for length in LENGTHS]
    params = [replace(GREEDY, max_tokens=tokens) for tokens in (100, 8, 50, 20, 70)]
    return prompts, params, Engine(target).generate(prompts, params)


@pytest.fixture(scope="module")
def long_target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    save_target(folder, "llama", num_hidden_layers=3, max_position_embeddings=2**20)
    return load_target(folder, "cpu")


def assert_same(outputs, expected):
    assert tokens_of(outputs) == tokens_of(expected)
    for output, plain in zip(outputs, expected, strict=True):
        assert output.logprobs == pytest.approx(plain.logprobs, abs=1e-3)


@pytest.mark.parametrize(("dense", "kind"), [(False, HintedOnPages), (True, HintedOnPages), (False, Hinted)])
def test_a_pool_that_grows_keeps_both_caches_and_gets_a_new_graph(
    target, drafter_folder, ragged, monkeypatch, dense, kind
):
    captures = []

    def capture(step, device):
        """As with a real graph: trial rounds come first, and the buffers and the bound are then fixed."""
        batch = step.func.__self__

        def buffers():
            return [batch.tokens, batch.room.pages.table, *(stack.pool for stack in batch.room.pages.stacks)]

        captured = buffers()
        captures.append(step())

        def replay():
            assert all(now is then for now, then in zip(buffers(), captured, strict=True))
            step()

        return replay

    monkeypatch.setattr("ddtree.engine.room.CPU_STRETCH", 8)
    monkeypatch.setattr("ddtree.target.pages.Pages._suits_dense", lambda *_: dense)
    monkeypatch.setattr(batch_module, "can_capture", lambda device: True)
    monkeypatch.setattr(batch_module, "capture", capture)
    prompts, params, plain = ragged
    drafter = kind(load_drafter(drafter_folder, target), plain)
    engine = Engine(target, None, drafter, "ddtree", 30, batch_size=3, prefill_chunk=50)
    outputs = engine.generate(prompts, params)
    assert_same(outputs, plain)
    assert outputs[0].rounds < 40 and 2 <= len(captures) <= 4
    drafter.check_drafts(target, every=7)


def test_the_triton_kernels_follow_the_block_table(checkpoint, ragged, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("ddtree.target.pages.Pages._suits_dense", lambda *_: False)
    target = load_target(checkpoint("qwen3_5")[0], "cpu", "float32", "triton")
    prompt, plain = ragged[0][0] + ragged[2][0].token_ids[:26], ragged[2][0]
    engine = Engine(target, None, oracle_for([plain]), "ddtree", 12)
    output = engine.generate([[7], prompt], replace(GREEDY, max_tokens=5))[
        1
    ]  # It crosses into a second page.
    assert output.logprobs == pytest.approx(plain.logprobs[26:31], abs=1e-3)
    assert output.rounds < 4


def held_bytes(engine):
    batch = engine._batch
    return batch.cache.nbytes + batch.tokens.nbytes


def test_short_prompts_beside_a_long_one_add_only_their_own_pages(long_target, drafter_folder):
    def pool(prompts):
        engine = Engine(long_target, None, load_drafter(drafter_folder, long_target), "chain", batch_size=32)
        engine._batch = engine._take_batch(
            make_requests(long_target, None, prompts, replace(GREEDY, max_tokens=16))
        )
        assert len(engine._batch.room.pages.stacks) == 2  # the target's and the drafter's
        return engine._batch.cache.nbytes

    assert pool([text(20)] * 31 + [text(30_000)]) < 1.1 * pool([text(30_000)])


@pytest.mark.parametrize("tree", ["ddtree", "adaptive"])
def test_max_tokens_costs_nothing_until_the_tokens_exist(long_target, drafter_folder, tree):
    (free,) = Engine(long_target).generate(PROMPTS[:1], GREEDY)
    engine = Engine(long_target, None, load_drafter(drafter_folder, long_target), tree, 7)
    params = replace(GREEDY, max_tokens=10**9, stop_token_ids=free.token_ids[5:6])
    assert engine.generate(PROMPTS[:1], params)[0].finish_reason == "stop"
    assert held_bytes(engine) < 2**20


def test_a_long_prompts_memory_is_given_back_unless_it_was_warmed_up_for(long_target, monkeypatch):
    monkeypatch.setattr("ddtree.engine.room.SPARE_TOKENS", 64)
    engine, params = Engine(long_target), replace(GREEDY, max_tokens=2)
    engine.generate(text(600), params)
    large = held_bytes(engine)
    engine.generate(text(5), params)
    assert held_bytes(engine) < large / 10
    engine.warm_up([text(600)], params)
    engine.generate(text(5), params)
    assert held_bytes(engine) == large


def test_a_call_after_its_warm_up_allocates_nothing(target):
    each = [GREEDY, replace(GREEDY, max_tokens=300), replace(GREEDY, temperature=1, min_tokens=9, n=2)]
    engine = Engine(target, batch_size=2)
    engine.warm_up(PROMPTS, each)
    warm = engine._batch
    engine.generate(PROMPTS, [replace(params, max_tokens=9) for params in each])
    assert engine._batch is warm and warm.limit > 300


def test_sizing_prefills_only_the_ends_of_long_prompts(long_target, drafter_folder, monkeypatch):
    prefilled, prefill = [], long_target.prefill
    monkeypatch.setattr(long_target, "prefill", lambda *a: prefilled.append(a[0].numel()) or prefill(*a))
    monkeypatch.setattr("ddtree.engine.sizing.CPU_BUDGETS", (1, 3))
    engine = Engine(long_target, None, load_drafter(drafter_folder, long_target), batch_size=4)
    engine.generate([text(3000), *PROMPTS], replace(GREEDY, max_tokens=2))
    assert 3000 < sum(prefilled) < 1.4 * 3000


def test_a_gpu_is_offered_budgets_that_fill_whole_tiles():
    gpu = torch.device("cuda")
    assert candidate_budgets(gpu, 1) == [1, 3, 7, 15, 31, 63, 127]
    assert {63, 126, 255} <= {3 * (budget + 1) for budget in candidate_budgets(gpu, 3)}


@pytest.mark.parametrize(
    ("prompts", "rounds", "advice"),
    [
        (PROMPTS, 0, "lower batch_size from 3"),
        (PROMPTS[:1], 0, "prefill_chunk"),
        (PROMPTS[1:2], 5, "max_tokens"),
    ],
)
def test_running_out_of_memory_names_the_setting_that_helps(target, monkeypatch, prompts, rounds, advice):
    def verify(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    deltas = Engine(target).stream(prompts, GREEDY)
    for _ in range(rounds):
        next(deltas)
    monkeypatch.setattr(target, "verify", verify)
    with pytest.raises(torch.OutOfMemoryError, match=advice) as error:
        next(deltas)
    assert ("max_tokens" in str(error.value)) == (advice == "max_tokens")
