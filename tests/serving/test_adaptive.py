"""The adaptive tree, with a head beside the drafter, on blocks that predict one position."""

import shutil
from pkgutil import resolve_name
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from ddtree.builders.adaptive import ENGINE_NOISE, HEAD_FILE, VLLM_NOISE, Adaptive, AdaptiveHead
from ddtree.builders.adaptive.proposals import Sources
from ddtree.builders.adaptive.scorer import Scorer
from ddtree.builders.adaptive.table import ORDERS, NGramTable
from ddtree.serving.scheduling.sizing import Ladder, StepCosts
from tests import tiny
from tests.serving.cpu.syncs import watch
from tests.serving.harness import greedy, prompt, sharing

triton = pytest.importorskip("triton")
tl = triton.language
START = prompt(5)


def trusting_scorer():
    """Favours what the context or the table offers, or else the highest noise."""
    scorer = Scorer().requires_grad_(False)
    for parameter in scorer.parameters():
        parameter.zero_()
    scorer.direct.weight[0, [2, 2 + ORDERS, -1]] = torch.tensor([1.0, 4.0, 1.5])
    return scorer


@pytest.fixture(scope="module")
def served(models, tmp_path_factory):
    """The head's table knows the target's answer to START."""
    answer = models.target("hybrid")[1].generate(torch.tensor([START]), max_new_tokens=12, eos_token_id=None)[
        0
    ]
    top = answer[len(START) :, None]
    table = NGramTable.count([(answer, top, torch.ones_like(top).float())], tiny.VOCAB, 1000)
    drafter = shutil.copytree(models.drafter("dflash"), tmp_path_factory.mktemp("fitted") / "drafter")
    AdaptiveHead(Sources(tiny.VOCAB, table, noise=ENGINE_NOISE), trusting_scorer()).save(drafter / HEAD_FILE)
    options = dict(tree="adaptive", block_size=2, width=tiny.VOCAB, kernels="triton")
    with models.serve("hybrid", "dflash", dict(model=str(drafter), speculator_options=options)) as engine:
        yield engine


def depths(served, start, params):
    """Of the paths accepted with no steering."""
    served.expect([])
    (output,) = served.generate([start], params)
    served.check_logprobs(output)
    return [len(r.path) - 1 for r in served.rounds]


def test_the_table_drafts_past_the_block(served):
    assert max(depths(served, START, greedy(12))) > 3


def test_the_context_drafts_past_the_block(served):
    assert max(depths(served, [7] * 12, greedy(12, allowed_token_ids=[7]))) > 2


def test_candidates_are_ranked_with_the_samplers_noise(served):
    """At this temperature the noise mostly picks the token, and a blind tree hits in one round of ten."""
    accepted = depths(served, prompt(3), greedy(16, temperature=2.0, seed=3))
    assert accepted.count(0) <= len(accepted) / 2


def test_no_more_nodes_are_built_than_a_step_of_that_load_verifies(served, monkeypatch):
    speculator = served.runner.speculator
    compilation = speculator.vllm_config.compilation_config
    monkeypatch.setattr(speculator, "ladder", Ladder.from_table([0, 9, 9, 3, 3], depth=1, max_tokens=40))
    monkeypatch.setattr(compilation, "decode_cudagraph_capture_request_sizes", [1, 4])
    assert speculator._most_nodes(4) == 9  # The graph for four serves two.
    monkeypatch.setattr(compilation, "decode_cudagraph_capture_request_sizes", [1, 2, 4])
    assert [speculator._most_nodes(requests) for requests in (2, 4)] == [9, 3]

    monkeypatch.setattr(speculator, "_most_nodes", lambda requests: 3)
    assert max(depths(served, START, greedy(6))) == 3
    assert all(done.tokens[3:] == [-1] * 6 for done in served.rounds)


def test_the_builder_makes_no_host_sync(served):
    with watch() as seen:
        served.generate([prompt(3)], greedy(2, temperature=1.0))
    assert {"grow.py", "passages.py"} <= seen.files
    assert not seen.syncs


@pytest.mark.parametrize("fp64", [False, True])
def test_the_noise_given_to_builders_predicts_the_sampler(fp64):
    from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample

    torch.manual_seed(0)
    rows, logits = torch.arange(8), torch.randn(8, 300) / 10
    seeds, positions, tokens = (
        torch.randint(-(2**62), 2**62, (8,)),
        5 * rows,
        torch.randperm(300).repeat(8, 1),
    )
    drawn = gumbel_sample(logits, rows, torch.ones(8), seeds, positions, False, False, use_fp64=fp64)
    noise = VLLM_NOISE[fp64](seeds[:, None], positions[:, None], tokens)
    assert torch.equal(tokens[rows, (logits.gather(1, tokens) + noise).argmax(1)], drawn)


@triton.jit
def fill_noise(out_ptr, seed, position, NOISE: tl.constexpr):
    tokens = tl.arange(0, 256)
    tl.store(out_ptr + tokens, NOISE(seed, position, tokens))


@pytest.mark.parametrize("fp64", [False, True])
def test_the_noise_without_vllm_is_vllms(fp64):
    noise, out = VLLM_NOISE[fp64], torch.empty(256)
    for seed, position in ((-(2**62) - 5, 7), (2**40 + 3, 900_000)):
        fill_noise[(1,)](out, seed, position, resolve_name(noise.in_triton))
        expected = noise(torch.tensor(seed), torch.tensor(position), torch.arange(256))
        torch.testing.assert_close(out, expected, atol=1e-4, rtol=1e-4)


def test_no_node_holds_a_token_that_ends_the_request(served):
    answer = served.greedy(START, 4)[len(START) :]
    for stop_token_ids in ([], answer[-1:]):
        depths(served, START, greedy(4, stop_token_ids=stop_token_ids))
        assert (answer[-1] in served.rounds[0].tokens) == (not stop_token_ids)


def test_with_no_tree_named_a_builder_that_costs_more_than_it_gains_gives_way(models, logged, monkeypatch):
    from ddtree.serving.drafting.speculator import TreeSpeculator
    from ddtree.serving.startup import tree_choice
    from tests.serving.cpu.graphs import Graph, Recorder

    def switch_to_ddtree(*args, original=TreeSpeculator.switch_to_ddtree):
        with Recorder():
            original(*args)

    def build_seconds(speculator, builder, original=tree_choice._build_seconds):
        assert original(speculator, builder) > 0
        return 1e3 * isinstance(builder, Adaptive)

    monkeypatch.setattr(TreeSpeculator, "switch_to_ddtree", switch_to_ddtree)
    changes = dict(_build_seconds=build_seconds, can_capture=bool, capture=lambda step, _: step, REPEATS=1)
    for name, value in changes.items():
        monkeypatch.setattr(tree_choice, name, value)
    options = dict(tree=None, size="auto", kernels="triton")
    settings = sharing(size=2, requests=1)
    settings["speculation"] = dict(num_speculative_tokens=2, speculator_options=options)
    with models.serve("dense", "dflash", **settings) as engine:
        assert any("so ddtree is served" in line for line in logged)
        assert engine.runner.speculator.serving.tree == "ddtree"
        engine.runner.unsent["step_costs"] = StepCosts({0: {1: 9.0}, 2: {1: 1.0}})
        replays = Graph.replays
        monkeypatch.setattr(Adaptive, "__call__", None)
        engine.check_greedy([prompt(5)], 8)
        assert Graph.replays > replays and any(len(done.path) > 1 for done in engine.rounds)
        # The graphs hold the new builder, whose chances are the drafter's own.
        speculator = engine.runner.speculator
        best = speculator.built[0, 3, 1].view(torch.float64)
        assert float(best) == pytest.approx(float(speculator.drafted(1).logq[0, 0, 0, 0].exp()))


@pytest.mark.parametrize(
    ("named", "share", "gives_way"), [(False, 0.02, False), (False, 0.2, True), (True, 0.2, False)]
)
def test_only_an_unnamed_tree_gives_way_and_only_if_it_is_dear(models, monkeypatch, named, share, gives_way):
    from ddtree.serving.startup import tree_choice
    from tests.serving.test_config import configure

    config = configure(models, options=dict(tree="adaptive" if named else None))
    runner = MagicMock()
    runner.speculator.config = config.speculative_config.speculator_config
    monkeypatch.setattr(tree_choice, "get_tp_group", lambda: SimpleNamespace(broadcast_object=float))
    monkeypatch.setattr(
        tree_choice, "_build_seconds", lambda speculator, builder: share * (builder is speculator.builder)
    )
    assert tree_choice.drop_dear_builder(runner, StepCosts({0: {1: 0.8}, 9: {1: 1.0}})) == gives_way
    assert runner.speculator.switch_to_ddtree.called == gives_way


def test_an_unnamed_tree_with_no_kernels_on_a_gpu_gives_way_before_any_timing(models, logged, monkeypatch):
    monkeypatch.setattr("ddtree.serving.drafting.speculator.can_capture", bool)
    with models.serve("dense", "dflash", dict(speculator_options=dict(tree=None, kernels="torch"))) as engine:
        assert engine.runner.speculator.serving.tree == "ddtree"
        engine.check_greedy([prompt(5)], 6)
    assert any("has no kernels here" in line for line in logged)
