from dataclasses import dataclass, replace

import pytest
import torch

from ddtree import DDTreeError
from ddtree.builders import TreeSpec, raise_if_refused
from ddtree.kernels.backend import TORCH
from ddtree.tree import History, Lattice, Tree

SOUND = {"tokens": [5, 1, 2, 1], "parent": [-1, 0, 0, 2], "depth": [0, 1, 1, 2]}


@dataclass
class Given:
    """Returns the same thing each round."""

    tree: object
    budget: int = 4
    width: int = 2
    max_depth: int = 2

    def __call__(self, lattice, history, kernels):
        return self.tree


def tree_of(device="cpu", **changes):
    """Two requests; only the second has the changes."""
    columns = {
        name: torch.tensor([row, changes.get(name, row)], device=device) for name, row in SOUND.items()
    }
    return Tree(**columns, score=-columns["depth"].float(), max_depth=2)


def build(builder, device="cpu"):
    with torch.device(device):
        zeros = torch.zeros(2, dtype=torch.int64)
        history = History(torch.full((2, 1), 5), zeros, 0, zeros, zeros.float())
        return builder(Lattice.from_logits(torch.zeros(2, 2, 9), 2), history, TORCH)


def test_a_smaller_tree_is_padded_to_the_budget():
    builder = TreeSpec.of(Given(tree_of(parent=[-1, 0, -1, -1]))).builder(2, vocab_size=9)
    tree = build(builder)
    raise_if_refused(builder)
    assert tree.tokens.tolist() == [[5, 1, 2, 1, 0], [5, 1, 0, 0, 0]]
    assert tree.parent.tolist() == [[-1, 0, 0, 2, -1], [-1, 0, -1, -1, -1]]
    assert tree.depth.tolist() == [[0, 1, 1, 2, 0], [0, 1, 0, 0, 0]]
    assert tree.score.isneginf().sum(1).tolist() == [1, 3]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tokens": [4, 1, 2, 1]}, "the anchor"),
        ({"parent": [0, 0, 0, 2]}, "the anchor"),
        ({"parent": [-1, 0, 3, 2]}, "earlier node"),
        ({"parent": [-1, 0, 0, 99]}, "earlier node"),
        ({"parent": [-1, 0, -1, 2]}, "not padding"),
        ({"parent": [-1, 0, 0, -2]}, "earlier node"),
        ({"depth": [0, 1, 1, 1]}, "plus one"),
        ({"parent": [-1, 0, 1, 2], "depth": [0, 1, 2, 3]}, "max_depth"),
        ({"tokens": [5, 1, 9, 1]}, "vocabulary"),
        ({"tokens": [5, 1, -1, 1]}, "vocabulary"),
        ({"tokens": [5, 1, 1, 1]}, "same token"),
    ],
)
def test_a_wrong_value_never_reaches_a_kernel_and_is_named(changes, cause):
    builder = TreeSpec.of(Given(tree_of(**changes))).builder(2, vocab_size=9)
    tree = build(builder)
    assert tree.tokens.tolist() == [[5, 1, 2, 1, 0], [5, 0, 0, 0, 0]]
    assert tree.parent[1].tolist() == [-1] * 5
    with pytest.raises(DDTreeError, match=f"tree Given returned .*{cause}"):
        raise_if_refused(builder)
    raise_if_refused(builder)  # The fault is told once.


@pytest.mark.parametrize(
    ("builder", "budget", "cause"),
    [
        (Given(tree_of()), 3, "overspends"),
        (Given(tree_of(), budget=2), None, "overspends"),
        (Given([5, 1]), None, "list"),
        (Given(replace(tree_of(), parent=tree_of().parent.int())), None, "`parent` must be"),
        (Given(replace(tree_of(), depth=tree_of().depth[:1])), None, "`depth` has shape"),
        (Given(tree_of(), max_depth=1.5), None, "whole number"),
    ],
)
def test_a_wrong_form_is_refused_at_once(builder, budget, cause):
    with pytest.raises(DDTreeError, match=f"tree Given .*{cause}"):
        build(TreeSpec.of(builder, budget).builder(2))


def test_the_checks_never_wait_for_the_device():
    builder = TreeSpec.of(Given(tree_of("meta"))).builder(2)
    assert build(builder, "meta").tokens.shape == (2, 5)


def test_a_class_is_imported_only_when_its_builder_is_made(tmp_path, monkeypatch):
    spec = TreeSpec("late_trees.Late", budget=7, width=3)
    with pytest.raises(DDTreeError, match=r"can't import tree late_trees\.Late"):
        spec.factory()
    (tmp_path / "late_trees.py").write_text(
        "class Late:\n"
        "    def __init__(self, *, depth, budget, width):\n"
        "        self.max_depth, self.budget, self.width = depth, budget, width\n"
        "    def __call__(self, lattice, history, kernels): ...\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    builder = spec.builder(5)
    assert (builder.budget, builder.width, builder.max_depth) == (7, 3, 5)
    with pytest.raises(DDTreeError, match="takes depth, budget and width"):
        TreeSpec("math.pi").factory()
