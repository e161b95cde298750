"""Other trainers' checkpoints draft in vLLM what they draft in the standalone engine."""

from contextlib import contextmanager

import pytest
import torch

from ddtree.drafters.shortlist import save_shortlist
from tests import tiny
from tests.drafters.common import DFLASH2, dspark, in_layout, paths, random_tensors, save_random
from tests.serving.harness import greedy, prompt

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


@pytest.mark.parametrize(("layout", "kind"), [("torchspec", "gated"), ("speculators", "rnn")])
def test_dspark_in_other_trainers_layouts(models, tmp_path, layout, kind):
    """TorchSpec renames tensors, ships an embedding, and states neither the head size nor the block."""
    raw = tiny.drafter_config(**dspark(kind, architectures=["Qwen3DSparkModel"]), **SCALES)
    config, tensors = in_layout(layout, raw, random_tensors(raw))
    if layout == "torchspec":
        del config["head_dim"]
        tensors["embed_tokens.weight"] = torch.randn(tiny.VOCAB, tiny.HIDDEN)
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


def test_the_shortlist_beside_the_drafter_can_be_turned_off(models, tmp_path):
    from ddtree.serving.startup.draft_config import shortlist_ids
    from tests.serving.test_refusals import configure

    save_shortlist(save_random(tmp_path) / "shortlist.json", torch.tensor([7, 3]))
    usual = configure(models, speculation=dict(model=str(tmp_path)))
    off = configure(models, speculation=dict(model=str(tmp_path), speculator_options=dict(shortlist=False)))
    assert shortlist_ids(usual.speculative_config).tolist() == [3, 7]
    assert shortlist_ids(off.speculative_config) is None
