"""A logged conversation's turns are recorded once, and score as they would alone."""

import shutil
from pathlib import Path

import pytest
import torch

import ddtree
from ddtree.analysis.statistics import Bootstrap
from ddtree.drafters import load_drafter
from ddtree.experiments.data import Request
from ddtree.experiments.record.backend import EngineBackend
from ddtree.experiments.record.recorder import Recorder
from ddtree.hub import read_json
from ddtree.recordings import stored
from ddtree.target import Target, load_target
from tests.cli import read_jsonl, run, write_jsonl
from tests.experiments.data.common import assistant, user
from tests.tiny import drafter_config, save_drafter, save_target


def conversation(shared):
    """Turns of 9 new tokens and an answer of 6, each of which keeps so many tokens of the one before."""
    draw = torch.Generator().manual_seed(0)
    turns = []
    for count in shared:
        ids = torch.randint(3, 16, (15,), generator=draw).tolist()
        turns.append(
            Request("a", ids[:9], answer=ids[9:], earlier=turns[-1] if turns else None, shared=count)
        )
    return turns


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    save_target(folder / "target", "qwen3_5", vocab_size=16)
    target = load_target(folder / "target", "cpu")
    config = drafter_config(
        vocab_size=16, layer_types=["sliding_attention", "full_attention"], sliding_window=8
    )
    return EngineBackend(target, load_drafter(save_drafter(folder / "drafter", config), target))


def record(folder, backend, requests):
    return Recorder(folder, {}, {}, ddtree.SamplingParams(), lambda: backend).record(requests, {3: 2, 5: 4})


def test_turns_get_the_candidates_that_they_get_alone_from_one_pass(tmp_path, backend, monkeypatch):
    # They go on from the end, from before the answer, from two turns back, and from nothing.
    turns = conversation([0, 15, 24, 39, 12, 27, 0, 15])
    alone = record(
        tmp_path / "alone", backend, [Request("a", each.ids, answer=each.answer) for each in turns]
    )
    read, prefill = [], Target.prefill
    monkeypatch.setattr(Target, "prefill", lambda *given: read.append(given[1].shape[1]) or prefill(*given))
    monkeypatch.setattr("ddtree.drafters.recording.CHUNK", 7)
    together = record(tmp_path / "together", backend, turns)
    assert sum(read) <= 15 * len(turns)
    for size in (3, 5):
        for ours, theirs in zip(together[size], alone[size], strict=True):
            assert ours.tokens.equal(theirs.tokens) and ours.prompt_length == theirs.prompt_length
            torch.testing.assert_close(ours.lattice.logq, theirs.lattice.logq, atol=1e-4, rtol=0)


def test_a_turn_is_read_in_any_order_and_a_lost_file_is_recorded_again(tmp_path, backend):
    turns = conversation([0, 15, 24, 39, 12])
    recording = record(tmp_path, backend, turns)[3]
    for index in (3, 4, 1):
        stored._last_read.clear()
        assert recording[index].tokens.tolist() == turns[index].ids + turns[index].answer
    recording.requests[0].text.unlink()
    stored._last_read.clear()
    with pytest.raises(ddtree.DDTreeError, match="is missing; run again"):
        recording[2]
    assert record(tmp_path, backend, turns[2:3])[3][0].output.tolist() == turns[2].answer


def test_a_resample_takes_a_conversation_whole():
    weights = Bootstrap(5, [0, 0, 0, 1, 2]).weights
    assert (weights[:, :3] == weights[:, :1]).all() and (weights[:, 2:].sum(1) == 3).all()


def test_a_runs_files_grow_with_a_conversations_length(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda self, file, **_: open(file, "w").close())
    monkeypatch.setattr("ddtree.experiments.compare.arms.WHOLE_PROMPT_TOKENS", 50)
    shutil.copytree(checkpoint("llama")[0], "target")
    template = "{% for m in messages %}{{ 't3' if m.role == 'user' else 't4' }} {{ m.content }} {% endfor %}"
    Path("target/chat_template.jinja").write_text(template + "{% if add_generation_prompt %}t4{% endif %}")
    save_drafter(tmp_path / "drafter")
    turns = [(user(f"t{10 + step} " * 20), assistant(f"t{30 + step} t9")) for step in range(6)]
    messages = [message for turn in turns for message in turn]
    write_jsonl(Path("log.jsonl"), [{"messages": messages}, {"messages": messages[2:6]}])
    job = ["target.path=./target", "drafter.path=./drafter", "data.path=log.jsonl", "target.device=cpu"]
    job += [
        "data.answers=logged",
        "data.turns=null",
        "tree=ddtree",
        "tree.budget=4",
        "recordings.folder=kept",
    ]
    sweep = ["+experiment=sweep", "sweep.trees=[ddtree]", "sweep.budgets=[4]", "sweep.widths=[null]"]
    sweep += ["sweep.block_sizes=[null]", "sweep.report=false", "cost.concurrency=[]", "data.shuffle=null"]
    assert run(*sweep, *job, "hydra.run.dir=sweep") == run(*job, "baselines=[]", "hydra.run.dir=out") == 0

    assert read_json(Path("sweep/sweep.json"))["points"][0]["tokens"] == 2 * 8
    texts = [stored.read_checked_tensors(file, 2)[0]["tokens"] for file in Path("kept").glob("*/texts/*")]
    assert sum(map(len, texts)) == 24 * 8
    for folder in ("sweep", "out"):
        assert Path(folder, "decoded.txt").read_text().count("t13") == 20
    prompts, text = [], []
    for row in read_jsonl(Path("out/generations.jsonl")):
        prompts.append(text[: row["shared_tokens"]] + row["prompt_token_ids"])
        text = prompts[-1] + row["token_ids"]
        assert len(row["prompt_token_ids"]) <= 72
    assert prompts == [
        trace.tokens[: trace.prompt_length].tolist() for trace in ddtree.load_recording("sweep")
    ]
