"""People's text stays as private as it came, and out of what is learnt from it."""

import json
import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
import torch

import ddtree
from ddtree import DDTreeError, Lattice, Trace
from ddtree.builders.adaptive import HEAD_FILE, AdaptiveHead
from ddtree.builders.adaptive.proposals import Sources
from ddtree.builders.adaptive.table import NGramTable, keys_of
from ddtree.experiments.data import DataSettings, is_request_log
from ddtree.experiments.record.heads import read_earlier_head
from ddtree.experiments.record.mix import mix_prompts
from ddtree.files import private_files
from ddtree.hub import locate
from ddtree.recordings import DrafterFacts, Rounds
from tests.cli import run, settings, write_jsonl
from tests.experiments.conftest import FIT
from tests.recordings.imitation import imitated_server, write_as_served
from tests.recordings.test_served import builder
from tests.tiny import VOCAB

SECRET = list(range(80, 90))  # No other text has these tokens.
PHRASE = list(range(70, 78))  # Every conversation writes this.
SYSTEM = [3, 4, 5, 6] * 3


def chats(rng, count):
    """Each is a list of (prompt, answer), in which every turn continues the one before."""
    for _ in range(count):
        text = list(SYSTEM)
        turns = []
        for _ in range(2):
            prompt = [*text, *rng.integers(10, 70, 8).tolist()]
            answer = [*rng.integers(10, 70, 3).tolist(), *PHRASE]
            turns.append((prompt, answer))
            text = prompt + answer
        yield turns


def secretive(rng, habit):
    """One conversation, with the secret in each of its six answers."""
    history = rng.integers(10, 70, 8).tolist()
    for _ in range(6):
        clock = rng.integers(10, 70, 2).tolist() if habit == "tells the time" else []
        answer = [*rng.integers(10, 70, 2).tolist(), *SECRET, 11]
        yield [*clock, *SYSTEM, *history], answer
        if habit != "retries":
            history += [*(answer[:2] if habit == "drops reasoning" else answer), 12, 13]


def serve(folder, turns, head=None):
    requests = []
    for prompt, answer in turns:
        lattice = Lattice.from_logits(torch.zeros(len(answer), 15, VOCAB), 64)
        trace = Trace("server", torch.tensor(prompt + answer), len(prompt), 0, 0.0, lattice)
        requests.append((trace, Rounds(np.ones(len(answer), int))))
    server = imitated_server("chain", builder("chain", 15), DrafterFacts.assumed(15), 64, VOCAB)
    write_as_served(folder, server, requests, head)


def follower(table, last):
    """The table's likeliest token after these three, by the longest context that it has."""
    tokens, probs, _ = (column[0, 0] for column in table.look_up(keys_of(torch.tensor([[last]]))))
    return next((int(tokens[order, 0]) for order in (2, 1, 0) if probs[order, 0] > 0), None)


def check_table(table):
    """It has the common phrase, and neither a token of the secret nor a row for one."""
    assert [follower(table, PHRASE[start : start + 3]) for start in range(5)] == PHRASE[3:]
    assert not torch.isin(table.tokens, torch.tensor(SECRET)).any()
    contexts = keys_of(torch.tensor(SECRET).unfold(0, 3, 1))
    assert not torch.isin(contexts, table.keys).any()


def fit_recording(traffic, folder, *more):
    quick = ["fit.steps=5", "fit.adapter.passes=0", "tree.budget=3"]
    return run("+experiment=fit", f"fit.recording={traffic}", f"hydra.run.dir={folder}", *quick, *more)


def is_private(path):
    return not stat.S_IMODE(path.stat().st_mode) & 0o077


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.parametrize("habit", ["continues", "retries", "drops reasoning", "tells the time"])
def test_one_conversations_sentence_is_not_in_the_table_however_often_it_is_repeated(tmp_path, habit):
    rng = np.random.default_rng(0)
    serve(tmp_path, [*(turn for chat in chats(rng, 4) for turn in chat), *secretive(rng, habit)])
    groups = ddtree.load_recording(tmp_path).conversations()
    texts = []
    for request in (request for group in groups for request in group):
        written = request.tokens()[request.opening.prompt_length :, None]
        # The target also thinks of a token of the secret where nobody wrote it.
        thought = torch.cat([written, torch.full_like(written, SECRET[0])], 1)
        texts.append((request.tokens(), thought, torch.tensor([0.8, 0.2]).expand(thought.shape)))
    numbers = [number for number, group in enumerate(groups) for _ in group]
    check_table(NGramTable.count(texts, VOCAB, 10_000, numbers))
    assert follower(NGramTable.count(texts, VOCAB, 10_000), SECRET[:3]) == SECRET[3]


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """A recording in which one conversation repeats a secret, and a head that was fitted on it."""
    folder = tmp_path_factory.mktemp("fitted")
    rng = np.random.default_rng(0)
    serve(
        folder / "traffic",
        [*(turn for chat in chats(rng, 11) for turn in chat), *secretive(rng, "continues")],
    )
    assert fit_recording(folder / "traffic", folder / "fit") == 0
    return folder


def test_a_head_from_a_recording_is_marked_and_its_mark_is_inherited(fitted, pair, tmp_path, capsys):
    head = AdaptiveHead.load(fitted / "fit" / HEAD_FILE)
    assert head.from_traffic and is_private(fitted / "fit" / HEAD_FILE)
    secret_turn = ddtree.load_recording(fitted / "traffic").requests[-1]
    assert secret_turn.identity in head.fitted_on
    check_table(head.sources.table)

    earlier = f"fit.earlier_head={fitted / 'fit' / HEAD_FILE}"
    assert run("+experiment=fit", *pair, *FIT, earlier, "hydra.run.dir=pooled") == 0
    assert not (tmp_path / "drafter" / HEAD_FILE).exists() and "people's text" in capsys.readouterr().out
    pooled = AdaptiveHead.load(tmp_path / "pooled" / HEAD_FILE)
    assert pooled.from_traffic and pooled.fitted_on == head.fitted_on
    with pytest.raises(DDTreeError, match="never saved beside a drafter"):
        pooled.save(tmp_path / "drafter" / HEAD_FILE)


def test_a_head_and_a_shortlist_from_logged_answers_keep_only_what_is_common(pair, tmp_path):
    rng = np.random.default_rng(0)
    turns = [*secretive(rng, "continues"), *(turn for chat in chats(rng, 5) for turn in chat)]
    write_jsonl(
        tmp_path / "fit.jsonl", [{"prompt_token_ids": ids, "response": answer} for ids, answer in turns]
    )
    assert (
        run("+experiment=fit", *pair, *FIT, "data.answers=logged", "fit.shortlist=60", "hydra.run.dir=fit")
        == 0
    )
    assert not (tmp_path / "drafter" / HEAD_FILE).exists()
    head = AdaptiveHead.load(tmp_path / "fit" / HEAD_FILE)
    # A random target expects little of what was written, so the table may lack even the phrase.
    assert head.from_traffic and not torch.isin(head.sources.table.tokens, torch.tensor(SECRET)).any()
    assert not torch.isin(keys_of(torch.tensor(SECRET).unfold(0, 3, 1)), head.sources.table.keys).any()
    listed = set(json.loads((tmp_path / "fit/shortlist.json").read_text())["token_ids"])
    assert listed.isdisjoint(SECRET) and listed.issuperset(PHRASE)


def test_rows_with_a_cache_salt_are_learnt_from_only_if_the_operator_asks(pair, tmp_path, capsys):
    write_jsonl(tmp_path / "fit.jsonl", [{"prompt": "t10"}, {"prompt": "t11", "cache_salt": "a tenant's"}])
    for asked, count in ("false", 1), ("true", 2):
        chosen = settings("+experiment=fit", *pair, *FIT, f"fit.salted={asked}")
        assert len(mix_prompts(chosen.fit, "fit", chosen)) == count
        assert ("left out unless fit.salted=true" in capsys.readouterr().out) == (count == 1)


def test_a_logged_answer_that_is_cut_for_fitting_is_counted(pair, tmp_path, capsys):
    write_jsonl(tmp_path / "fit.jsonl", [{"prompt": [5], "response": [6] * length} for length in (3, 4)])
    chosen = settings("+experiment=fit", *pair, *FIT, "data.answers=logged", "fit.max_tokens=3")
    mix_prompts(chosen.fit, "fit", chosen)
    assert "1 answers are cut to fit.max_tokens=3" in capsys.readouterr().out


def test_an_earlier_releases_head_is_trusted_only_as_far_as_its_run_vouches_for_it(tmp_path):
    texts = [torch.tensor(text) for text in [SECRET, PHRASE, PHRASE, PHRASE]]
    table = NGramTable.count(
        [(text, text[1:, None], torch.ones(len(text) - 1, 1)) for text in texts], VOCAB, 99
    )
    file = tmp_path / HEAD_FILE
    AdaptiveHead(Sources(VOCAB, table), from_traffic=None).save(file)
    unknown = read_earlier_head(str(file), VOCAB)
    assert unknown.from_traffic
    check_table(unknown.sources.table)

    (tmp_path / "run.json").write_text(json.dumps({"format": 1, "settings": {"fit": {"recording": None}}}))
    public = read_earlier_head(str(file), VOCAB)
    assert public.from_traffic is False and len(public.sources.table.keys) == len(table.keys)
    (tmp_path / "run.json").write_text(json.dumps({"format": 1, "settings": {"fit": {"recording": "a"}}}))
    with pytest.raises(DDTreeError, match="fit it again"):
        read_earlier_head(str(file), VOCAB)


def test_a_head_is_judged_only_on_what_it_has_not_seen_and_is_never_replaced(fitted, tmp_path, capsys):
    shutil.copytree(fitted, tmp_path, dirs_exist_ok=True)
    traffic, file = tmp_path / "traffic", tmp_path / "fit" / HEAD_FILE
    first = AdaptiveHead.load(file)
    before = file.read_bytes()
    earlier = ddtree.load_recording(traffic)
    seen_turn = next(
        trace
        for trace, logged in zip(earlier, earlier.requests, strict=True)
        if logged.identity in first.fitted_on
    )
    new = [turn for chat in chats(np.random.default_rng(1), 2) for turn in chat]
    serve(traffic, [*new, ([*seen_turn.tokens.tolist(), 14], PHRASE)], head=file)

    recording = ddtree.load_recording(traffic)
    unseen = recording.unseen_by(recording.head)
    assert len(unseen) == len(earlier) - len(first.fitted_on) + len(new) and not unseen.was_seen_by(first)
    with pytest.warns(UserWarning, match="flatters it"):
        ddtree.replay(recording, "adaptive", 1, head=recording.head)
    quick = ["diagnose.trees=[adaptive]", "diagnose.budgets=[3]", "diagnose.report=false"]
    assert run("+experiment=diagnose", f"recording={traffic}", *quick, f"hydra.run.dir={tmp_path / 'd'}") == 0
    result = json.loads((tmp_path / "d/diagnosis.json").read_text())
    assert result["points"][-1]["rounds"] == ddtree.replay(unseen, "adaptive", 3, head=first).rounds
    assert (result["prompts"], result["traffic"]["estimated_requests"]) == (len(recording), len(unseen))

    capsys.readouterr()
    assert fit_recording(f"{fitted / 'traffic'}", fitted / "fit") == 0  # The same fit again adds no file.
    assert [each.name for each in (fitted / "fit").glob("*.head")] == [HEAD_FILE]
    (tmp_path / "fit/run.json").unlink()  # It names the recording's first folder.
    assert fit_recording(traffic, tmp_path / "fit") == 0
    assert file.read_bytes() == before and "adaptive-2.head" in capsys.readouterr().out.splitlines()[-1]
    second = AdaptiveHead.load(file.with_name("adaptive-2.head"))
    held_out = {request.identity for request in recording.requests} - second.fitted_on
    assert held_out and held_out.isdisjoint(first.fitted_on)


@pytest.mark.parametrize("log", ["public", "closed", "in a closed folder", "logged", "requests"])
def test_a_runs_files_are_no_more_readable_than_its_input(
    pair, tmp_path, capsys, usual_umask, monkeypatch, log
):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda self, file, **_: open(file, "w").close())
    (tmp_path / "logs").mkdir(0o700 if log == "in a closed folder" else 0o755)
    row = {"prompt": "t50 t51"} | ({"model": "served"} if log == "requests" else {"response": "t52 t53"})
    file = write_jsonl(tmp_path / "logs/log.jsonl", [row])
    file.chmod(0o640 if log == "closed" else 0o644)
    job = [
        "+experiment=sweep",
        "sweep.trees=[chain]",
        "sweep.budgets=[3]",
        "cost.concurrency=[]",
        "sweep.report=false",
    ]
    if log == "logged":
        job = ["data.answers=logged", "tree=chain"]
    assert run(*pair, *job, f"data.path={file}", "hydra.run.dir=out") == 0
    written = [path for folder in ("out", "outputs/recordings") for path in Path(folder).rglob("[!.]*.*")]
    written = [path for path in written if ".hydra" not in path.parts and path.suffix != ".log"]
    assert len(written) > 5 and all(map(is_private, written)) == (log != "public")
    said = f"goes to {tmp_path / 'out'}, and any tokens that it records to {tmp_path / 'outputs/recordings'}"
    assert (said in capsys.readouterr().out) == (log != "public")
    assert os.umask(0o022) == 0o022
    if log in ("public", "closed", "requests"):
        assert bool(json.loads(Path("out/sweep.json").read_text())["example"]) == (log == "public")


@pytest.mark.parametrize(
    ("keys", "is_log"), [({}, False), ({"temperature": 0.7}, True), ({"max_tokens": 9, "system": "Hi"}, True)]
)
def test_a_request_is_known_by_its_dialect_where_it_names_no_model(tmp_path, keys, is_log):
    file = write_jsonl(tmp_path / "log.jsonl", [{"messages": [{"role": "user", "content": "Hi"}]} | keys])
    assert is_request_log(file, DataSettings()) == is_log


def test_a_private_run_leaves_its_downloads_readable(tmp_path, monkeypatch, usual_umask):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: (tmp_path / "a").mkdir() or "a")
    with private_files():
        locate("some/model")
        (tmp_path / "b").mkdir()
    assert [is_private(tmp_path / name) for name in "ab"] == [False, True]
