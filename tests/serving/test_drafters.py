"""Other trainers' checkpoints draft in vLLM what they draft in the standalone engine."""

import shutil
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file

from ddtree.drafters.shortlist import save_shortlist
from tests import tiny
from tests.drafters.common import DFLASH2, dspark, in_layout, paths, random_tensors, save_random
from tests.serving.cpu import syncs
from tests.serving.harness import greedy, prompt, vllm

# What a trainer leaves in a drafter's config when it starts from a copy of Qwen3.5's.
COPIED = dict(
    model_type="qwen3_5_text",
    partial_rotary_factor=0.25,
    rope_parameters=dict(
        rope_type="default",
        rope_theta=1e3,
        partial_rotary_factor=0.25,
        mrope_section=[1, 1, 0],
        mrope_interleaved=True,
    ),
    rope_theta=None,
    layer_types=["full_attention"] * 2,
    linear_conv_kernel_dim=4,
    num_experts=8,
)
SCALES = dict(input_embedding_scale=2.0, output_multiplier=1.5, final_logit_softcapping=4.0)


@contextmanager
def serve(models, drafter, options=None, speculation=None, **settings):
    keys = dict(model=str(drafter), speculator_options=options or {}) | (speculation or {})
    with models.serve("dense", speculation=keys, **settings) as served:
        served.drafter = drafter
        yield served


def unsteered_trees(served):
    """Each round's paths of tokens, with the lattice that they came from."""
    served.expect([])
    served.generate([prompt(5)], greedy(5))
    drafts = served.llm.collective_rpc(lambda worker: worker.probe.drafts)[0]
    assert len(served.rounds) > 2
    for done, (_, lattice) in zip(served.rounds, drafts, strict=False):
        tree = [()]
        for token, parent in zip(done.tokens, done.parent[1:], strict=True):
            tree.append((*tree[parent], token))
        yield tree[1:], lattice


def test_dflash2_gives_each_parent_its_selectors_children(models, tmp_path):
    drafting = tiny.drafter_config()["dflash_config"] | DFLASH2 | SCALES
    windows = dict(layer_types=["sliding_attention"] * 2, sliding_window=8, is_causal=False)
    drafter = save_random(tmp_path, architectures=["DFlash2DraftModel"], dflash_config=drafting, **windows)
    with serve(models, drafter) as served:
        served.check_greedy([prompt(5), prompt(14)], 8)
        assert any(r.branched for r in served.rounds)
        served.check_drafts()

        first_children = []
        for tree, lattice in unsteered_trees(served):
            assert set(tree) <= paths(lattice).keys()
            eldest = {path[0]: path[1] for path in reversed(tree) if len(path) == 2}
            first_children.append(set(eldest.values()))
        assert max(map(len, first_children)) > 1  # Without the selector, siblings would share their best.


@pytest.mark.parametrize(
    ("layout", "kind"), [("torchspec", "gated"), ("speculators", "rnn"), ("deepspec", "vanilla")]
)
def test_dspark_in_other_trainers_layouts(models, tmp_path, layout, kind):
    """TorchSpec renames tensors, ships an embedding, and states neither the head size nor the block.

    DeepSpec's config is a copy of its target's.
    """
    raw = tiny.drafter_config(**dspark(kind, architectures=["Qwen3DSparkModel"]), **SCALES)
    config, tensors = in_layout(layout, raw, random_tensors(raw))
    if layout == "torchspec":
        del config["head_dim"]
        tensors["embed_tokens.weight"] = torch.randn(tiny.VOCAB, tiny.HIDDEN)
    elif layout == "deepspec":
        config = {key: value for key, value in (config | COPIED).items() if value is not None}
    else:
        proposals = [dict(proposal_type="greedy", speculative_tokens=5)]
        config["speculators_config"] = dict(proposal_methods=proposals, verifier=dict(name_or_path="target"))
    with serve(models, tiny.save_drafter(tmp_path, config, tensors), dict(block_size=4)) as served:
        served.check_greedy([prompt(5), prompt(9)], 8)
        assert any(r.branched for r in served.rounds)
        served.check_drafts(block_size=4)


def test_a_shortlist_on_two_ranks(models, tmp_path):
    """Its tokens lie unevenly in the ranks' halves of the lm_head. The drafter also has scales and YaRN."""
    yarn = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=32)
    drafter = save_random(tmp_path / "drafter", rope_scaling=yarn, **SCALES)
    shortlist = torch.arange(2, tiny.VOCAB - 20)
    save_shortlist(tmp_path / "shortlist.json", shortlist)
    options = dict(shortlist=str(tmp_path / "shortlist.json"))
    with serve(
        models, drafter, options, dict(draft_tensor_parallel_size=2), tensor_parallel_size=2
    ) as served:
        offered = {path[-1] for tree, _ in unsteered_trees(served) for path in tree}
        assert offered <= set(shortlist.tolist())
        save_shortlist(drafter / "shortlist.json", shortlist)  # for the standalone engine
        served.check_drafts()


def test_a_shortlist_follows_the_targets_weights(models, tmp_path):
    """Graphs hold the address of its rows. The new lm_head is the old one with its rows reversed."""
    drafter = save_random(tmp_path / "drafter")
    save_shortlist(drafter / "shortlist.json", torch.arange(2, tiny.VOCAB - 20))
    target = shutil.copytree(models.target("dense")[0], tmp_path / "target")
    weights = load_file(target / "model.safetensors")
    weights["lm_head.weight"] = weights["lm_head.weight"].flip(0)
    save_file(weights, target / "model.safetensors", metadata={"format": "pt"})

    with serve(models, drafter) as served:
        rows = served.runner.speculator.lm_head.layer.weight
        address = rows.data_ptr()
        served.llm.collective_rpc("reload_weights", kwargs=dict(weights_path=str(target)))
        served.folder = target
        served.expect([])
        served.generate([prompt(5)], greedy(5))
        served.check_drafts()
        assert served.runner.speculator.lm_head.layer.weight.data_ptr() == address


def save_overflowing(folder, **keys):
    """A bfloat16 drafter whose first MLP gives more than float16 can hold."""
    raw = tiny.drafter_config(torch_dtype="bfloat16", **keys)
    tensors = random_tensors(raw)
    for name in ("up_proj", "down_proj"):
        tensors[f"layers.0.mlp.{name}.weight"] *= 1000
    return tiny.save_drafter(folder, raw, {name: tensor.bfloat16() for name, tensor in tensors.items()})


@pytest.mark.skipif(vllm.__version__.startswith("0.35"), reason="it runs a drafter in the target's dtype")
def test_a_bfloat16_drafter_stays_so_beside_a_float16_target(models, tmp_path):
    drafter = save_overflowing(tmp_path, **dspark("gated", sample_from_anchor=True))
    with serve(models, drafter, dtype="float16") as served:
        served.expect([])
        served.generate([prompt(5)], greedy(6))
        speculator = served.runner.speculator
        assert (served.runner.dtype, speculator.dtype) == (torch.float16, torch.bfloat16)
        assert served.rounds and all(min(done.tokens) >= 0 for done in served.rounds)
        assert speculator.finite_watch.not_finite == 0


def test_drafts_that_are_not_finite_are_counted_and_logged_with_no_wait(models, tmp_path, monkeypatch):
    from ddtree.serving.drafting import watch

    said = []
    monkeypatch.setattr(watch.logger, "warning", lambda message, *args: said.append(message % args))
    raw = tiny.drafter_config()
    tensors = random_tensors(raw)
    tensors["norm.weight"][0] = torch.inf
    with serve(models, tiny.save_drafter(tmp_path, raw, tensors)) as served:
        served.expect([])
        with syncs.watch() as seen:
            (output,) = served.generate([prompt(5)], greedy(12))
        served.check_logprobs(output)
        counted = served.runner.speculator.finite_watch
        assert counted.not_finite == counted.drafts > 10
    assert [message.split(" drafts were not finite")[0] for message in said] == ["1 of 1", "10 of 10"]
    assert "watch.py" in seen.files and not seen.syncs
