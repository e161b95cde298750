"""The whole loop: serve and record, kill, diagnose and fit with no models, and serve with the new head."""

import io
import json
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import redirect_stdout
from dataclasses import replace
from types import SimpleNamespace

import pytest

import ddtree
from ddtree.analysis.replay import build_at
from ddtree.builders import TreeSpec
from ddtree.builders.adaptive import VLLM_NOISE, AdaptiveHead
from ddtree.serving.traffic.options import RecordOptions
from tests.cli import run
from tests.recordings.test_served import drain, full_disk
from tests.serving.cpu.syncs import watch
from tests.serving.harness import Served, greedy, prompt, vllm

BUDGET = 7
OUTPUT = 6
LIMITS = dict(max_num_seqs=2, max_model_len=64)
SERVER = """
import json, pathlib, sys, vllm
job = pathlib.Path(sys.argv[1])
from ddtree.serving.scheduling import sizing
sizing.SIZES = ()  # Each size takes seconds to time here.
engine, prompts, length = json.loads(job.read_text())
llm = vllm.LLM(**engine)
params = vllm.SamplingParams(temperature=0, max_tokens=length, ignore_eos=True)
while True:
    outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    with job.with_name("answers").open("a") as answers:
        print([list(output.outputs[0].token_ids) for output in outputs], file=answers)
"""


@pytest.fixture(scope="module")
def loop(models, tmp_path_factory):
    """The first server, a chain of a fixed size, is killed while it answers the same prompts again."""
    folder = tmp_path_factory.mktemp("loop")
    traffic, answers = folder / "traffic", folder / "answers"
    target = shutil.copytree(models.target("dense")[0], folder / "models" / "target")
    drafter = shutil.copytree(models.drafter("dflash"), folder / "models" / "drafter")
    speculation = dict(model=str(drafter), speculator_options=dict(tree="chain", record=str(traffic)))
    engine = models.arguments("dense", "dflash", speculation, **LIMITS) | {"model": str(target)}
    prompts = [prompt(4, seed) for seed in range(6)]
    (folder / "job.json").write_text(json.dumps([engine, prompts, OUTPUT]))
    with subprocess.Popen([sys.executable, "-c", SERVER, folder / "job.json"]) as server:
        try:
            while not answers.exists() or len(ddtree.load_recording(traffic)) <= len(prompts):
                assert server.poll() is None
                time.sleep(0.2)
        finally:
            server.kill()

    (folder / "models").rename(folder / "gone")
    with redirect_stdout(io.StringIO()) as printed:
        diagnosis = ["+experiment=diagnose", f"recording={traffic}", "diagnose.report=false"]
        assert run(*diagnosis, f"hydra.run.dir={folder / 'diagnosis'}") == 0
        assert run("+experiment=fit", f"fit.recording={traffic}", f"hydra.run.dir={folder / 'fit'}") == 0
    (folder / "gone").rename(folder / "models")
    flag = json.loads(shlex.split(printed.getvalue().splitlines()[-1])[1])
    return SimpleNamespace(folder=folder, traffic=traffic, prompts=prompts, flag=flag, answers=answers)


@pytest.fixture(scope="module")
def served(models, loop):
    """With the flag that the fit printed, and a cache so small that two long requests don't fit."""
    options = loop.flag["speculator_options"] | dict(record=str(loop.folder / "again"))
    speculation = loop.flag | dict(num_speculative_tokens=BUDGET, speculator_options=options)
    settings = dict(async_scheduling=True, num_gpu_blocks_override=6, **LIMITS)
    with pytest.MonkeyPatch.context() as patch:
        # Each size and each timed batch takes seconds here.
        patch.setattr("ddtree.serving.scheduling.sizing.SIZES", ())
        patch.setattr("ddtree.serving.startup.costs._doubling_up_to", lambda most: [1])
        with models.serve("dense", "dflash", speculation, **settings) as engine:
            yield engine


def recorded(served: Served, since=0):
    served.llm.llm_engine.step()  # The worker hears of a request's end with the next step.
    writer = served.runner.recorder
    drain(writer)
    return ddtree.load_recording(writer.log.folder)[since:] if writer.log.folder else []


def test_a_killed_servers_recording_has_its_answers_and_every_sizes_cost(loop):
    recording = ddtree.load_recording(loop.traffic)
    answers = json.loads(loop.answers.read_text().splitlines()[0])
    texts = [start + answer for start, answer in zip(loop.prompts, answers, strict=True)]
    assert [trace.tokens.tolist() for trace in recording[:6]] == texts  # and no request of the warm-up
    assert recording[0].lattice.tokens.shape[-1] == 64  # The chain itself needs one.
    assert (
        ddtree.replay(recording, "chain").accept_lengths == ddtree.replay(recording, "served").accept_lengths
    )

    result = json.loads((loop.folder / "diagnosis" / "diagnosis.json").read_text())
    assert result["diagnosis"]["tokens"] == len(recording) * (OUTPUT - 1)  # The prefill gives the first.
    assert set(recording.server.step_seconds) == {0, recording.facts.depth}
    assert result["plan"]["costs"].startswith("the steps that the server timed")


def test_the_new_head_is_served_and_a_copy_is_recorded(served, loop):
    served.expect([])
    outputs = served.generate(loop.prompts, greedy(OUTPUT))
    for output, trace in zip(outputs, ddtree.load_recording(loop.traffic), strict=False):
        served.check_logprobs(output)
        assert list(output.outputs[0].token_ids) == trace.output.tolist()
    again = recorded(served)[-6:]
    assert again.head.read_bytes() == (loop.folder / "fit" / "adaptive.head").read_bytes()
    assert again.server.tree == "adaptive" and AdaptiveHead.load(again.head).from_traffic


def test_replay_without_vllm_builds_the_servers_trees_from_its_noise(served):
    since = len(recorded(served))
    served.expect([])
    with watch() as seen:
        served.generate([prompt(5)], greedy(8, temperature=1.5))  # vLLM draws the seed.
    assert "format.py" in seen.files and not {"format.py", "recorder.py"} & dict(seen.syncs).keys()
    recording = recorded(served, since)
    (trace,) = recording

    def shared_nodes(noise):
        head = AdaptiveHead.load(recording.head)
        head = replace(head, sources=head.sources.with_sampler(noise))
        builder = TreeSpec("adaptive", BUDGET).builder(recording.facts.depth, head)
        trees = build_at(trace, builder, trace.anchors).tokens[:, 1:].tolist()
        pairs = zip(trees, served.rounds, strict=False)
        return sum(len(set(own) & set(real.tokens)) / len(set(real.tokens)) for own, real in pairs) / len(
            trees
        )

    assert shared_nodes(trace.noise) > 0.95  # Rounding to 16 bits may swap a near tie.
    assert shared_nodes(VLLM_NOISE[True]) < 0.8
    replayed = ddtree.replay(recording, "adaptive", BUDGET, head=recording.head)
    assert replayed.accept_lengths == [trace.emitted.tolist()]


def test_stopped_cancelled_and_preempted_requests_are_recorded_truly(served):
    since = len(recorded(served))
    candidates = (served.greedy(prompt(3, seed), 12) for seed in range(20))
    text = next(text for text in candidates if text[7] not in text[3:7])
    served.expect([text])
    (stopped,) = served.generate([text[:3]], greedy(12, stop_token_ids=[text[7]]))
    engine = served.llm.llm_engine
    engine.add_request("cancelled", {"prompt_token_ids": text[:3]}, greedy(40))
    while not any(len(output.outputs[0].token_ids) > 1 for output in engine.step()):
        pass
    engine.abort_request(["cancelled"])
    first, second = recorded(served, since)
    assert first.output.tolist() == list(stopped.outputs[0].token_ids)
    assert second.tokens.tolist()[: len(text)] == text[: len(second.tokens)]

    before = served.counter("num_preemptions")
    outputs = served.check_greedy([prompt(18, 1), prompt(18, 2)], 22)
    assert served.counter("num_preemptions") > before
    texts = [output.prompt_token_ids + list(output.outputs[0].token_ids) for output in outputs]
    parts = [trace.tokens.tolist() for trace in recorded(served, since + 2)]
    assert len(parts) > 2 and all(text in parts for text in texts)
    assert all(any(part == text[: len(part)] for text in texts) for part in parts)


def test_a_full_disk_stops_no_request_and_is_said_once(served, monkeypatch):
    served.check_greedy([prompt(3)], 3)
    since = len(recorded(served))
    writer = served.runner.recorder
    warnings = []
    monkeypatch.setattr(writer, "_warn", warnings.append)
    with full_disk(writer.log.folder):
        served.check_greedy([prompt(4), prompt(5), prompt(6)], 5)
        assert not recorded(served, since)
    served.check_greedy([prompt(7)], 5)
    assert [trace.prompt_length for trace in recorded(served, since)] == [7]
    (warning,) = warnings
    assert "No space left on device" in warning


def test_a_share_of_a_batch_gets_its_own_candidates(served, monkeypatch):
    since = len(recorded(served))
    taken = iter([False, True])
    monkeypatch.setattr(RecordOptions, "takes", lambda *_: next(taken))
    served.check_greedy([prompt(3), prompt(4)], 8)
    (trace,) = recorded(served, since)
    offered = trace.lattice.tokens[:, 0, 0, :2]
    assert trace.prompt_length == 4 and (offered == trace.future(trace.anchors, 1)).any(1).all()


def test_a_request_with_a_cache_salt_is_served_and_not_recorded(served):
    since = len(recorded(served))
    prompts = [{"prompt_token_ids": prompt(3), "cache_salt": "a tenant's"}, {"prompt_token_ids": prompt(4)}]
    outputs = served.llm.generate(prompts, greedy(4), use_tqdm=False)
    assert [len(output.outputs[0].token_ids) for output in outputs] == [4, 4]
    recording = recorded(served, since)
    assert [trace.prompt_length for trace in recording] == [4]
    assert set(recording.server.weights) == {"target", "drafter"}


def test_a_bad_option_stops_the_start(models):
    speculation = dict(speculator_options=dict(record_share=0.5))
    with pytest.raises(Exception, match='does nothing without "record"'):
        vllm.EngineArgs(**models.arguments("dense", "dflash", speculation)).create_engine_config()
