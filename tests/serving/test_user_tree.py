"""A user's builder, named by its import path, at the sizes that vLLM's table per batch size gives."""

import inspect

import pytest
import torch

from ddtree import DDTreeError, Tree
from tests.serving.harness import BUDGET, greedy, prompt


class TwoWide:
    """Every node's two best children, a level at a time. It works on the host, as a first attempt would."""

    def __init__(self, depth, budget, width, children):
        self.budget, self.width, self.max_depth = budget, children, depth
        self.texts = []
        self.first_parent = 0

    def __call__(self, lattice, history, kernels):
        assert "_generate_draft" not in [frame.function for frame in inspect.stack(0)], "a graph holds that"
        rows = zip(history.tokens.tolist(), history.position.tolist(), strict=True)
        self.texts += [tokens[: position + 1] for tokens, position in rows]
        node = torch.arange(self.budget + 1)
        parent = (node - 1) // 2
        depth = (node + 1).log2().long()
        tokens = lattice.tokens[:, depth - 1, 0, (node - 1) % 2]
        tokens[:, 0] = history.anchor
        parent[1] = self.first_parent
        parent, depth = (column.repeat(len(tokens), 1) for column in (parent, depth))
        return Tree(tokens, parent, depth, torch.zeros(tokens.shape), self.max_depth)


@pytest.fixture(scope="module")
def served(models):
    options = dict(tree=f"{__name__}.TwoWide", size="auto", options={"children": 2})
    table = [(1, 1, BUDGET), (2, 3, 5), (4, 4, 0)]
    speculation = dict(speculator_options=options, num_speculative_tokens_per_batch_size=table)
    with models.serve("dense", "dflash", speculation) as engine:
        yield engine


def test_the_users_trees_are_verified_at_the_tables_sizes(served):
    prompts = [prompt(5), prompt(8)]
    texts = [served.greedy(prompts[0], 7), served.greedy(prompts[1], 18)]
    served.expect(texts)
    seen = served.runner.speculator.builder.builder.texts
    seen.clear()
    outputs = served.generate(prompts, [greedy(7), greedy(18)])
    for output, text in zip(outputs, texts, strict=True):
        served.check_logprobs(output)
        assert output.prompt_token_ids + list(output.outputs[0].token_ids) == text
    sizes = [len(r.tokens) for r in served.rounds]
    assert sizes == sorted(sizes) and set(sizes) == {5, BUDGET}
    assert all(r.parent == [(node - 1) // 2 for node in range(len(r.parent))] for r in served.rounds)
    assert max(len(r.path) for r in served.rounds) >= 3

    # The second request took over the first one's row of the histories when that left.
    whole = [served.greedy(text, 8) for text in texts]  # A last round may run past the end.
    assert len(seen) > 6 and all(any(text[: len(start)] == start for text in whole) for start in seen)


def test_a_request_in_a_used_slot_gets_its_own_history(served):
    builder = served.runner.speculator.builder.builder
    for start in (prompt(9, 1), prompt(4, 2)):
        builder.texts.clear()
        served.generate([start], greedy(3))
        assert builder.texts[0][:-1] == start


def test_vllms_warm_up_is_cut_to_the_rows_that_memory_is_kept_for(served):
    """It gives three requests whole trees, and then one request."""
    from vllm.v1.worker.gpu.warmup import _warmup_kernels

    served.expect([])
    served.llm.collective_rpc(
        lambda worker: _warmup_kernels(worker.model_runner, worker.execute_model, worker.sample_tokens, True)
    )
    assert [len(r.tokens) for r in served.rounds] == [5, 5, 5, BUDGET, BUDGET]


def test_a_warm_up_step_with_more_requests_than_can_draft_decodes_plainly(served):
    from vllm.v1.core.sched.output import SchedulerOutput

    from ddtree.serving.verifying.step import cut_to_fit

    step = SchedulerOutput.make_empty()
    step.num_spec_tokens_to_schedule = BUDGET
    step.num_scheduled_tokens = dict.fromkeys("abcd", BUDGET + 1)
    step.scheduled_spec_decode_tokens = {request: [0] * BUDGET for request in "abcd"}
    cut = cut_to_fit(step, served.runner.ladder)
    assert (cut.num_spec_tokens_to_schedule, cut.scheduled_spec_decode_tokens) == (0, {})
    assert (cut.num_scheduled_tokens, cut.total_num_scheduled_tokens) == (dict.fromkeys("abcd", 1), 4)


def test_something_that_is_not_a_tree_is_refused_by_name(served):
    served.runner.speculator.builder.builder.first_parent = 5
    with pytest.raises(DDTreeError, match="TwoWide returned something that is not a tree"):
        served.generate([prompt(3)], greedy(3))
