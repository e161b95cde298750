from dataclasses import dataclass, replace

import pytest
import torch

from ddtree import DDTreeError, Engine, SamplingParams
from ddtree.analysis.recordings import Recorder, replay, tree_at
from ddtree.analysis.recordings.trace import write
from ddtree.builders import TREES, make_builder
from ddtree.drafters import load_drafter
from ddtree.engine.batch import Speculation
from ddtree.target import load_target
from ddtree.tree import Tree
from tests.drafters.common import DFLASH2, dspark, save_random
from tests.tiny import drafter_config, save_drafter, save_target

PROMPTS = [[3, 4, 5, 6, 7], [5], [7, 3, 3]]
SOURCES = ["a", "b", "a"]
GREEDY = SamplingParams(max_tokens=20, temperature=0, ignore_eos=True)
SAMPLED = SamplingParams(max_tokens=20, temperature=1.5, top_k=7, seed=5)
SHAPES = {"chain": [(2, None)], "fixed": [(None, [3, 2, 1]), (9, 4)]}
BUDGETS_AND_WIDTHS = [(3, None), (40, None), (6, 3), (25, 3), (9, 1)]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """With 8 tokens, a random drafter is often right on some branch."""
    folder = tmp_path_factory.mktemp("pair")
    save_target(folder / "target", "qwen3_5", vocab_size=8)
    target = load_target(folder / "target", "cpu")
    return target, load_drafter(save_drafter(folder / "drafter", drafter_config(vocab_size=8)), target)


def recorder(folder, models, params=GREEDY, target="t", drafter="d"):
    def load():
        assert models, "a model was loaded"
        return models

    return Recorder(folder, {"name": target}, {"name": drafter}, params, load)


@pytest.mark.parametrize(("params", "block"), [(GREEDY, 5), (SAMPLED, 3)])
def test_replay_gives_the_rounds_of_live_decoding(tmp_path, models, params, block, monkeypatch):
    monkeypatch.setattr("ddtree.analysis.recordings.record.ANCHORS_PER_PASS", 7)
    target, drafter = models
    points = [(tree, *shape) for tree in TREES for shape in SHAPES.get(tree, BUDGETS_AND_WIDTHS)]
    engines = [Engine(target, None, drafter, *point, block_size=block) for point in points]
    builders = [engine.speculation.builder for engine in engines]
    widths = {block: max(builder.width for builder in builders)}
    recording = recorder(tmp_path, models, params).record(PROMPTS, SOURCES, widths)[block]
    replayed = [replay(trace, builders) for trace in recording]
    seen = set()
    for place, engine in enumerate(engines):
        outputs = engine.generate(PROMPTS, params)
        assert [o.token_ids for o in outputs] == [trace.output.tolist() for trace in recording]
        assert [o.accept_lengths for o in outputs] == [r[place].emitted.tolist() for r in replayed], points[
            place
        ]
        seen.add(sum(o.rounds for o in outputs))
    assert len(seen) >= 3  # the points differ, so equality means something


@pytest.mark.parametrize("kind", ["dspark", "dflash2", "ngram", "language model"])
def test_lattices_of_many_states_replay_at_widths_below_the_recorded_one(tmp_path, models, kind):
    target, folder = models[0], tmp_path / "drafter"
    if kind == "language model":
        save_target(folder, "llama", vocab_size=8)
    elif kind != "ngram":
        save_random(folder, vocab_size=8, **(dspark() if kind == "dspark" else DFLASH2))
    drafter, params = (
        load_drafter(kind if kind == "ngram" else folder, target),
        replace(SAMPLED, ignore_eos=True),
    )
    trace = recorder(tmp_path, (target, drafter), params).record(PROMPTS[:1], ["a"], {4: 64})[4][0]
    for point in [("ddtree", 20, 3), ("fixed", None, [4, 2]), ("adaptive", 9, 4)]:
        engine = Engine(target, None, drafter, *point, block_size=4)
        live = engine.generate(PROMPTS[:1], params)[0].accept_lengths
        assert replay(trace, [engine.speculation.builder])[0].emitted.tolist() == live
        assert max(live) > 1


@dataclass
class Echo:
    """Ignores the lattice and goes deeper than it: a chain of the anchor, or of a token it shouldn't see."""

    offset: int
    budget = max_depth = 7
    width = 1
    calls = 0

    def __call__(self, lattice, history, kernels):
        self.calls += len(history.position)
        self.drawn_with = history.seed.tolist(), history.temperature.tolist()
        guess = history.tokens.gather(1, history.position[:, None] + self.offset)
        return Tree.chain(torch.cat([history.anchor[:, None], guess.expand(-1, self.budget)], 1))


def test_a_builder_gets_the_history_at_visited_anchors_and_not_the_future(tmp_path, models):
    target, drafter = models
    params = replace(SAMPLED, presence_penalty=-2.0, frequency_penalty=-1.0, ignore_eos=True)
    trace = recorder(tmp_path, models, params).record(PROMPTS[:1], ["a"], {3: 1})[3][0]
    echo, engine = Echo(0), Engine(target)
    engine.speculation = Speculation(drafter, Echo(0), 3)
    emitted = replay(trace, [echo])[0].emitted.tolist()
    assert emitted == engine.generate(PROMPTS[:1], params)[0].accept_lengths
    assert max(emitted) > 3
    assert (echo.calls, echo.drawn_with) == (len(emitted), ([5], [1.5]))
    assert tree_at(trace, Echo(1), int(trace.output.nonzero()[0]))[0].tokens[0, 1] == 0


def test_the_path_of_a_round_spells_its_text(tmp_path, models):
    trace = recorder(tmp_path, models).record(PROMPTS[:1], ["a"], {5: 8})[5][0]
    builder = make_builder("ddtree", 4, 60, 8)
    rounds = replay(trace, [builder])[0]
    anchor, emitted = max(zip(rounds.anchors[:-1], rounds.emitted, strict=False), key=lambda pair: pair[1])
    tree, path = tree_at(trace, builder, int(anchor))
    assert len(path) == emitted > 1
    assert tree.tokens[0, path[1:]].tolist() == trace.output[anchor : anchor + emitted - 1].tolist()


def test_recordings_are_reused_only_where_everything_matches(tmp_path, models):
    first = recorder(tmp_path, models).record(PROMPTS, SOURCES, {5: 4})[5]
    again = recorder(tmp_path, None).record(PROMPTS[1:], SOURCES[1:], {5: 2})[5]
    assert [trace.source for trace in again] == SOURCES[1:]
    assert again[0].lattice.tokens.equal(first[1].lattice.tokens[..., :2])
    assert recorder(tmp_path, None, drafter="other").continue_prompts(PROMPTS) == first.texts
    for changes, prompts, widths in [
        ({"target": "other"}, PROMPTS, {5: 4}),
        ({"drafter": "other"}, PROMPTS, {5: 4}),
        ({"params": replace(GREEDY, max_tokens=21)}, PROMPTS, {5: 4}),
        ({}, [[3, 4]], {5: 4}),
        ({}, PROMPTS, {4: 4}),
        ({}, PROMPTS, {5: 5}),
    ]:
        with pytest.raises(AssertionError, match="a model was loaded"):
            recorder(tmp_path, None, **changes).record(prompts, SOURCES, widths)


def test_narrower_damaged_and_newer_files_are_refused(tmp_path, models):
    recording = recorder(tmp_path, models).record(PROMPTS[:2], SOURCES, {3: 2})[3]
    with pytest.raises(DDTreeError, match="fewer candidates"):
        replace(recording, width=3)[0]
    recording.lattices[0].write_bytes(recording.lattices[0].read_bytes()[:-9])
    write(recording.texts[1], {"tokens": torch.zeros(1)}, format=99)
    with pytest.raises(DDTreeError, match="damaged"):
        recording[0]
    with pytest.raises(DDTreeError, match="format 99"):
        recording[1]
