import math
from dataclasses import astuple, replace

import numpy as np
import pytest
import torch

from ddtree import DDTreeError, Tree, compare, diagnose, plot_depth, replay, to_latex
from ddtree.builders import BestFirst
from ddtree.recordings import DrafterFacts, Recording, TraceFiles
from ddtree.recordings.stored import Text
from tests.analysis.constructed import constructed

TRACES = [constructed(lambda *_: 0.7, 0.7, seed, length=60) for seed in range(6)]


class FirstChoices:
    def __init__(self, depth, budget, width):
        self.budget = self.max_depth = min(depth, budget)
        self.width = 1

    def __call__(self, lattice, history, kernels):
        return Tree.chain(torch.cat([history.anchor[:, None], lattice.tokens[:, : self.budget, 0, 0]], 1))


class Overspends(FirstChoices):
    def __call__(self, lattice, history, kernels):
        return Tree.chain(torch.cat([history.anchor[:, None], lattice.tokens[:, :, 0, 0]], 1))


class Loops(FirstChoices):
    def __call__(self, lattice, history, kernels):
        tree = super().__call__(lattice, history, kernels)
        return replace(tree, parent=tree.parent + (tree.depth == 2))


def test_a_replay_gives_plain_numbers_with_intervals_beside_them():
    result = replay(iter(TRACES), tree="chain", budget=3)
    lengths = np.concatenate(result.accept_lengths)
    assert (result.rounds, result.tokens, result.accept_length) == (len(lengths), 360, 360 / len(lengths))
    assert result.survival == [(lengths > depth).mean() for depth in (1, 2, 3)]
    assert result.accept_length_interval.low < result.accept_length < result.accept_length_interval.high
    assert result.survival_intervals[1].low < 0.49 < result.survival_intervals[1].high
    assert math.isnan(replay(TRACES[:1]).accept_length_interval.low)
    assert replay(TRACES, budget=0).accept_length == 1


class Repeats(FirstChoices):
    """Its trees can be as deep as its budget, as the adaptive tree's can."""

    def __init__(self, depth, budget, width):
        super().__init__(budget, budget, width)

    def __call__(self, lattice, history, kernels):
        return Tree.chain(history.anchor[:, None].expand(-1, 1 + self.budget))


def test_curves_pass_the_block_only_as_far_as_some_round_got():
    repeating = replace(TRACES[0], tokens=TRACES[0].tokens.index_fill(0, torch.arange(20, 41), 500))
    for traces, deepest in ((TRACES, 15), ([TRACES[1], repeating], 20)):
        survival = replay(traces, Repeats, 63).survival
        found = diagnose(traces, Repeats, 63)
        assert len(survival) == deepest and found.acceptance.survival == survival
        assert [row.reach.value for row in found.diagnosis.depths] == pytest.approx(survival, abs=1e-4)


def test_a_gain_is_paired_by_text():
    uneven = [constructed(lambda *_, p=p: p, 0.7, 0, length=200) for p in (0.3, 0.5, 0.7, 0.8) * 2]
    tree, chain = replay(uneven, "ddtree", 15), replay(uneven, "chain")
    assert tree.accept_length_interval.low < chain.accept_length_interval.high
    assert 1 < tree.gain_over(chain).low < tree.accept_length / chain.accept_length
    with pytest.raises(DDTreeError, match="same texts"):
        tree.gain_over(replay(TRACES))


@pytest.mark.parametrize("tree", [f"{__name__}.FirstChoices", FirstChoices(15, 4, None)])
def test_a_tree_is_a_name_a_path_or_an_object(tree):
    assert replay(TRACES, tree, 4).accept_lengths == replay(TRACES, "chain", 4).accept_lengths
    assert diagnose(TRACES, tree, 4).diagnosis.stops == diagnose(TRACES, "chain", 4).diagnosis.stops


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"tree": f"{__name__}.Overspends", "budget": 4}, "Overspends overspends"),
        ({"tree": Loops(15, 4, None)}, "Loops returned something that is not a tree"),
        ({"tree": "chain", "head": "my.head"}, "only the adaptive tree takes a head"),
        ({"recording": []}, "no traces"),
        ({"recording": "outputs/sweep"}, "such as load_recording gives, not a str"),
        ({"recording": [TRACES[0], None]}, "item 1 of the recording is a NoneType"),
        ({"recording": [replace(TRACES[0], prompt_length=3)]}, "65 output tokens"),
        (
            {"recording": [TRACES[0], replace(TRACES[1], lattice=TRACES[1].lattice.narrow(2))]},
            "the first has",
        ),
    ],
)
def test_what_cannot_be_replayed_is_refused(arguments, cause):
    with pytest.raises(DDTreeError, match=cause):
        replay(**{"recording": TRACES} | arguments)


def test_a_tree_wider_than_its_recording_is_warned_of(tmp_path, recwarn):
    trace = TRACES[0]
    files = TraceFiles("a", tmp_path / "drafter" / "block-16" / "trace")
    text = Text(trace.tokens, trace.prompt_length, 0, 0.0)
    text.write(files.text)
    files.write_lattice(trace.lattice, 4, text)
    recording = Recording([files], 4, DrafterFacts.assumed(15))
    narrow = replay(recording, "ddtree", 15, 4)
    assert not recwarn
    with pytest.warns(UserWarning, match="takes 15 candidates a position, and 4 were recorded"):
        assert replay(recording, "ddtree", 15).rounds == narrow.rounds


def test_a_comparison_has_the_numbers_of_replay_for_each_data_set_and_for_all():
    trees = ["chain", "ddtree", FirstChoices]
    table = compare(iter(TRACES), trees, [3, 31]).set_index(["tree", "budget", "source"])
    assert len(table) == 3 * 2 * 3
    for source, traces in (("b", TRACES[1::2]), ("all", TRACES)):
        tree, chain = replay(traces, "ddtree", 31), replay(traces, "chain", 31)
        row = table.loc["ddtree", 31, source]
        assert (row.accept_length, row.accept_length_low) == (
            tree.accept_length,
            tree.accept_length_interval.low,
        )
        assert (row.gain, row.gain_low, row.gain_high) == astuple(tree.gain_over(chain))
        assert row.gain > 1 == table.loc["FirstChoices", 3, source].gain


def test_a_builder_object_is_cut_to_each_budget_of_a_comparison():
    table = compare(TRACES[::2], {"cut": BestFirst(31, 4, 15), "made": "ddtree"}, [3, 7, 31])
    assert set(table.gain) == {1} and table.accept_length.nunique() == 3
    with pytest.warns(UserWarning, match="only 7 nodes in the rows for a budget of 15"):
        compare(TRACES[:1], [BestFirst(7, 4, 7)], [15])


def test_a_papers_table_keeps_numbers_as_labels_whole_and_overwrites_no_cell():
    table = compare(TRACES[:1], {0.125: "chain"}, [3])
    assert "0.125 & 3" in to_latex(table)
    with pytest.raises(DDTreeError, match="twice"):
        to_latex(table.iloc[[0, 0]])


def test_the_legend_has_every_label_and_stays_on_the_page():
    curves = dict.fromkeys(["_ours", "a long label " * 8], replay(TRACES, "chain"))
    figure = plot_depth(curves, depths=np.arange(1, 5), width="column")
    figure.draw_without_rendering()
    (legend,) = figure.legends
    assert "_ours" in legend.texts[0].get_text()
    assert legend.get_window_extent().width <= figure.bbox.width


@pytest.mark.parametrize(
    ("trees", "budgets", "cause"),
    [
        ("chain", [3], "a list of trees"),
        (["chain"] * 2, [3], "different names"),
        (["chain"], [], "one budget"),
    ],
)
def test_what_cannot_be_compared_is_refused(trees, budgets, cause):
    with pytest.raises(DDTreeError, match=cause):
        compare(TRACES, trees, budgets)


def test_a_diagnosis_is_split_by_the_callers_labels():
    found = diagnose(TRACES, "chain", split_by={"topic": "aabbbb", "context": range(6)})
    assert {label: part.tokens for label, part in found.diagnosis.splits["topic"].items()} == {
        "a": 120,
        "b": 240,
    }
    assert len(found.diagnosis.splits["field context"]) == 6
