from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch

from ddtree import DDTreeError, Engine, SamplingParams
from ddtree.analysis.replay import replay
from ddtree.builders import TreeSpec
from ddtree.builders.adaptive import ENGINE_NOISE, HEAD_FILE, Adaptive, AdaptiveHead
from ddtree.builders.adaptive.beam import beam_search
from ddtree.builders.adaptive.head import general_scorer
from ddtree.builders.adaptive.proposals import Sources
from ddtree.builders.adaptive.scorer import Scorer
from ddtree.builders.adaptive.table import NGramTable
from ddtree.drafters import load_drafter
from ddtree.kernels.backend import TORCH, triton_kernels
from ddtree.kernels.sampling.noise_ref import gumbel_noise
from ddtree.recordings import Trace
from ddtree.target import load_target
from ddtree.training.head.scorer import fit_scorer
from ddtree.tree import Lattice
from tests.tiny import VOCAB, drafter_config, random_adapter, save_drafter

GREEDY = SamplingParams(max_tokens=30, temperature=0, ignore_eos=True)
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def make_builder(name, depth, budget, width, head):
    return TreeSpec(name, budget, width).builder(depth, head)


def on(device, *parts):
    return [
        replace(part, **{name: t.to(device) for name, t in vars(part).items() if torch.is_tensor(t)})
        for part in parts
    ]


def accept_length(traces, name, budget, head=None):
    builder = make_builder(name, traces[0].lattice.tokens.shape[1], budget, None, head)
    rounds = [replay(trace, [builder])[0].emitted for trace in traces]
    return sum(map(sum, rounds)) / sum(map(len, rounds))


def trace_of(tokens, logits, temperature=0.0, seed=0):
    """logits [output tokens, depth, vocabulary]"""
    return Trace(
        "test", tokens, len(tokens) - len(logits), seed, temperature, Lattice.from_logits(logits, 24)
    )


def random_head():
    torch.manual_seed(0)
    texts = [(torch.randint(12, (400,)), torch.randint(VOCAB, (399, 2)), torch.rand(399, 2) / 2)]
    table = NGramTable.unpack(NGramTable.count(texts, VOCAB, 500).pack())
    return AdaptiveHead(Sources(VOCAB, table, noise=ENGINE_NOISE), Scorer().requires_grad_(False))


def paths(tree, row):
    """Each node's tokens from the root, with its score."""
    found = {0: ()}
    for node, (parent, token) in enumerate(
        zip(tree.parent[row].tolist(), tree.tokens[row].tolist(), strict=True)
    ):
        if parent >= 0:
            found[node] = (*found[parent], token)
            assert tree.depth[row, node] == len(found[node]) <= tree.max_depth
    return {path: float(tree.score[row, node]) for node, path in found.items()}


def random_round(width, states, temperature, anchors=(0, 1, 20, 48), length=50):
    torch.manual_seed(1)
    logq, ids = (2 * torch.randn(length - 1, 4, states, VOCAB)).log_softmax(-1).topk(40)
    logq[:, 2, :, 10:] = -torch.inf
    lattice = Lattice(ids, logq, torch.randint(states, ids.shape)).narrow(width)
    trace = Trace("test", torch.randint(6, (length,)), 1, -7, temperature, lattice)
    return trace.at(torch.tensor(anchors), room=30)


def assert_same_trees(tree, expected):
    for row in range(len(tree.tokens)):
        assert paths(tree, row) == pytest.approx(paths(expected, row), abs=1e-4)
    torch.testing.assert_close(tree.score.cpu(), expected.score, atol=1e-4, rtol=0)


@pytest.mark.parametrize("fitted", [False, True])
@pytest.mark.parametrize(
    ("budget", "width", "states", "temperature"),
    [(1, None, 1, 0.0), (16, None, 1, 0.7), (16, 2, 1, 0.0), (40, None, 5, 1.3), (70, None, 1, 0.0)],
)
def test_the_compiled_search_equals_the_beam_search(fitted, budget, width, states, temperature):
    builder = make_builder("adaptive", 4, budget, width, random_head() if fitted else None)
    lattice, history = random_round(builder.width, states, temperature)
    with mock.patch("ddtree.builders.adaptive.builder.beam_search", side_effect=AssertionError):
        tree = builder(lattice, history, TORCH)
    assert all(len(paths(tree, row)) == budget + 1 for row in range(4))
    assert_same_trees(
        tree, beam_search(lattice, replace(history, max_position=70), builder.head, builder.limits)
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("fitted", "context", "budget", "width", "states", "temperature", "anchors"),
    [
        (True, True, 19, None, 5, 1.3, (48,)),  # a level fills its beam
        (True, True, 5, 2, 1, 0.0, (0, 2100)),  # one token of text, and more than the window
        (True, False, 3, None, 1, 0.7, (1,)),
        (False, True, 7, None, 1, 0.7, (20, 1)),
    ],
)
def test_the_triton_kernels_equal_the_compiled_search(
    fitted, context, budget, width, states, temperature, anchors
):
    head = random_head() if fitted else AdaptiveHead.unfitted(VOCAB)
    head = replace(head, sources=replace(head.sources, context=context))
    builder = make_builder("adaptive", 4, budget, width, head)
    given = random_round(builder.width, states, temperature, anchors, max(anchors) + 2)
    tree = replace(builder, head=head.to(DEVICE))(*on(DEVICE, *given), triton_kernels())
    assert_same_trees(tree, builder(*given, TORCH))


@pytest.mark.parametrize("nodes", [0, 5])
def test_fewer_nodes_are_the_first_of_the_whole_tree(nodes):
    builder = make_builder("adaptive", 4, 40, None, random_head())
    given = random_round(builder.width, 1, 0.7, (20,), 22)
    whole = builder(*given, TORCH)
    tree = replace(builder, head=builder.head.to(DEVICE))(*on(DEVICE, *given), triton_kernels(), nodes)
    assert tree.max_depth == nodes
    for field in ("tokens", "parent", "depth", "score"):
        torch.testing.assert_close(getattr(tree, field).cpu(), getattr(whole, field)[:, : nodes + 1])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_triton_kernels_pass_the_block_and_pad_a_tree_that_runs_out():
    builder = make_builder("adaptive", 1, 17, None, AdaptiveHead.unfitted(VOCAB))
    logits = torch.full((1, 1, VOCAB), -torch.inf).index_fill(2, torch.tensor([5]), 0)
    given = replace(trace_of(torch.arange(20).repeat(3)[:46], logits), stop_ids=(0,)).at(torch.tensor([0]))
    tree = builder(*on(DEVICE, *given), triton_kernels())
    assert tree.tokens[0].tolist() == [*range(4, 20), 0, 0]
    assert tree.parent[0].tolist() == [*range(-1, 15), -1, -1]
    assert_same_trees(tree, builder(*given, TORCH))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda tree: tree, None),
        (lambda tree: replace(tree, score=tree.score * 1.1), "other scores"),
        (lambda tree: replace(tree, parent=tree.parent.clamp(max=0)), "other nodes"),
        (lambda tree: 1 / 0, "failed to run.*division by zero"),
    ],
)
def test_kernels_that_fail_their_check_give_way_to_the_beam_search(monkeypatch, fault, message):
    from ddtree.builders.adaptive import on_gpu

    monkeypatch.setattr(on_gpu, "grow", lambda *given: fault(beam_search(*given)))
    with pytest.warns(UserWarning, match=message) if message else nullcontext():
        assert on_gpu.kernels_work(random_head(), torch.device("cpu")) == (message is None)


def test_a_narrow_tree_grows_from_the_adapters_lattice_of_all_the_candidates():
    head = replace(random_head(), adapter=random_adapter())
    builder = make_builder("adaptive", 4, 5, 2, head)
    torch.manual_seed(1)
    lattice, history = trace_of(torch.randint(6, (9,)), torch.randn(8, 4, VOCAB)).at(torch.tensor([7]))
    expected = beam_search(head.adapter.adapt(lattice, history.anchor), history, head, builder.limits)
    assert (builder.width, builder.limits.width) == (64, 2)
    assert paths(expected, 0).keys() != paths(beam_search(lattice, history, head, builder.limits), 0).keys()
    assert_same_trees(builder(lattice, history, TORCH), expected)


def test_a_repeat_is_followed_past_the_block():
    trace = trace_of(torch.arange(20).repeat(8), torch.randn(120, 3, VOCAB))
    assert accept_length([trace], "adaptive", 32) > 8 > 2 > accept_length([trace], "ddtree", 32)


def test_the_table_gives_each_parent_its_own_children():
    generator = torch.Generator().manual_seed(0)

    def text(length):  # every other token is one of two, and decides the next
        tokens = []
        for step, choice in enumerate(torch.randint(2, (length // 2,), generator=generator).tolist()):
            tokens += [4 * (step % 20) + choice, 4 * (step % 20) + 2 + choice]
        return torch.tensor(tokens)

    def marginals(tokens):
        ahead = (2 * torch.arange(1, len(tokens) + 4) % 80).unfold(0, 4, 1)[: len(tokens) - 1, :, None]
        return torch.full((len(tokens) - 1, 4, VOCAB), -9.0).scatter(2, ahead + torch.arange(2), 0.0)

    corpus = text(800)
    table = NGramTable.count([(corpus, corpus[1:, None], torch.ones(799, 1))], VOCAB, 1000)
    fit, test = ([trace_of(tokens, marginals(tokens))] for tokens in (text(200), text(200)))
    sources = Sources(VOCAB, table, context=False)
    head = AdaptiveHead(sources, fit_scorer(fit, sources, 150, 0))
    assert accept_length(test, "adaptive", 12, head) > 1.15 * accept_length(test, "ddtree", 12)


def test_the_samplers_noise_picks_the_candidates():
    torch.manual_seed(0)
    logits = torch.full((303, VOCAB), -30.0).scatter(1, torch.rand(303, VOCAB).argsort()[:, :16], 0.0)
    noise = gumbel_noise(torch.tensor(5), torch.arange(303)[:, None], torch.arange(VOCAB))
    tokens = torch.cat([torch.tensor([0]), (logits + noise).argmax(-1)[:300]])
    trace = trace_of(tokens, logits.unfold(0, 4, 1).mT, temperature=1.0, seed=5)
    shared, blind = (
        AdaptiveHead(Sources(VOCAB, context=False, noise=noise)) for noise in (ENGINE_NOISE, None)
    )
    assert accept_length([trace], "adaptive", 8, shared) > 1.25 * accept_length([trace], "adaptive", 8, blind)


def test_calibration_beats_the_chain_for_an_underconfident_drafter():
    def underconfident(length, seed):
        """Its first candidate is right 90% of the time at every depth and states 60%; else the second is."""
        generator, vocab = torch.Generator().manual_seed(seed), 5000
        tokens = torch.randint(vocab, (length + 16,), generator=generator)
        truth = tokens[1:].unfold(0, 15, 1)[:length, :, None]
        wrong = (torch.rand(length, 15, 1, generator=generator) > 0.9).long()
        ids = (truth + torch.arange(4) - wrong)[:, :, None] % vocab
        logq = torch.tensor([0.6, 0.2, 0.1, 0.05]).log().expand(ids.shape)
        return Trace("test", tokens[: length + 1], 1, 0, 0.0, Lattice(ids, logq, torch.zeros_like(ids)))

    sources = Sources(5000)
    head = AdaptiveHead(
        sources, fit_scorer([underconfident(400, seed) for seed in range(3)], sources, 300, 0)
    )
    # At every anchor, not only where rounds start, since one spare node is worth less than that luck.
    test, matched = underconfident(600, 9), {}
    for name in ("ddtree", "chain", "adaptive"):
        anchors = torch.arange(580)
        tree = make_builder(name, 15, 16, None, head)(*test.at(anchors), TORCH)
        node, matched[name] = torch.zeros(580, 1).long(), 0
        for truth in test.future(anchors, 16).T:
            found, child = ((tree.parent == node) & (tree.tokens == truth[:, None])).max(1, keepdim=True)
            node, matched[name] = torch.where(found, child, -2), matched[name] + int(found.sum())
    assert matched["ddtree"] < 0.8 * matched["chain"] < matched["chain"] < matched["adaptive"]


@pytest.mark.parametrize(("temperature", "adapted"), [(0, False), (0.8, False), (0, True), (0.8, True)])
def test_live_decoding_is_lossless_and_equals_replay(checkpoint, tmp_path, temperature, adapted):
    target = load_target(checkpoint("qwen3_5")[0], "cpu")
    drafter, head = load_drafter(save_drafter(tmp_path), target), random_head()
    head = replace(head, adapter=random_adapter() if adapted else None)
    params, prompts = replace(GREEDY, temperature=temperature, seed=2), [[5, 6, 7, 5, 6], [9]]
    engine = Engine(target, None, drafter, "adaptive", 150, head=head)
    for live, plain in zip(
        engine.generate(prompts, params), Engine(target).generate(prompts, params), strict=True
    ):
        assert live.token_ids == plain.token_ids
        assert live.rounds < plain.rounds
        tokens, start = torch.tensor(live.prompt_token_ids + live.token_ids), len(live.prompt_token_ids)
        taps = target.read(tokens, drafter.taps)[1]
        lattice = drafter.lattices_at(tokens, taps, torch.arange(start - 1, len(tokens) - 1), 5, 64)
        (rounds,) = replay(
            Trace("test", tokens, start, 2, temperature, lattice), [engine.speculation.builder]
        )
        assert rounds.emitted.tolist() == live.accept_lengths


def test_a_round_of_building_makes_no_host_sync():
    trace, meta = trace_of(torch.randint(6, (50,)), torch.randn(49, 4, VOCAB)), torch.device("meta")
    lattice, history = on(meta, *trace.at(torch.tensor([3, 9])))
    head = replace(random_head(), adapter=random_adapter())
    tree = make_builder("adaptive", 4, 3, None, head.to(meta))(lattice, history, TORCH)
    assert tree.tokens.shape == (2, 4)


def test_the_head_beside_the_drafter_is_used(checkpoint, tmp_path):
    head = random_head()
    head.save(save_drafter(tmp_path) / HEAD_FILE)

    def loaded(**options):
        return Engine.from_pretrained(
            checkpoint("llama")[0], tmp_path, "adaptive", 4, **options
        ).speculation.builder.head

    torch.testing.assert_close(loaded().scorer.state_dict(), head.scorer.state_dict())
    torch.testing.assert_close(vars(loaded().sources.table), vars(head.sources.table))
    torch.testing.assert_close(loaded(head="unfitted").scorer.state_dict(), general_scorer().state_dict())
    with pytest.raises(DDTreeError, match="vocabulary of 96"):
        AdaptiveHead.load(tmp_path / HEAD_FILE, 97)
    with pytest.raises(DDTreeError, match="can't read the head"):
        loaded(head=tmp_path / "absent.head")
    (tmp_path / "zeroed.head").write_bytes((tmp_path / HEAD_FILE).read_bytes()[:-99] + bytes(99))
    for name in ("config.json", "zeroed.head"):
        with pytest.raises(DDTreeError, match=f"{name} is damaged"):
            loaded(head=tmp_path / name)
    head.sources.table.tokens[0, 0] = VOCAB
    head.save(tmp_path / HEAD_FILE)
    with pytest.raises(DDTreeError, match="out of range"):
        loaded()


@pytest.mark.parametrize(
    ("cost", "budget"),
    [(lambda nodes: 1 + 10 * nodes, 0), (lambda nodes: 1 if nodes <= 7 else 9, 7), (lambda nodes: 1, 31)],
)
def test_without_a_budget_the_fastest_is_chosen(checkpoint, tmp_path, monkeypatch, cost, budget):
    def round_seconds(target, drafter, builders, *args, **kwargs):
        return [[cost(builder.budget if builder else 0)] for builder in builders]

    monkeypatch.setattr("ddtree.engine.sizing.round_seconds", round_seconds)
    folder = checkpoint("llama")[0]
    engine = Engine.from_pretrained(folder, save_drafter(tmp_path), "adaptive", device="cpu")
    (output,) = engine.generate([[5, 6]], GREEDY)
    assert engine.budget == budget
    assert output.token_ids == Engine(engine.target).generate([[5, 6]], GREEDY)[0].token_ids


@pytest.mark.parametrize("is_dear", [False, True])
def test_on_a_cpu_the_adapter_is_used_only_if_it_pays(checkpoint, tmp_path, monkeypatch, is_dear):
    """This one adds a tenth to a round's tokens."""
    clock = [0.0]

    def search(builder, lattice, history, kernels):
        clock[0] += (0.4 if is_dear else 0.01) * bool(builder.head.adapter)
        tree = TreeSpec("ddtree", builder.budget).builder(4)(lattice, history, kernels)
        return replace(tree, score=torch.full_like(tree.score, -0.1 * (not builder.head.adapter)))

    monkeypatch.setattr(Adaptive, "__call__", search)
    monkeypatch.setattr("ddtree.engine.sizing.perf_counter", lambda: clock[0])
    monkeypatch.setattr(
        "ddtree.engine.sizing.round_seconds", lambda _, __, each, *a, **k: [[1.0]] * len(each)
    )
    target = load_target(checkpoint("llama")[0], "cpu")
    head = replace(random_head(), adapter=random_adapter())
    engine = Engine(target, None, load_drafter(save_drafter(tmp_path), target), head=head)
    engine.generate([[5, 6]], GREEDY)
    assert (engine.speculation.builder.head.adapter is None) == is_dear


@pytest.mark.parametrize(("causal", "block_size"), [(True, 4), (False, 5)])
def test_a_causal_drafter_drafts_no_deeper_than_the_chosen_tree(
    checkpoint, tmp_path, monkeypatch, causal, block_size
):
    def round_seconds(target, drafter, builders, *args, **kwargs):
        return [[1 if builder and builder.budget == 3 else 99] for builder in builders]

    monkeypatch.setattr("ddtree.engine.sizing.round_seconds", round_seconds)
    drafter = save_drafter(tmp_path, drafter_config(is_causal=causal))
    engine = Engine.from_pretrained(checkpoint("llama")[0], drafter, device="cpu")
    (output,) = engine.generate([[5, 6]], GREEDY)
    assert (engine.budget, engine.speculation.block_size) == (3, block_size)
    assert output.token_ids == Engine(engine.target).generate([[5, 6]], GREEDY)[0].token_ids
