"""Every node's logits against a transformers forward of its path."""

import random

import pytest
import torch

from ddtree import DDTreeError
from ddtree.target import load_target
from ddtree.tree import Tree
from tests.tiny import FAMILIES, GEMMA4_EXPERTS, OTHER_FAMILIES, VOCAB, WINDOW, save_target

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def make_tree(tokens, parents):
    depths = [[len(path_to(node, parent)) - 1 for node in range(len(parent))] for parent in parents]
    columns = (torch.tensor(x, device=DEVICE) for x in (tokens, parents, depths))
    return Tree(*columns, torch.zeros(0), max(map(max, depths)))


def path_to(node, parent):
    return [] if node < 0 else [*path_to(parent[node], parent), node]


def prefilled(target, texts, chunk=4):
    cache = target.new_cache(len(texts), 80)
    for slot, text in enumerate(texts):
        for start in range(0, len(text), chunk):
            target.prefill(
                torch.tensor([text[start : start + chunk]], device=DEVICE), cache.slot(slot), start
            )
    return cache


def verify_and_commit(target, cache, texts, tree, paths):
    """Returns the logits, and extends `texts` by the paths."""
    context = torch.tensor([len(text) for text in texts], device=DEVICE)
    verified = target.verify(tree, cache, context, int(context.max()))
    padded = torch.tensor([path + [0] * (tree.max_depth + 1 - len(path)) for path in paths], device=DEVICE)
    target.commit(verified, padded, torch.tensor([len(path) for path in paths], device=DEVICE))
    for text, tokens, path in zip(texts, tree.tokens, paths, strict=True):
        text += tokens[path].tolist()
    return target.lm_head(verified.hidden).cpu()


def check_rounds(target, oracle, rounds, size=7):
    rng = random.Random(0)
    texts = [[rng.randrange(VOCAB) for _ in range(n)] for n in (6, 1)]
    cache = prefilled(target, texts)
    off_first_branch = deepest = 0
    for _ in range(rounds):
        parents = [[-1] + [rng.randrange(max(0, i - 3), i) for i in range(1, size)] for _ in texts]
        tokens = [[rng.randrange(VOCAB) for _ in range(size)] for _ in texts]
        paths = [path_to(rng.randrange(3, size), parent) for parent in parents]
        off_first_branch += sum(path != list(range(len(path))) for path in paths)
        deepest = max(deepest, *(len(path_to(node, parent)) for parent in parents for node in range(size)))
        before = [list(text) for text in texts]
        logits = verify_and_commit(target, cache, texts, make_tree(tokens, parents), paths)
        for b, parent in enumerate(parents):
            for leaf in set(range(size)) - set(parent):
                path = path_to(leaf, parent)
                expected = oracle(torch.tensor([before[b] + [tokens[b][i] for i in path]])).logits[0]
                torch.testing.assert_close(logits[b, path], expected[-len(path) :], atol=1e-4, rtol=0)
    assert off_first_branch >= rounds
    assert deepest > WINDOW


# These two launch no kernel that qwen3_5_moe and llama don't, and Triton's interpreter is slow.
REPEATS = ("qwen3_5", "qwen3_next") if DEVICE == "cpu" else ()
CASES = [
    (family, kernels, rounds)
    for family in FAMILIES + OTHER_FAMILIES
    for kernels, rounds in [("torch", 4), ("numba", 4), ("triton", 2)]
    if not (kernels == "triton" and family in REPEATS)
]


@pytest.mark.parametrize(("family", "kernels", "rounds"), CASES)
def test_every_node_equals_a_plain_forward_of_its_path(checkpoint, family, kernels, rounds):
    if kernels == "triton":
        pytest.importorskip("triton")
    folder, oracle = checkpoint(family)
    check_rounds(
        load_target(folder, "cpu" if kernels == "numba" else DEVICE, "float32", kernels), oracle, rounds
    )


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "gemma4"])
def test_the_multimodal_wrapper(checkpoint, family):
    folder, oracle = checkpoint(family, wrapped=True)
    check_rounds(load_target(folder, DEVICE, "float32"), oracle, 2)


@pytest.mark.parametrize(
    "changes",
    [
        dict(tie_word_embeddings=True, attention_bias=True, mlp_bias=True),
        dict(
            rope_parameters=dict(
                rope_type="yarn", rope_theta=1e4, factor=4.0, original_max_position_embeddings=256
            )
        ),
    ],
)
def test_llama_variants(tmp_path, changes):
    oracle = save_target(tmp_path, "llama", **changes)
    check_rounds(load_target(tmp_path, DEVICE, "float32"), oracle, 2)


SMALL_GEMMA4 = dict(
    num_hidden_layers=6,
    layer_types=["sliding_attention", "sliding_attention", "full_attention"] * 2,
    num_kv_shared_layers=3,
    use_double_wide_mlp=True,
    attention_k_eq_v=False,
    hidden_size_per_layer_input=8,
    tie_word_embeddings=True,
)


@pytest.mark.parametrize(
    ("family", "changes", "kernels"),
    [
        ("gemma4", GEMMA4_EXPERTS, "torch"),
        ("gemma4", GEMMA4_EXPERTS, "triton"),
        ("gemma4", SMALL_GEMMA4, "auto"),
        ("gemma4_unified", {}, "auto"),
        ("qwen3_next", dict(mlp_only_layers=[1], norm_topk_prob=False), "auto"),
    ],
    ids=["gemma4 experts", "gemma4 experts in Triton", "small gemma4", "unified gemma4", "some dense layers"],
)
def test_variants_of_the_other_families(tmp_path, family, changes, kernels):
    if kernels == "triton":
        pytest.importorskip("triton")
    oracle = save_target(tmp_path, family, **changes)
    check_rounds(load_target(tmp_path, DEVICE, "float32", kernels), oracle, 2)


def test_a_long_prefill_equals_transformers(checkpoint):
    """Each pass has several of DeltaNet's chunks, and starts from the state that the last one left."""
    folder, oracle = checkpoint("qwen3_5")
    target = load_target(folder, DEVICE, "float32")
    tokens = torch.randint(VOCAB, (290,), generator=torch.Generator().manual_seed(0))
    logits = target.lm_head(target.read(tokens.to(DEVICE), chunk=150)[0])
    torch.testing.assert_close(logits.cpu(), oracle(tokens[None]).logits[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("window", [8, 2])
def test_a_sliding_window_is_measured_by_position(tmp_path, window):
    oracle = save_target(
        tmp_path, "qwen3", use_sliding_window=True, sliding_window=window, max_window_layers=1
    )
    check_rounds(load_target(tmp_path, DEVICE, "float32"), oracle, 5)


def test_deltanet_state_equals_plain_after_each_round(checkpoint):
    target = load_target(checkpoint("qwen3_5")[0], DEVICE, "float32")
    texts = [[9, 8, 7, 6, 5]]
    cache = prefilled(target, texts)
    for parent, path in [([-1, 0, 1, 2, 0], [0, 1, 2, 3]), ([-1], [0]), ([-1, 0, 0, 1], [0, 2])]:
        tokens = [len(texts[0]) + 10 * i for i in range(len(parent))]
        verify_and_commit(target, cache, texts, make_tree([tokens], [parent]), [path])
        plain = prefilled(target, texts, chunk=1)
        torch.testing.assert_close(cache.state, plain.state, atol=1e-5, rtol=1e-4)
        torch.testing.assert_close(cache.conv, plain.conv, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5", "gemma4"])
def test_taps_are_the_residual_stream(checkpoint, family):
    folder, oracle = checkpoint(family)
    tokens = torch.arange(10, 30)
    _, taps = load_target(folder, DEVICE, "float32").read(tokens.to(DEVICE), taps=(1, -1, 0), chunk=8)
    states = oracle(tokens[None], output_hidden_states=True).hidden_states
    torch.testing.assert_close(
        taps.cpu(), torch.cat([states[2], states[0], states[1]], -1)[0], atol=1e-4, rtol=0
    )


def test_an_unsupported_architecture_is_refused_by_name(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(DDTreeError, match="gpt2"):
        load_target(tmp_path)
