"""Whatever happens to a server's files, the requests outside it are read, and the loss is stated."""

import json
import random
import shutil
import warnings
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import ddtree
from ddtree import DDTreeError, Lattice, Trace
from ddtree.hub import weights_digest
from ddtree.recordings import Rounds
from ddtree.recordings.served import frames as frames_module
from ddtree.recordings.served.frames import HEAD, Notes, read_log
from ddtree.serving.traffic.log import Log
from ddtree.serving.traffic.options import RecordOptions
from ddtree.serving.traffic.writer import FRAME_ROUNDS
from tests.recordings.imitation import NO_LIMIT, growing, write_as_served
from tests.recordings.test_served import Feeder, drain, server

RELEASED = Path(__file__).parents[1] / "release" / "v0.2.0" / "traffic"


def answered(prompt, length, rng):
    """A trace with random candidates, and rounds of one token each."""
    tokens = torch.tensor([*prompt, *rng.integers(20_000, size=length)])
    logits = torch.from_numpy(rng.normal(size=(length, 2, 50)))
    trace = Trace("server", tokens, len(prompt), 0, 0.0, Lattice.from_logits(logits, 4))
    return trace, Rounds(np.ones(length, int))


def agent(turns, rng, system=(), answer=5, result=300):
    """Each prompt is the one before, with its answer and a tool's result."""
    text = list(system)
    for _ in range(turns):
        trace, rounds = answered([*text, *rng.integers(20_000, size=result)], answer, rng)
        text = trace.tokens.tolist()
        yield trace, rounds


def write_interleaved(folder, head):
    """Two agents with one system prompt, and three long requests whose frames lie among theirs."""
    rng = np.random.default_rng(0)
    system = rng.integers(20_000, size=600)
    requests = [*agent(4, rng, system), *agent(3, rng, system)]
    requests += [answered(rng.integers(20_000, size=9), 3 * FRAME_ROUNDS + 5, rng) for _ in range(3)]
    # The clock would change the files' lengths, and so the seeded damage. No key holds its default, since
    # losing such a key loses nothing.
    described = server(started="2026-01-01T00:00:00+00:00", token_seconds={15: 0.5}, weights={"target": "a"})
    described = replace(described, drafter=replace(described.drafter, reads_target=False))
    log = Log(RecordOptions(folder, 1, NO_LIMIT), described, head)
    running = [growing(number, *request, 15) for number, request in enumerate(requests)]
    while running:
        entries = running[rng.integers(len(running))]
        if entry := next(entries, None):
            log.append(entry)
        else:
            running.remove(entries)
    assert [trace.tokens.tolist() for trace in ddtree.load_recording(folder)] == [
        trace.tokens.tolist() for trace, _ in requests
    ]


def as_format_1(folder):
    """The same requests in the earlier frames: whole prompts, no spare, and no checksum in the notes."""
    frames = []
    for request in ddtree.load_recording(folder).requests:
        first, *later = request.frames
        frames += [(first, request.tokens()[: first.notes.start + first.length].numpy())]
        frames += [(frame, frame.rounds()["text"]) for frame in later]
    content = b""
    for frame, text in sorted(frames, key=lambda pair: pair[0].round_bytes.start):
        notes = Notes(request=frame.notes.request, opening=frame.notes.opening)
        encoded = frames_module.encode_frame(notes, frame.rounds() | frame.lattice() | {"text": text})
        magic, _, notes_size, *sizes = HEAD.unpack_from(encoded)
        plain = json.loads(encoded[HEAD.size :][:notes_size])
        del plain["checksum"]
        plain = json.dumps(plain).encode()
        content += HEAD.pack(magic, zlib.crc32(plain), len(plain), *sizes)
        content += plain + encoded[HEAD.size + notes_size :]
    (log,) = folder.glob("*/requests.log")
    log.write_bytes(content)
    log.with_name("spare.log").unlink()


def damage(content, rng, frame_starts):
    """The new content, and the offsets of the old bytes that are spoilt."""
    start = rng.randrange(len(content))
    if frame_starts and rng.random() < 0.4:  # The heads are a small part of a log, and the hardest.
        start = rng.choice(frame_starts) + rng.randrange(HEAD.size)
    end = min(start + rng.choice([3, 40, 4096, len(content)]), len(content))
    kind = rng.choice(["bit", "bit", "zeros", "noise", "hole", "cut"])
    if kind == "bit":
        flipped = bytes([content[start] ^ 1 << rng.randrange(8)])
        return content[:start] + flipped + content[start + 1 :], {start}
    if kind in ("hole", "cut"):
        end = len(content) if kind == "cut" else end
        start += start in frame_starts  # Whole frames that vanish leave no sign.
        return content[:start] + content[end:], set(range(start, end))
    filling = bytes(end - start) if kind == "zeros" else rng.randbytes(end - start)
    changed = content[:start] + filling + content[end:]
    return changed, {offset for offset in range(start, end) if changed[offset] != content[offset]}


def opened(folder):
    """The traces by their requests' numbers, the recording's head, and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            recording = ddtree.load_recording(folder)
        except DDTreeError as error:
            assert "no whole round" in str(error)
            return {}, None, [str(each.message) for each in caught]
    numbers = [request.frames[0].notes.request for request in recording.requests]
    return dict(zip(numbers, recording, strict=True)), recording.head, [str(each.message) for each in caught]


@pytest.mark.parametrize("kind", ["today's", "format 1", "released"])
def test_damage_anywhere_loses_only_the_requests_that_it_touches(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(frames_module, "SEARCHED_BYTES", 64)
    folder = tmp_path / "traffic"
    if kind == "released":
        shutil.copytree(RELEASED, folder)
    else:
        (tmp_path / "head").write_bytes(b"a head" * 20)
        write_interleaved(folder, tmp_path / "head")
    if kind == "format 1":
        as_format_1(folder)
    whole, _, stated = opened(folder)
    assert not stated
    (log,) = folder.glob("*/requests.log")
    frames = read_log(log, "")
    starts = [0, *(frame.lattice_bytes.stop for frame in frames[:-1])]
    others = sorted(set(log.parent.iterdir()) - {log}) if kind == "today's" else []

    rng = random.Random(1)
    kept_shares = set()
    for _ in range(150 if others else 50):
        file = rng.choice([log, log, log, *others])
        content = file.read_bytes()
        changed, spoilt = damage(content, rng, starts if file == log else [])
        if not spoilt or b'"format": 2' in content[:20] != changed[:20]:
            continue  # A higher format number is a reason to refuse.
        file.write_bytes(changed)
        traces, head, stated = opened(folder)
        file.write_bytes(content)

        rounds_left = dict.fromkeys(whole, 0)
        hit = {None}
        for start, frame in zip(starts, frames, strict=True):
            if file == log and not spoilt.isdisjoint(range(start, frame.lattice_bytes.stop)):
                hit.add(frame.notes.request)
            if frame.notes.request not in hit:
                rounds_left[frame.notes.request] += frame.notes.shapes.get("emitted", [0])[0]
        assert {n: len(trace.emitted) for n, trace in traces.items()} == {
            number: count for number, count in rounds_left.items() if count
        }
        for number, trace in traces.items():
            true = whole[number]
            assert trace.tokens.equal(true.tokens[: len(trace.tokens)] if number in hit else true.tokens)
            assert trace.lattice.logq.equal(true.lattice.logq[: len(trace.emitted)])
        # Only white space can change in server.json without a word.
        assert any(file.name in text for text in stated) or json.loads(changed) == json.loads(content)
        assert head is None or file.name != "adaptive.head"
        kept_shares.add(len(traces) / len(whole))
    assert len(kept_shares) > 2


def test_a_start_with_no_server_json_is_read_from_its_log_or_else_left_out_alone(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "traffic")
    released = len(ddtree.load_recording(folder))
    write_as_served(folder, server(), agent(3, np.random.default_rng(0)))
    for file in folder.glob("*/server.json"):
        file.unlink()
    traces, _, stated = opened(folder)
    assert len(traces) == 3
    assert sorted(text.partition("server.json ")[2] for text in stated) == [
        f"is damaged or missing, so the {released} requests beside it are left out",
        "is damaged, changed or missing; the copy in the log is used",
    ]


def test_a_copy_of_a_start_counts_once_and_the_fuller_one_is_read(tmp_path):
    trace, rounds = answered([1, 2], 2 * FRAME_ROUNDS, np.random.default_rng(0))
    write_as_served(tmp_path, server(), [(trace, rounds)])
    (log,) = tmp_path.glob("*/requests.log")
    shutil.copytree(log.parent, tmp_path / "copy")
    log.write_bytes(log.read_bytes()[: read_log(log, "")[-2].lattice_bytes.stop])
    (read,) = ddtree.load_recording(tmp_path)
    assert read.tokens.equal(trace.tokens)


def test_a_newer_format_is_refused(tmp_path):
    write_as_served(tmp_path, server(), agent(1, np.random.default_rng(0)))
    (file,) = tmp_path.glob("*/server.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 3}))
    with pytest.raises(DDTreeError, match="upgrade it"):
        ddtree.load_recording(tmp_path)


def test_an_agents_recording_grows_with_its_length_and_not_with_the_square(tmp_path):
    sizes = {}
    for turns in (20, 80):
        requests = list(agent(turns, np.random.default_rng(0), result=1000))
        write_as_served(tmp_path / str(turns), server(), requests)
        sizes[turns] = sum(file.stat().st_size for file in tmp_path.glob(f"{turns}/*/*"))
    assert sizes[80] < 4.2 * sizes[20]
    for read, (trace, _) in zip(ddtree.load_recording(tmp_path / "80"), requests, strict=True):
        assert read.tokens.equal(trace.tokens) and read.prompt_length == trace.prompt_length


@pytest.mark.filterwarnings("ignore:.*is empty or missing", "ignore:.*cut short")
@pytest.mark.parametrize("event", ["moved", "deleted", "emptied", "halved", "spare deleted"])
def test_recording_goes_on_in_a_new_start_when_its_files_go(tmp_path, event):
    folder = tmp_path / "traffic"
    feeder = Feeder(folder)
    prompt = list(range(2, 602))
    feeder.admit("running", prompt)
    for token in range(10, 11 + FRAME_ROUNDS):
        feeder.step("running", [token])
    drain(feeder.writer)
    (log,) = folder.glob("*/requests.log")
    {
        "moved": lambda: folder.rename(tmp_path / "moved"),
        "deleted": lambda: shutil.rmtree(folder),
        "emptied": lambda: log.write_bytes(b""),
        "halved": lambda: log.write_bytes(log.read_bytes()[: log.stat().st_size // 2]),
        "spare deleted": lambda: log.with_name("spare.log").unlink(),
    }[event]()
    feeder.step("running", [98, 99])
    feeder.writer.leave("running")
    for number in range(50):
        feeder.answer(str(number), tokens=prompt)

    resumed, *later = ddtree.load_recording(feeder.writer.log.folder)
    assert len(ddtree.load_recording(folder)) == 51 + (event == "spare deleted")
    assert resumed.tokens.tolist() == [*prompt, *range(10, 11 + FRAME_ROUNDS), 98, 99]
    assert (resumed.output.tolist(), resumed.anchors.tolist()) == ([98, 99], [0])
    assert [trace.tokens.tolist() for trace in later] == [[*prompt, 10, 11, 12, 13]] * 50
    assert not feeder.warnings


def test_two_servers_share_one_limit_and_go_on_when_the_folder_is_moved_away(tmp_path):
    folder = tmp_path / "traffic"
    feeders = [Feeder(folder, max_bytes=20_000) for _ in range(2)]
    for number in range(60):
        feeders[number % 2].answer(str(number))
    assert 19_000 < sum(file.stat().st_size for file in folder.glob("*/*")) <= 20_000
    assert not any(feeder.writer.has_room() for feeder in feeders)
    folder.rename(tmp_path / "full")
    for feeder in feeders:
        feeder.answer("later")
    assert len(ddtree.load_recording(folder)) == 2


def test_two_drafters_at_one_path_are_told_apart_and_a_fresh_copy_is_not(tmp_path):
    def start(weights):
        (tmp_path / "model.safetensors").write_bytes(weights)
        described = replace(server(), weights={"drafter": weights_digest(str(tmp_path))})
        write_as_served(tmp_path / "traffic", described, agent(1, np.random.default_rng(0)))
        return ddtree.load_recording(tmp_path / "traffic")

    start(b"first weights")
    assert len(start(b"first weights")) == 2
    with pytest.raises(DDTreeError, match="different targets, drafters, weights"):
        start(b"tuned weights")


def test_the_copy_of_the_head_is_the_one_that_the_server_started_with(tmp_path):
    (head := tmp_path / "head").write_text("served")
    feeder = Feeder(tmp_path / "traffic", head=head)
    head.write_text("fitted since")
    feeder.answer("a")
    assert ddtree.load_recording(tmp_path / "traffic").head.read_text() == "served"
