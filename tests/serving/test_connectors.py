"""Blocks that trees wrote go through vLLM's offloading connectors and come back right. Others are refused."""

import pytest

from ddtree import DDTreeError
from tests.serving.harness import greedy, prompt, vllm

BLOCK = 16


@pytest.fixture
def offloading(monkeypatch):
    from tests.serving.cpu import offloading

    offloading.install(monkeypatch)


def offloaded(connector, monkeypatch):
    """Settings with which every block is offloaded. By default only a prompt's are, which no tree wrote."""
    is_simple = connector == "SimpleCPUOffloadConnector"
    monkeypatch.setenv("VLLM_USE_SIMPLE_KV_OFFLOAD", str(int(is_simple)))
    extra = {} if is_simple else {"offload_prompt_only": False}
    return dict(
        kv_offloading_size=2**-8,
        kv_transfer_config=vllm.config.KVTransferConfig(kv_connector_extra_config=extra),
        prefix_cache_retention_interval=None,
    )


def forget_the_devices_blocks(served):
    """Stores end in later steps, and hold their blocks until then."""
    for _ in range(5):
        served.generate([prompt(2)], greedy(1))
        if served.llm.reset_prefix_cache():
            break
    else:
        pytest.fail("vLLM kept its blocks")
    for cache in served.runner.kv_caches:
        cache.zero_()


@pytest.mark.parametrize("target", ["dense", "hybrid"])
@pytest.mark.parametrize("connector", ["OffloadingConnector", "SimpleCPUOffloadConnector"])
def test_a_follow_up_is_right_after_a_load(models, offloading, monkeypatch, connector, target):
    with models.serve(target, "windowed", **offloaded(connector, monkeypatch)) as served:
        assert type(served.scheduler.connector).__name__ == connector
        firsts = served.check_greedy([prompt(9, 3), prompt(24, 3)], 11)
        # One branched path runs over a block's end, and another stops right at one.
        spans = [(done.context, done.context + len(done.path)) for done in served.rounds if done.branched]
        assert any(start < BLOCK < end for start, end in spans) and any(end == 2 * BLOCK for _, end in spans)
        forget_the_devices_blocks(served)

        short, long = (first.prompt_token_ids + list(first.outputs[0].token_ids) for first in firsts)
        # The second has one token to compute, and so looks like a request that is decoding.
        seconds = served.check_greedy([short + prompt(3), long[: 2 * BLOCK + 1]], 5)
        assert [second.num_cached_tokens for second in seconds] == [BLOCK, 2 * BLOCK]
        assert served.counter("external_prefix_cache_hits") == 3 * BLOCK
        assert any(done.branched for done in served.rounds)
        served.check_drafts()  # The drafter's keys and values were loaded too.


def test_the_flag_alone_serves_a_hybrid_whose_steps_are_timed(models, offloading):
    """The timed steps are the plugin's own, and carry nothing for the connector."""
    speculation = dict(num_speculative_tokens=3, speculator_options=dict(size="auto"))
    with models.serve("hybrid", "dflash", speculation, kv_offloading_size=2**-8, max_num_seqs=1) as served:
        assert served.runner.step_costs is not None
        served.check_greedy([prompt(37)], 3)
        forget_the_devices_blocks(served)
        (again,) = served.check_greedy([prompt(37)], 5)
        assert again.num_cached_tokens == 2 * BLOCK


def test_every_other_connector_of_vllms_is_refused_by_name():
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    from ddtree.serving.startup.checks import CONNECTORS, check_connector

    others = KVConnectorFactory._registry.keys() - CONNECTORS
    assert {"NixlConnector", "LMCacheMPConnector", "MultiConnector"} <= others
    for name in others:
        with pytest.raises(DDTreeError, match=f"connector {name}: drop --kv-transfer-config"):
            check_connector(vllm.config.KVTransferConfig(kv_connector=name, kv_role="kv_both"))


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("kv_connector_module_path", "my.connectors", "OffloadingConnector of my.connectors"),
        ("kv_connector_extra_config", {"store_trigger": "on_preemption"}, "store_trigger on_preemption"),
        ("enable_kv_checksum", True, "enable_kv_checksum"),
    ],
)
def test_untested_forms_of_offloading_stop_the_start(models, field, value, message):
    from ddtree.serving.startup.checks import check_config

    config = vllm.EngineArgs(**models.arguments("dense", kv_offloading_size=1)).create_engine_config()
    check_config(config)
    setattr(config.kv_transfer_config, field, value)
    with pytest.raises(DDTreeError, match=message):
        check_config(config)
