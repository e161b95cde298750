"""vLLM's default graph mode, on imitation graphs that replay without running the plugin's Python."""

import pytest

from ddtree.serving.scheduling.sizing import Sizer, StepCosts
from tests.serving.cpu.graphs import Graph
from tests.serving.cpu.syncs import watch
from tests.serving.harness import BUDGET, greedy, prompt
from tests.serving.test_recording import recorded

NODES = BUDGET + 1
SIZES = (0, 4, BUDGET)  # 4 is the drafter's depth


@pytest.fixture(scope="module")
def engine(models, tmp_path_factory):
    """With the model file that NVIDIA GPUs get, and so with the breakable graphs that it uses.

    Left to itself, vLLM would capture whole trees for one request only.
    """
    from vllm.config.compilation import CUDAGraphCaptureDefaults

    from tests.serving.cpu.host import HostPlatform, constant
    from tests.serving.cpu.like_gpu import use_nvidias_model

    graphs = dict(
        cudagraph_mode="FULL_AND_PIECEWISE",
        prefill_cudagraph_capture_token_sizes=[4 * NODES],
    )
    with pytest.MonkeyPatch.context() as patch:
        defaults = CUDAGraphCaptureDefaults(legacy_max_tokens=NODES)
        patch.setattr(HostPlatform, "get_cudagraph_capture_defaults", constant(defaults))
        patch.setattr(HostPlatform, "get_decode_cudagraph_capture_grid", constant([1, 4]))
        # Each size and each timed batch takes seconds here.
        patch.setattr("ddtree.serving.scheduling.sizing.SIZES", ())
        patch.setattr("ddtree.serving.startup.costs._doubling_up_to", lambda most: [2])
        patch.setattr("ddtree.serving.startup.costs.LONG_CONTEXTS", (100, 60))
        patch.setattr("ddtree.serving.startup.costs.LEAST_LONG_TOKENS", 60)
        use_nvidias_model(patch)
        auto = dict(speculator_options=dict(size="auto", record=str(tmp_path_factory.mktemp("traffic"))))
        with models.serve("hybrid", "dflash", auto, enforce_eager=False, compilation_config=graphs) as engine:
            yield engine


def price(served, best_sizes):
    """Replace the measured costs by ones under which n requests take best_sizes[n - 1]."""
    seconds = {
        size: {n: 1 if size == best else 100 for n, best in enumerate(best_sizes, 1)} for size in SIZES
    }
    served.runner.unsent.pop("step_costs", None)
    served.scheduler.sizer = Sizer(served.scheduler.sizer.ladder, StepCosts(seconds))


@pytest.fixture
def served(engine):
    price(engine, [BUDGET] * 4)
    return engine


def test_the_scheduler_gets_the_costs_measured_at_start_up(engine):
    costs = engine.runner.step_costs
    assert {size: list(row) for size, row in costs.seconds.items()} == {size: [2] for size in SIZES}
    assert all(seconds > 0 for row in costs.seconds.values() for seconds in row.values())
    assert tuple(costs.per_token) == SIZES and min(costs.per_token.values()) >= 0
    engine.runner.unsent["step_costs"] = costs  # as at start-up, whichever test ran first
    engine.generate([prompt(3)], greedy(1))
    assert engine.scheduler.sizer.costs == costs and not engine.runner.unsent


@pytest.fixture
def layer_calls(monkeypatch):
    """Counts the Python calls of the plugin's DeltaNet layer, which a replay doesn't make."""
    from ddtree.serving.verifying import deltanet

    calls = []
    verify = deltanet.DeltaCore.verify
    monkeypatch.setattr(deltanet.DeltaCore, "verify", lambda *a, **k: calls.append(1) or verify(*a, **k))
    return calls


def test_whole_rounds_replay(served, layer_calls):
    """Three requests run in the graphs for four, and cross a block's end."""
    assert ".nvidia." in type(served.runner.model).__module__
    before = Graph.replays
    first, *_ = served.check_greedy([prompt(9), prompt(10), prompt(12)], 12)
    assert sum(r.branched for r in served.rounds) >= 4
    assert Graph.replays > before and not layer_calls
    served.check_drafts()
    (second,) = served.check_greedy([first.prompt_token_ids + list(first.outputs[0].token_ids)], 2)
    assert second.num_cached_tokens == 16


def test_a_recording_has_the_drafts_of_replayed_graphs_at_each_size(served):
    """Three requests are padded to four and take small trees, and the last takes whole ones."""
    since = len(recorded(served))
    price(served, [BUDGET, 4, 4, 4])
    texts = [served.greedy(prompt(length), 14) for length in (3, 4, 5)]
    served.expect(texts)
    served.generate([text[:-14] for text in texts], [greedy(5), greedy(5), greedy(14)])
    traces = list(recorded(served, since))
    assert [trace.tokens.tolist() for trace in traces] == [texts[0][:-9], texts[1][:-9], texts[2]]
    assert set(traces[2].nodes) >= {4, BUDGET}
    for trace in traces:  # The steered drafter offers the next token first or second.
        assert (trace.lattice.tokens[:, 0, 0, :2] == trace.future(trace.anchors, 1)).any(1).all()


def test_the_size_follows_requests_as_they_arrive_and_leave(served, monkeypatch):
    """Every step without a newcomer replays graphs, of the target and of the drafter."""
    best_sizes = [BUDGET, 4, BUDGET, 0]
    price(served, best_sizes)
    lengths = dict(first=40, second=26, third=13, fourth=5)
    starts = {name: prompt(3, seed) for seed, name in enumerate(lengths, 10)}
    texts = {name: served.greedy(starts[name], length) for name, length in lengths.items()}
    served.expect(list(texts.values()))
    runner = served.runner
    monkeypatch.setattr(runner.speculator, "_generate_draft", lambda *args: pytest.fail("drafted in Python"))
    steps = []  # the requests and the size of each step that replayed a full graph
    prepare = runner.prepare_inputs

    def watched(scheduled, state, graph, *args):
        if graph.cg_mode.name == "FULL":
            steps.append((len(state.req_ids), graph.uniform_token_count - 1))
        else:
            assert state.has_prefill or len(set(state.num_scheduled_tokens)) > 1
        return prepare(scheduled, state, graph, *args)

    monkeypatch.setattr(runner, "prepare_inputs", watched)
    llm_engine = served.llm.llm_engine
    outputs = []
    for name, length in lengths.items():
        llm_engine.add_request(name, {"prompt_token_ids": starts[name]}, greedy(length))
        outputs += [*llm_engine.step(), *llm_engine.step()]
    while llm_engine.has_unfinished_requests():
        outputs += llm_engine.step()

    for name, output in {output.request_id: output for output in outputs}.items():
        served.check_logprobs(output)
        assert starts[name] + list(output.outputs[0].token_ids) == texts[name]
    assert set(steps) >= set(enumerate(best_sizes, 1))
    assert steps[0] == steps[-1] == (1, BUDGET)
    assert {len(r.tokens) for r in served.rounds if r.branched} == {BUDGET, 4}
    served.check_drafts()


def test_the_scheduler_learns_which_nodes_are_accepted(served, monkeypatch):
    monkeypatch.setattr("ddtree.serving.scheduling.sizing.HALF_LIFE_STEPS", float("inf"))
    (output,) = served.check_greedy([prompt(6)], 12)
    seen = served.scheduler.sizer.tiers
    paths = [r.path for r in served.rounds][: int(seen.verified[0])]  # A last one may be still in flight.
    assert sum(map(len, paths)) >= len(output.outputs[0].token_ids) - 1
    assert seen.accepted.tolist() == [sum(node in path for path in paths) for node in range(NODES)]


def test_mixed_steps_run_in_piecewise_graphs(served, layer_calls):
    served.check_greedy([prompt(3, 1), prompt(66, 1)], 9)
    assert any(r.mixed and r.branched for r in served.rounds) and layer_calls
    served.check_drafts()


def test_the_round_makes_no_host_sync(served):
    """Capture refuses a sync inside a graph. This covers the code between graphs, and mixed steps."""
    prompts = [prompt(3, 2), prompt(45, 2)]
    served.expect([served.greedy(p, 5) for p in prompts])
    with watch() as seen:
        served.generate(prompts, [greedy(5), greedy(3, presence_penalty=0.1, bad_words=["t5 t6"])])
    assert {r.mixed for r in served.rounds} == {False, True}
    assert (
        seen.files >= {"runner.py", "sampler.py", "paths.py", "deltanet.py", "attention.py"}
        and not seen.syncs
    )
