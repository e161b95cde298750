from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from ddtree import DDTreeError, Engine, SamplingParams
from ddtree.analysis.replay import replay, tree_at
from ddtree.builders import TREES, TreeSpec
from ddtree.drafters import load_drafter
from ddtree.experiments.data import Request
from ddtree.experiments.record.backend import EngineBackend
from ddtree.experiments.record.recorder import Recorder
from ddtree.files import write_tensors
from ddtree.target import load_target
from ddtree.tree import Tree
from tests.drafters.common import DFLASH2, dspark, save_random
from tests.tiny import drafter_config, save_drafter, save_target

PROMPTS = [[3, 4, 5, 6, 7], [5], [7, 3, 3]]
REQUESTS = [Request(source, ids) for source, ids in zip("aba", PROMPTS, strict=True)]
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
        return EngineBackend(*models)

    stop_ids = models[0].stop_ids if models else ()
    return Recorder(folder, {"name": target}, {"name": drafter}, params, load, model_stop_ids=stop_ids)


@pytest.mark.parametrize(("params", "block"), [(GREEDY, 5), (SAMPLED, 3)])
def test_replay_gives_the_rounds_of_live_decoding(tmp_path, models, params, block, monkeypatch):
    monkeypatch.setattr("ddtree.drafters.recording.CHUNK", 7)
    target, drafter = models
    points = [(tree, *shape) for tree in TREES for shape in SHAPES.get(tree, BUDGETS_AND_WIDTHS)]
    engines = [Engine(target, None, drafter, *point, block_size=block) for point in points]
    builders = [engine.speculation.builder for engine in engines]
    widths = {block: max(builder.width for builder in builders)}
    recording = recorder(tmp_path, models, params).record(REQUESTS, widths)[block]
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
    trace = recorder(tmp_path, (target, drafter), params).record(REQUESTS[:1], {4: 64})[4][0]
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
    trace = recorder(tmp_path, models, params).record(REQUESTS[:1], {3: 1})[3][0]
    echo, engine = Echo(0), Engine(target, None, drafter, Echo(0), block_size=3)
    emitted = replay(trace, [echo])[0].emitted.tolist()
    assert emitted == engine.generate(PROMPTS[:1], params)[0].accept_lengths
    assert max(emitted) > 3
    assert (echo.calls, echo.drawn_with) == (len(emitted), ([5], [1.5]))
    assert tree_at(trace, Echo(1), int(trace.output.nonzero()[0]))[0].tokens[0, 1] == 0


def test_the_path_of_a_round_spells_its_text(tmp_path, models):
    trace = recorder(tmp_path, models).record(REQUESTS[:1], {5: 8})[5][0]
    builder = TreeSpec("ddtree", 60, 8).builder(4)
    rounds = replay(trace, [builder])[0]
    anchor, emitted = max(zip(rounds.anchors[:-1], rounds.emitted, strict=False), key=lambda pair: pair[1])
    tree, path = tree_at(trace, builder, int(anchor))
    assert len(path) == emitted > 1
    assert tree.tokens[0, path[1:]].tolist() == trace.output[anchor : anchor + emitted - 1].tolist()


def test_recordings_are_reused_only_where_everything_matches(tmp_path, models):
    first = recorder(tmp_path, models).record(REQUESTS, {5: 4})[5]
    again = recorder(tmp_path, None).record(REQUESTS[1:], {5: 2})[5]
    assert [trace.source for trace in again] == ["b", "a"]
    assert again[0].lattice.tokens.equal(first[1].lattice.tokens[..., :2])
    assert recorder(tmp_path, None, drafter="other").continue_prompts(REQUESTS) == [
        own.text for own in first.requests
    ]
    for changes, prompts, widths in [
        ({"target": "other"}, PROMPTS, {5: 4}),
        ({"drafter": "other"}, PROMPTS, {5: 4}),
        ({"params": replace(GREEDY, max_tokens=21)}, PROMPTS, {5: 4}),
        ({}, [[3, 4]], {5: 4}),
        ({}, PROMPTS, {4: 4}),
        ({}, PROMPTS, {5: 5}),
    ]:
        with pytest.raises(AssertionError, match="a model was loaded"):
            recorder(tmp_path, None, **changes).record([Request("a", ids) for ids in prompts], widths)


def test_a_row_is_recorded_with_its_own_settings_or_along_its_logged_answer(tmp_path, models):
    own = {"temperature": 1.5, "seed": 9, "max_tokens": 6}
    answer = [1, 2, 3] * 10
    requests = [REQUESTS[0], replace(REQUESTS[0], sampling=own), replace(REQUESTS[0], answer=answer)]
    usual, sampled, logged = recorder(tmp_path, models).record(requests, {3: 4})[3]
    (live,) = Engine(models[0]).generate(PROMPTS[:1], replace(GREEDY, **own))
    assert (sampled.output.tolist(), sampled.seed, sampled.temperature) == (live.token_ids, 9, 1.5)
    assert (len(usual.output), usual.temperature) == (20, 0)
    assert (logged.output.tolist(), len(logged.lattice.tokens)) == (answer, 30)

    along_its_own = replace(REQUESTS[0], answer=usual.output.tolist())
    (same,) = recorder(tmp_path, models, SAMPLED).record([along_its_own], {3: 4})[3]
    assert same.lattice.logq.equal(usual.lattice.logq) and same.temperature == 0


def test_candidates_are_recorded_again_when_their_text_was_replaced(tmp_path, models):
    unseeded = replace(SAMPLED, seed=None, ignore_eos=True)
    stale = recorder(tmp_path, models, unseeded).record(REQUESTS[:1], {3: 2})[3]
    before = stale[0]
    stale.requests[0].text.unlink()
    recorder(tmp_path, models, unseeded).continue_prompts(REQUESTS[:1])
    with pytest.raises(DDTreeError, match="follows another text"):
        stale[0]
    after = recorder(tmp_path, models, unseeded).record(REQUESTS[:1], {3: 2})[3][0]
    assert not after.lattice.logq.equal(before.lattice.logq)


def zero_the_body(file):
    content = file.read_bytes()
    header = 8 + int.from_bytes(content[:8], "little")
    file.write_bytes(content[:header] + bytes(len(content) - header))


@pytest.mark.parametrize("part", ["text", "lattice"])
@pytest.mark.parametrize("has_checksum", [True, False])
def test_a_zeroed_file_is_named(tmp_path, models, part, has_checksum):
    recording = recorder(tmp_path, models).record(REQUESTS[:1], {3: 2})[3]
    file = getattr(recording.requests[0], part)
    if not has_checksum:
        before = recording[0]
        notes = {"format": "1", "width": "2", "prompt_length": "5", "seed": "0", "temperature": "0.0"}
        columns = {name: getattr(before.lattice, name).contiguous() for name in ("tokens", "logq", "next")}
        save_file(columns if part == "lattice" else {"tokens": before.tokens}, file, notes)
        assert recording[0].lattice.logq.equal(before.lattice.logq)
    zero_the_body(file)
    with pytest.raises(DDTreeError, match=f"{file} is damaged"):
        recording[0]


def test_narrower_truncated_and_newer_files_are_refused(tmp_path, models):
    recording = recorder(tmp_path, models).record(REQUESTS, {3: 2})[3]
    with pytest.raises(DDTreeError, match="fewer candidates"):
        replace(recording, width=3)[0]
    truncated, newer, emptied = recording.requests
    truncated.lattice.write_bytes(truncated.lattice.read_bytes()[:-9])
    write_tensors(newer.text, {"tokens": torch.zeros(1)}, 99)
    write_tensors(emptied.text, {"tokens": torch.zeros(1)}, 1)
    for index, cause in enumerate(["damaged", "format 99", "has no 'prompt_length'"]):
        with pytest.raises(DDTreeError, match=cause):
            recording[index]


def test_the_size_is_foretold_before_most_is_recorded(tmp_path, models, monkeypatch, capsys):
    def disk_usage(folder):
        assert len(list(folder.glob("*/block-3/*"))) == 1
        return SimpleNamespace(free=100)

    monkeypatch.setattr("shutil.disk_usage", disk_usage)
    one_at_a_time = recorder(tmp_path, models, replace(GREEDY, ignore_eos=True))
    one_at_a_time.batch_size = 1
    with pytest.warns(UserWarning, match="has 100.0 B free"):
        recording = one_at_a_time.record(REQUESTS, {3: 8})[3]
    size = sum(files.lattice.stat().st_size for files in recording.requests[1:])
    kilobytes = capsys.readouterr().out.split("2 more texts will take about ")[1].split("KiB")[0]
    assert 1024 * float(kilobytes) == pytest.approx(size, rel=0.1)
