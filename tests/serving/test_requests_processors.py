"""Each node of a tree gets the logits that vLLM's own processors give its path as a chain."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.serving.cpu.syncs import watch
from tests.serving.harness import vllm

VOCAB, NODES, MAX_DEPTH, PROMPT = 8, 14, 5, 3
MARKERS = dict(
    reasoning_start_token_ids=[0, 1],
    natural_reasoning_end_token_ids=[2, 2],
    reasoning_end_token_ids=[1, 0, 2],
)
REQUESTS = {
    "penalties": dict(presence_penalty=1.5, frequency_penalty=0.4, repetition_penalty=1.3, logit_bias={1: 2}),
    "bad words": dict(_bad_words_token_ids=[[0, 1, 2], [5], [1, 1], [2, 0, 0, 1], [1, 2, 6], [1, 0, 1, 7]]),
    "thinking budget": dict(thinking_token_budget=2),
    "none": {},
}


def random_tree():
    parent, depth = [-1], [0]
    while len(parent) < NODES:
        above = max(0, len(parent) - 1 - int(torch.randint(4, ())))
        above = above if depth[above] < MAX_DEPTH else 0
        parent.append(above)
        depth.append(depth[above] + 1)
    return parent, depth


def make_sampler(texts):
    from vllm.v1.worker.gpu.sample.sampler import Sampler
    from vllm.v1.worker.gpu.states import RequestState

    from tests.serving.cpu import worker  # noqa: F401  It installs the stand-ins.

    device = torch.device("cpu")
    requests = RequestState(len(texts), 16, 64, NODES - 1, VOCAB, device)
    config = SimpleNamespace(reasoning_config=SimpleNamespace(**MARKERS), speculative_config=None)
    sampler = Sampler(config, len(texts), VOCAB, device, requests)
    for (name, keys), text in zip(REQUESTS.items(), texts, strict=True):
        params = vllm.SamplingParams()
        for key, value in keys.items():
            setattr(params, key, value)
        requests.add_request(name, PROMPT, text, 0, 8)
        sampler.add_request(requests.req_id_to_index[name], params)
    requests.apply_staged_writes()
    sampler.apply_staged_writes()
    return sampler


def layout(slots, tokens, depth, roots):
    """vLLM's arguments for the requests in `slots`, with tokens and depths [B, N] and root positions [B]."""
    size = tokens.shape[1]
    return dict(
        expanded_idx_mapping=slots.repeat_interleave(size),
        idx_mapping=slots,
        idx_mapping_np=slots.numpy(),
        expanded_local_pos=torch.arange(size, dtype=torch.int32).repeat(len(slots)),
        input_ids=tokens.flatten().int(),
        pos=(roots[:, None] + depth).flatten(),
        seq_lens_upper_bound_np=np.full(len(slots), 16),
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_node_is_processed_as_the_end_of_its_own_path(seed):
    from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext

    from ddtree.serving.verifying.paths import Paths, process_logits

    torch.manual_seed(seed)
    texts = torch.randint(3, (len(REQUESTS), PROMPT + 1 + seed))
    texts[:, -3:] = torch.tensor([0, 1, seed])  # Reasoning has just begun.
    sampler = make_sampler(texts.tolist())
    slots = torch.tensor([sampler.req_states.req_id_to_index[name] for name in REQUESTS])
    roots = torch.full_like(slots, texts.shape[1] - 1)
    parent, depth = map(torch.tensor, random_tree())
    tokens = torch.cat([texts[:, -1:], torch.randint(3, (len(slots), NODES - 1))], 1)
    logits = torch.randn(len(slots), NODES, VOCAB)

    depths = depth.repeat(len(slots), 1)
    context = LogitsContext(**layout(slots, tokens, depths, roots))
    paths = Paths(context, sampler.req_states, parent.repeat(len(slots), 1), depths.flatten(), MAX_DEPTH)
    with watch() as seen:
        processed = process_logits(sampler, logits.flatten(0, 1), paths).view_as(logits)
    assert seen.files == {"paths.py"} and not seen.syncs

    for leaf in set(range(NODES)) - set(parent.tolist()):
        path = [leaf]
        while path[0]:
            path.insert(0, int(parent[path[0]]))
        chain = layout(slots, tokens[:, path], depths[:, path], roots)
        expected = sampler.apply_sampling_params(logits[:, path].flatten(0, 1), **chain)
        torch.testing.assert_close(processed[:, path].flatten(0, 1), expected)
    assert (processed != logits).flatten(1).any(1).tolist() == [True, True, True, False]


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
def test_log_probabilities_move_only_the_rows_and_the_tensor_that_are_read(mode):
    """Each request accepted nodes 2 and 3 of its 4 rows, and only the second asks for log-probabilities."""
    from ddtree.serving.drafting.trees import Trees
    from ddtree.serving.verifying.sampler import TreeSampler

    sampler = make_sampler([[1, 2, 3]] * len(REQUESTS))
    sampler.logprobs_mode = mode
    sampler.add_request(1, vllm.SamplingParams(logprobs=1))
    walker = object.__new__(TreeSampler)
    walker.sampler, walker.most_nodes = sampler, 3
    walker.trees = trees = Trees(3, NODES, MAX_DEPTH, MAX_DEPTH, torch.device("cpu"))
    trees.path[:, :3], trees.count[:] = torch.tensor([0, 2, 3]), 3

    raw, processed = torch.arange(12.0).expand(2, VOCAB, 12).mT.clone()
    walker._put_paths_first(raw, processed, torch.arange(3), np.arange(3), torch.arange(0, 13, 4))
    read, unread = (raw, processed) if mode == "raw_logprobs" else (processed, raw)
    assert read[:, 0].tolist() == [0, 1, 2, 3, 4, 6, 7, 7, 8, 9, 10, 11]
    assert unread[:, 0].tolist() == list(range(12))
