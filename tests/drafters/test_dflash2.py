import pytest
import torch
import transformers

from ddtree.drafters import load_drafter
from ddtree.target import load_target
from tests.drafters.common import (
    DFLASH2,
    greedy_path,
    hidden_in,
    history,
    logits_of,
    paths,
    random_tensors,
    random_text,
)
from tests.tiny import MASK, drafter_config, save_drafter


@pytest.mark.parametrize("suffix", ["", ".weight"])
def test_it_matches_the_dflash_package(tmp_path, checkpoint, suffix):
    reference = pytest.importorskip("dflash.model")
    target = load_target(checkpoint("qwen3")[0], "cpu")
    sliding = dict(layer_types=["sliding_attention"] * 2, sliding_window=8, use_sliding_window=True)
    config = drafter_config(**DFLASH2, **sliding, is_causal=False)
    tensors = {name + suffix * name.endswith("codebook"): t for name, t in random_tensors(config).items()}
    drafter = load_drafter(save_drafter(tmp_path, config, tensors), target)
    oracle = reference.DFlash2DraftModel(transformers.Qwen3Config.from_pretrained(tmp_path)).eval()
    oracle.load_state_dict({name + ".weight" * name.endswith("codebook"): t for name, t in tensors.items()})
    oracle.requires_grad_(False)

    tokens, taps = random_text(21)
    state = drafter.new_state(1, 32, 5)
    state.prefill(0, 0, tokens[None, :20], taps[None, :20])
    block = target.embed(torch.tensor([[tokens[20], *[MASK] * 4]]))
    hidden = oracle(position_ids=torch.arange(25)[None], noise_embedding=block, target_hidden=taps[None, :20])
    hidden = hidden[:, 1:]
    logits = oracle.compute_logits(hidden, target.lm_head)
    torch.testing.assert_close(
        logits_of(drafter, hidden_in(drafter, state.draft, history(tokens, 20))), logits, atol=1e-4, rtol=0
    )

    lattice = state.draft(history(tokens, 20), 2)
    assert greedy_path(lattice) == oracle.propose(hidden, tokens[20:], target.lm_head, 0)[0][0].tolist()
    found = paths(lattice)
    assert len(found) == 2 + 4 + 8 + 16
    for path, logq in found.items():
        row, parent = slice(len(path) - 1, len(path)), torch.tensor([[tokens[20], *path][-2]])
        _, candidates, q = oracle.candidate_selector.select(hidden[:, row], logits[:, row], parent, 1.0)
        assert logq == pytest.approx(float(q[candidates == path[-1]].log()), abs=1e-4)
