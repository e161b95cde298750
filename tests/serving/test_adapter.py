"""A head with an adapter, in a server."""

from dataclasses import replace

import torch

from ddtree.builders import TreeSpec
from ddtree.builders.adaptive import HEAD_FILE, AdaptiveHead
from ddtree.kernels.backend import TORCH
from ddtree.tree import History
from tests import tiny
from tests.serving.cpu.syncs import watch
from tests.serving.harness import BUDGET, greedy, prompt


def tree_of(head, text, lattice):
    """The tokens without the root, and the parents."""
    position = torch.tensor([len(text) - 1])
    history = History(torch.tensor([text]), position, len(text) - 1, position * 0, torch.zeros(1))
    tree = TreeSpec("adaptive", BUDGET).builder(lattice.tokens.shape[1], head)(lattice, history, TORCH)
    return tree.tokens[0, 1:].tolist(), tree.parent[0].tolist()


def test_the_server_verifies_the_adapters_trees_and_never_waits_for_them(models, tmp_path):
    replace(AdaptiveHead.unfitted(tiny.VOCAB), adapter=tiny.random_adapter()).save(tmp_path / HEAD_FILE)
    head = AdaptiveHead.load(tmp_path / HEAD_FILE)
    options = dict(tree="adaptive", head=str(tmp_path / HEAD_FILE), kernels="torch")
    with models.serve("dense", "dflash", dict(speculator_options=options)) as served:
        served.expect([])
        with watch() as seen:
            (output,) = served.generate([prompt(5)], greedy(10))
        served.check_logprobs(output)
        verified = [(each.tokens, each.parent) for each in served.rounds]
        drafts = served.llm.collective_rpc(lambda worker: worker.probe.drafts)[0][: len(verified)]
    assert "adapter.py" in seen.files and "adapter.py" not in dict(seen.syncs)
    assert len(verified) > 2 and verified == [tree_of(head, *draft) for draft in drafts]
    assert verified != [tree_of(replace(head, adapter=None), *draft) for draft in drafts]
