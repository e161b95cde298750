"""A server's files without vLLM: its writer, the reader, and the estimates."""

import errno
import stat
import threading
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import ddtree
from ddtree import DDTreeError, Lattice
from ddtree.analysis.replay import replay
from ddtree.builders import TreeSpec
from ddtree.builders.adaptive import VLLM_NOISE
from ddtree.builders.adaptive.noise import COMPILED_NOISES
from ddtree.builders.adaptive.noise_cpu import gumbel_noise
from ddtree.kernels.tree import build_ref
from ddtree.kernels.tree.build_cpu import best_prefixes
from ddtree.recordings import DrafterFacts
from ddtree.recordings.served.format import Opening
from ddtree.serving.traffic import writer as writer_module
from ddtree.serving.traffic.log import LiveRequest, Log
from ddtree.serving.traffic.options import RECORD_OPTIONS, RecordOptions
from ddtree.serving.traffic.writer import FRAME_ROUNDS, Stepped, Writer
from tests.analysis.constructed import END_THINK, THINK, constructed
from tests.recordings.imitation import imitated_server, write_as_served

FACTS = DrafterFacts.assumed(15)
PROMPT = [5, 6, 7]
STOP = 1


def builder(tree, budget):
    return TreeSpec(tree, budget, None if tree == "chain" else 4).builder(15)


def server(tree="ddtree", budget=15, **changes):
    return replace(imitated_server(tree, builder(tree, budget), FACTS, 4, 20_000), **changes)


def serve(folder, traces, tree="ddtree", budget=15, **changes):
    answered = [(trace, replay(trace, [builder(tree, budget)])[0]) for trace in traces]
    write_as_served(folder, server(tree, budget, **changes), answered)
    return ddtree.load_recording(folder)


@contextmanager
def full_disk(folder):
    """A log in `folder` takes a few bytes of each write, and then has no room."""
    usual = Path.open

    def opened(file, mode="r", *args, **kwargs):
        real = usual(file, mode, *args, **kwargs)
        if mode != "r+b" or folder not in file.parents:
            return real

        def write(content):
            real.write(content[:50])
            raise OSError(errno.ENOSPC, "No space left on device")

        failing = mock.MagicMock(wraps=real, write=write)
        failing.__enter__.return_value = failing
        failing.__exit__.side_effect = lambda *_: real.close()
        return failing

    with mock.patch.object(Path, "open", opened):
        yield


def drain(writer):
    """Wait until the writer's thread has handled all that was sent."""
    done = threading.Event()
    writer.send(done.set)
    assert done.wait(60)


class Feeder:
    """Plays the serving thread. A draft's first candidate is the token before it, so it shows its place."""

    def __init__(self, folder, max_bytes=10**9, head=None):
        self.warnings = []
        self.writer = Writer(Log(RecordOptions(folder, 1, max_bytes), server(), head), self.warnings.append)

    def admit(self, name, tokens=PROMPT, max_length=1000):
        opening = Opening(len(tokens), 7, 0.5, False, {"top_k": 2}, (STOP,))
        self.writer.admit(name, LiveRequest(opening, list(tokens), max_length))

    def step(self, name, tokens, nodes=15, drafts=True, wait=lambda: None):
        candidates = np.tile(np.arange(4) + (tokens or [0])[-1], (1, 15, 1, 1))
        columns = {"tokens": candidates, "logq": np.full(candidates.shape, -2.0)} if drafts else {}
        sampled = np.array([[0] * len(tokens), tokens])
        self.writer.step(
            Stepped(
                {name: 1},
                np.array([0, nodes] if nodes else []),
                sampled,
                np.array([0, len(tokens)]),
                columns,
                wait,
            )
        )

    def answer(self, name, rounds=3, tokens=PROMPT):
        self.admit(name, tokens)
        for token in range(10, 11 + rounds):
            self.step(name, [token])
        self.writer.leave(name)
        drain(self.writer)


def test_steps_become_rounds_with_the_candidates_of_their_anchors(tmp_path):
    feeder = Feeder(tmp_path)
    feeder.admit("a")
    feeder.step("a", [], nodes=0)  # half of the prompt
    feeder.step("a", [10], nodes=0)
    feeder.step("a", [11, 12, 13], nodes=7, drafts=False)
    feeder.step("a", [14], nodes=0)  # decoded plainly
    feeder.step("a", [15, STOP, 16])
    feeder.step("a", [17])  # An asynchronous scheduler sees the stop a step late.
    feeder.admit("b", max_length=6)
    feeder.step("b", [20], nodes=0)
    feeder.step("b", [21, 22, 23])
    feeder.admit("no round")
    feeder.step("no round", [STOP], nodes=0)
    feeder.writer.close()

    first, second = ddtree.load_recording(tmp_path)
    assert first.tokens.tolist() == [*PROMPT, 10, 11, 12, 13, 14, 15, STOP]
    assert first.anchors.tolist() == [1, 5]
    assert (first.emitted.tolist(), first.nodes.tolist(), first.load.tolist()) == ([3, 2], [7, 15], [2, 2])
    lattice, history = first.at(first.anchors)
    assert lattice.tokens[:, 0, 0, 0].tolist() == history.anchor.tolist() == [10, 14]
    assert (first.seed, first.temperature, first.sampling) == (7, 0.5, {"top_k": 2})
    assert second.output.tolist() == [20, 21, 22]
    assert not feeder.warnings
    with pytest.raises(DDTreeError, match="only at its `anchors`"):
        first.at(torch.tensor([2]))


def test_the_files_are_private_and_an_idle_server_leaves_none(tmp_path):
    folder = tmp_path / "traffic"
    RecordOptions(folder, 1, 0).check_folder()
    (head := tmp_path / "head").write_text("any")
    feeder = Feeder(folder, head=head)
    assert not list(folder.iterdir())
    feeder.answer("a")
    modes = sorted(stat.S_IMODE(path.stat().st_mode) for path in [folder, *folder.rglob("*")])
    assert modes == [0o600] * 4 + [0o700] * 2
    with pytest.raises(DDTreeError, match="can't be made"):
        RecordOptions(head, 1, 0).check_folder()


def test_a_full_disk_drops_requests_says_so_once_and_recovers(tmp_path):
    feeder = Feeder(tmp_path)
    feeder.answer("before", 2)
    long_prompt = list(range(2, 602))  # Its piece is lost too, and must be written again.
    with full_disk(tmp_path):
        feeder.answer("lost", tokens=long_prompt)
        feeder.admit("cut")
        for token in range(10, 11 + FRAME_ROUNDS):
            feeder.step("cut", [token])
        drain(feeder.writer)
    feeder.step("cut", [99])
    feeder.writer.leave("cut")
    feeder.answer("after", 4, long_prompt)
    assert [len(trace.emitted) for trace in ddtree.load_recording(tmp_path)] == [2, 4]
    (warning,) = feeder.warnings
    assert "No space left on device" in warning


def test_the_limit_covers_earlier_starts_too(tmp_path):
    first = Feeder(tmp_path, max_bytes=6000)
    for number in range(20):
        first.answer(str(number))
    kept = len(ddtree.load_recording(tmp_path))
    second = Feeder(tmp_path, max_bytes=6000)
    second.answer("more")
    assert 1 < kept == len(ddtree.load_recording(tmp_path)) < 20
    assert sum(file.stat().st_size for file in tmp_path.glob("*/*")) <= 6000
    assert ["record_max_gb" in text for text in first.warnings + second.warnings] == [True, True]


def test_a_stalled_writer_refuses_more_and_never_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(writer_module, "MAX_BACKLOG_BYTES", 20_000)
    feeder = Feeder(tmp_path)
    released = threading.Event()
    feeder.admit("a")
    while feeder.writer.has_room():
        feeder.step("a", [10], wait=released.wait)
    feeder.admit("b")
    assert list(feeder.writer.recorded) == ["a"]
    released.set()
    drain(feeder.writer)
    feeder.answer("c")
    feeder.writer.close()
    assert len(ddtree.load_recording(tmp_path)) == 2
    (warning,) = feeder.warnings
    assert "too slow" in warning


def test_a_fault_ends_the_recording_and_is_said_once(tmp_path):
    feeder = Feeder(tmp_path)
    feeder.answer("before")
    feeder.admit("a")
    for cause in ("first", "second"):
        feeder.step("a", [10], wait=mock.Mock(side_effect=MemoryError(cause)))
    feeder.step("a", [11])
    feeder.step("a", [12])
    feeder.writer.close()
    assert len(ddtree.load_recording(tmp_path)) == 1 and not feeder.writer.has_room()
    (warning,) = feeder.warnings
    assert "stopped on MemoryError('first')" in warning


@pytest.mark.parametrize(
    "options",
    [
        {"record": True},
        {"record": ""},
        {"record_share": 0.5},
        {"record": "a", "record_share": 0},
        {"record": "a", "record_salted": "false"},
        {"record": "a", "record_share": "1"},
        {"record": "a", "record_max_gb": float("nan")},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(DDTreeError, match=list(options)[-1]):
        RecordOptions.read(RECORD_OPTIONS | options)


def test_a_share_of_the_requests_is_taken():
    options = RecordOptions.read(RECORD_OPTIONS | {"record": "a", "record_share": 0.1})
    assert 150 < sum(options.takes(f"chatcmpl-{number}", False) for number in range(2000)) < 250


@pytest.mark.parametrize("asked", [{}, {"record_salted": True}])
def test_a_salted_request_is_taken_only_if_the_operator_asks(asked):
    options = RecordOptions.read(RECORD_OPTIONS | {"record": "a"} | asked)
    assert options.takes("a", is_salted=False) and options.takes("a", is_salted=True) == bool(asked)


@pytest.fixture(scope="module")
def traces():
    """Easy stretches and hard ones, as real text has, with a fall at depth 4."""

    def right(position, depth):
        return np.where(position // 40 % 2, 0.92, 0.6) * np.where(depth < 4, 1, 0.4)

    return [constructed(right, 0.7, seed, length=300, thinking=100) for seed in range(10)]


@pytest.mark.parametrize("served", [("chain", 15), ("ddtree", 63)])
def test_estimates_are_exact_for_the_served_tree_and_close_for_others(traces, tmp_path, served):
    recording = serve(tmp_path, traces, *served)
    measured = ddtree.replay(recording, "served")
    exact = ddtree.replay(traces, builder(*served))
    assert measured.accept_lengths == exact.accept_lengths
    assert ddtree.replay(recording, builder(*served)).accept_lengths == exact.accept_lengths
    assert not measured.is_estimate and not exact.is_estimate
    # These drafts err independently, which the estimator doesn't expect of a drafter: it is up to 7% high.
    for other in [("chain", 3), ("fixed", 15), ("ddtree", 7), ("ddtree", 31)]:
        estimated = ddtree.replay(recording, builder(*other))
        assert estimated.is_estimate
        assert estimated.gain_over(ddtree.replay(traces, builder(*other))).value == pytest.approx(1, abs=0.08)


def test_a_diagnosis_of_the_starts_agrees_with_that_of_all_positions(traces, tmp_path):
    recording = serve(tmp_path, traces, markers={"<think>": THINK, "</think>": END_THINK})
    exact = ddtree.diagnose(traces, builder("ddtree", 15))
    measured = ddtree.diagnose(recording, "served")
    assert (measured.verdict.name, measured.verdict.depth) == (exact.verdict.name, 4)
    assert measured.diagnosis.stops == exact.diagnosis.stops
    assert set(measured.diagnosis.splits["phase"]) == {"reasoning", "answer"}
    other = ddtree.diagnose(recording, "chain", 15)
    assert other.is_estimate and other.verdict.depth == 4
    assert sum(map(sum, other.diagnosis.stops.values())) == other.diagnosis.rounds


def test_starts_of_one_pair_are_joined_and_others_refused(traces, tmp_path):
    serve(tmp_path, traces[:2])
    both = serve(tmp_path, traces[2:3], "chain")
    assert (len(both), both.server.tree, len(both[1:])) == (3, "chain", 2)
    assert len(ddtree.load_recording(both.requests[0].frames[0].file.parent)) == 2
    with pytest.raises(DDTreeError, match=r"block sizes \[16\], not at 8"):
        ddtree.load_recording(tmp_path, 8)
    with pytest.raises(DDTreeError, match="different targets"):
        serve(tmp_path, traces[:1], target="another")


def test_lattices_with_states_survive_the_files_and_give_the_references_trees(traces, tmp_path):
    generator = torch.manual_seed(0)
    shape = (300, 15, 3, 4)
    logq = -torch.randint(1, 6, shape, generator=generator).sort().values / 2  # with many ties
    logq[:, 5:, :, 2:] = logq[:, :, 2] = -torch.inf
    tokens = torch.randint(200_000, shape[:3], generator=generator)[..., None] + torch.arange(4)
    lattice = Lattice(tokens, logq, torch.randint(3, shape, generator=generator), logq[..., 0].abs())
    (read,) = serve(tmp_path, [replace(traces[0], lattice=lattice)])
    for name, column in vars(read.lattice).items():
        assert torch.equal(column, getattr(lattice, name)[read.anchors])
    for budget, scores in [(1, logq), (9, logq), (63, logq), (9, logq.flip(-1))]:
        arguments = tokens, scores, lattice.next, tokens[:, 0, 0, 0], budget
        for ours, reference in zip(
            best_prefixes(*arguments), build_ref.best_prefixes(*arguments), strict=True
        ):
            assert torch.equal(ours, reference)


@pytest.mark.parametrize("fp64", [False, True])
def test_the_compiled_search_has_vllms_noise(fp64):
    seeds, positions, tokens = torch.tensor([[-(2**62) - 5, 3, 2**62 + 1], [0, 77, 200_000], [9, 0, 248_000]])
    kind = COMPILED_NOISES.index(VLLM_NOISE[fp64])
    compiled = [gumbel_noise(kind, *map(int, row)) for row in zip(seeds, positions, tokens, strict=True)]
    assert compiled == pytest.approx(VLLM_NOISE[fp64](seeds, positions, tokens).tolist(), abs=1e-6)
