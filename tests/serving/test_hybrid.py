"""A Qwen3.5 target with vLLM's defaults: async scheduling, chunked prefill and prefix caching."""

import gc

import pytest
import torch

from tests.serving.harness import BUDGET, SETTINGS, greedy, prompt, vllm

SAMPLED = dict(max_tokens=10, ignore_eos=True, logprobs=1, temperature=0.9, seed=7)
REQUESTS = {
    "seed": SAMPLED,
    "filters": SAMPLED | dict(min_p=0.2, top_k=20, top_p=0.9),
    "bias": SAMPLED | dict(logit_bias={1: 100.0, 9: 2.0}, min_tokens=7, ignore_eos=False),
    "presence": SAMPLED | dict(temperature=0, presence_penalty=2.0, allowed_token_ids=[5, 6, 7, 8]),
    "repetition": SAMPLED | dict(repetition_penalty=1.8, frequency_penalty=1.0),
    "bad words": SAMPLED | dict(allowed_token_ids=[5, 6], bad_words=["t5 t5", "t6 t6 t6"]),
}


def sample(engine):
    params = [vllm.SamplingParams(**keys) for keys in REQUESTS.values()]
    return dict(
        zip(REQUESTS, engine.generate([prompt(4, i) for i in range(len(params))], params), strict=True)
    )


def text_of(output):
    return output.prompt_token_ids + list(output.outputs[0].token_ids)


def state_layout(runner):
    groups = [g for g in runner.kv_cache_config.kv_cache_groups if "linear_attn" in g.layer_names[0]]
    spec = groups[0].kv_cache_specs[groups[0].layer_names[0]]
    return spec.shapes, spec.page_size_bytes, groups[0].manager_config.params.num_speculative_blocks


@pytest.fixture(scope="module")
def plain(models):
    """What an engine does that has the plugin installed and doesn't ask for it."""
    with models.serve("hybrid", drafter=None) as engine:
        classes = {type(part) for part in (engine.runner, *engine.runner.model.modules())}
        return dict(outputs=sample(engine), layout=state_layout(engine.runner), classes=classes)


@pytest.fixture(scope="module")
def served(models, plain):
    with models.serve("hybrid", "windowed", attention_backend="flash_attn") as engine:
        yield engine


@pytest.fixture(scope="module")
def sampled(served, plain):
    served.expect([text_of(output) for output in plain["outputs"].values()])
    return sample(served), served.rounds


def test_engines_that_do_not_ask_are_untouched(plain):
    assert not [kind for kind in plain["classes"] if kind.__module__.startswith("ddtree")]


def test_state_takes_what_it_takes_without_speculation(served, plain):
    assert state_layout(served.runner) == plain["layout"]


def test_branches_match_transformers_and_the_standalone_drafter(served):
    served.check_greedy([prompt(5), prompt(11)], 14)
    assert sum(r.branched for r in served.rounds) >= 4
    assert {len(r.tokens) for r in served.rounds} == {BUDGET}
    served.check_drafts()


def test_trees_beside_a_chunked_prefill(served):
    served.check_greedy([prompt(3), prompt(70), prompt(2)], 12)
    assert any(r.mixed and r.branched for r in served.rounds)
    served.check_drafts()


def test_vllm_builds_the_other_requests_deltanet_metadata_from_their_own_tables(served):
    """On a GPU its own builder class reads state slots from the whole batch's tables, where trees come first.

    Only a check of the exact class keeps the plugin's builder off that path, and a CPU never takes it.
    """
    from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder

    class PosingAsGpu(str):
        type = "cuda"

    runner = served.runner
    group = next(g for groups in runner.attn_groups for g in groups if "linear_attn" in g.layer_names[0])
    arguments = group.kv_cache_spec, group.layer_names, runner.vllm_config, PosingAsGpu("cpu")

    def shortcuts(builder):
        return builder.supports_update_block_table, hasattr(builder, "mamba_aligned_state_indices")

    assert shortcuts(GDNAttentionMetadataBuilder(*arguments)) == (True, True)
    assert shortcuts(type(group.get_metadata_builder(0))(*arguments)) == (False, False)


def test_the_commit_is_right_after_the_weights_have_moved(served, monkeypatch):
    """With --offload-group-size, a layer's buffers hold another layer's weights once its pass has ended."""
    verifier = served.runner.verifier
    weights = [weight for layer in verifier.deltanets.values() for weight in layer.parameters()]
    commit = verifier.commit

    def commit_without_weights(*args):
        kept = [weight.clone() for weight in weights]
        for weight in weights:
            weight.data.fill_(torch.nan)
        commit(*args)
        for weight, values in zip(weights, kept, strict=True):
            weight.data.copy_(values)

    monkeypatch.setattr(verifier, "commit", commit_without_weights)
    served.check_greedy([prompt(12, 5)], 9)
    assert any(r.branched for r in served.rounds)


def test_the_requested_backend_does_the_prefill(served):
    layers = served.runner.verifier.attentions.values()
    assert {type(layer.backend.__self__).__name__ for layer in layers} == {"FlashAttentionImpl"}


def test_trees_are_cut_at_the_length_limit(served):
    served.check_greedy([prompt(SETTINGS["max_model_len"] - 16)], 15)
    assert any(len(r.tokens) < BUDGET and r.branched for r in served.rounds)


def test_a_prompt_of_one_token_starts_from_no_state_beside_a_tree(served):
    engine, texts = served.llm.llm_engine, [served.greedy(prompt(4), 12), served.greedy([40], 4)]
    served.expect(texts)
    served.llm.reset_prefix_cache()
    for layer in served.runner.verifier.deltanets.values():
        for cache in layer.kv_cache:
            cache.fill_(3.0)
    engine.add_request("first", {"prompt_token_ids": prompt(4)}, greedy(12))
    outputs = [*engine.step(), *engine.step()]
    engine.add_request("late", {"prompt_token_ids": [40]}, greedy(4))
    while engine.has_unfinished_requests():
        outputs += engine.step()
    finished = {output.request_id: output for output in outputs}
    assert any(r.mixed for r in served.rounds)
    served.check_logprobs(finished["late"])
    assert [text_of(finished[name]) for name in ("first", "late")] == texts


def test_prefix_hits_change_neither_text_nor_acceptance(served):
    start, runs = prompt(37), []
    for _ in range(2):
        (output,) = served.check_greedy([start], 8)
        runs.append((output.num_cached_tokens, [r.path for r in served.rounds]))
        served.check_drafts()
    (cold, cold_paths), (warm, warm_paths) = runs
    assert (cold, warm) == (0, 32) and cold_paths == warm_paths


@pytest.mark.parametrize("length", [9, 10, 12])
def test_a_follow_up_resumes_from_a_state_saved_in_a_round(served, length):
    (first,) = served.check_greedy([prompt(length, 3)], 20 - length)
    assert any(r.context < 16 <= r.context + len(r.path) for r in served.rounds)
    (second,) = served.check_greedy([text_of(first) + prompt(3)], 3)
    assert second.num_cached_tokens == 16


@pytest.mark.parametrize("name", REQUESTS)
def test_sampling_equals_plain_vllm(sampled, plain, served, name):
    outputs, rounds = sampled
    assert text_of(outputs[name]) == text_of(plain["outputs"][name])
    served.check_logprobs(outputs[name])
    own = [r for r in rounds if r.request.split("-")[0] == outputs[name].request_id]
    assert any(r.branched for r in own)


def test_no_chain_is_built_while_nobody_needs_one(served, monkeypatch):
    monkeypatch.setattr(served.runner.speculator, "chain_builder", lambda *args: pytest.fail("built a chain"))
    served.check_greedy([prompt(4, 6)], 4)
    assert served.rounds


def test_counters_count_nodes_and_positions_mean_depth(served):
    names = ("drafts", "draft_tokens", "accepted_tokens", "accepted_tokens_per_pos")
    before = [served.counter(f"spec_decode_num_{name}") for name in names]
    text = served.greedy(prompt(6), 14)
    served.expect([text])
    # A stop in the text would leave a further round in flight, which the scheduler never counts.
    served.generate([prompt(6)] * 2, greedy(14))
    drafts, nodes, accepted, by_depth = (
        (served.counter(f"spec_decode_num_{name}") - old).tolist()
        for name, old in zip(names, before, strict=True)
    )
    rounds = [r for r in served.rounds if r.context + 1 < len(text)]
    depths = [len(r.path) - 1 for r in rounds]
    assert (drafts, accepted) == (len(rounds), sum(depths))
    assert nodes == sum(token >= 0 for r in rounds for token in r.tokens)
    assert by_depth == [sum(depth > position for depth in depths) for position in range(BUDGET)]
    assert any(r.path[-1] > len(r.path) for r in rounds)


def test_memory_is_flat_over_finished_and_cancelled_requests(served):
    engine, usage = served.llm.llm_engine, []
    for wave in range(50):
        names = [f"{wave}.{i}" for i in range(4)]
        for name in names:
            engine.add_request(name, {"prompt_token_ids": prompt(2)}, greedy(2, logprobs=None))
        engine.step()
        engine.abort_request(names[1:])
        while engine.has_unfinished_requests():
            engine.step()
        if wave in (4, 49):
            served.expect([])
            gc.unfreeze()
            gc.collect()
            live = [x for x in gc.get_objects() if type(x) is torch.Tensor]
            usage.append((len(live), sum(x.nbytes for x in live if x.layout == torch.strided)))
            del live
    (tensors, size), (later_tensors, later_size) = usage
    assert later_tensors <= tensors and later_size - size < 4 * 180  # less than one int32 for each request
    served.check_greedy([prompt(7)], 6)  # the slots of cancelled requests are sound
