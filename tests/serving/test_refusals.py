"""Bad options and unsupported set-ups stop the start, and name what to change."""

from importlib.metadata import entry_points
from operator import attrgetter

import pytest

import ddtree.serving
from ddtree import DDTreeError
from tests.serving.harness import vllm

configs = pytest.importorskip("vllm.config")


def configure(models, drafter="dflash", speculation=None, **settings):
    return vllm.EngineArgs(
        **models.arguments("hybrid", drafter, speculation, **settings)
    ).create_engine_config()


def options(**keys):
    return dict(speculator_options=keys)


@pytest.fixture(scope="module")
def config(models):
    return configure(models)


def test_the_entry_point_is_installed():
    assert entry_points(group="vllm.general_plugins")["ddtree"].load() is ddtree.serving.register


def test_another_vllm_says_which_is_needed_and_the_way_back(models, monkeypatch):
    monkeypatch.setattr(ddtree.serving, "installed_vllm", lambda: "0.99.0")
    ddtree.serving.register()
    with pytest.raises(ValueError, match=r'needs vLLM 0\.36 or 0\.35, and 0\.99\.0 is installed.*"dflash"'):
        configure(models)
    assert configure(models, drafter=None).speculative_config is None


def test_the_block_follows_the_checkpoint_and_the_step_is_bounded(models):
    config = configure(
        models, speculation=dict(num_speculative_tokens=None), max_num_seqs=99, max_num_batched_tokens=4096
    )
    assert (config.num_speculative_tokens, config.num_lookahead_tokens) == (63, 5)
    assert config.scheduler_config.max_num_active_seqs == 4096 // 64


@pytest.mark.parametrize(
    ("speculation", "settings", "message"),
    [
        (options(depth=3), {}, "unknown speculator_options .*depth"),
        (options(tree="oak"), {}, "unknown tree 'oak'"),
        (options(width=0), {}, "width must be"),
        (options(block_size=1), {}, "block_size must be"),
        (options(shortlist=3), {}, "shortlist must be"),
        (options(tree="ddtree", head="unfitted"), {}, 'only "tree": "adaptive"'),
        (dict(num_speculative_tokens=2000), {}, "budget must be"),
        (dict(num_speculative_tokens=40), {}, "--max-num-batched-tokens"),
        (dict(model=None), {}, "needs a DFlash, DFlash2 or DSpark checkpoint"),
        ({}, dict(worker_cls="vllm.v1.worker.worker_base.WorkerBase"), "--worker-cls"),
    ],
)
def test_bad_options(models, speculation, settings, message):
    with pytest.raises(ValueError, match=message):
        configure(models, speculation=speculation, **settings)


def test_checkpoints_that_are_not_drafters_for_a_tree(models, tmp_path):
    with pytest.raises(ValueError, match="is a Qwen3ForCausalLM"):
        configure(models, speculation=dict(model=str(models.target("dense")[0])))
    with pytest.raises(ValueError, match=r"has no config\.json"):
        configure(models, speculation=dict(model=str(tmp_path)))


@pytest.mark.parametrize(
    ("field", "value", "flag"),
    [
        ("parallel_config.pipeline_parallel_size", 2, "--pipeline-parallel-size"),
        ("parallel_config.decode_context_parallel_size", 2, "--decode-context-parallel-size"),
        ("parallel_config.prefill_context_parallel_size", 2, "--prefill-context-parallel-size"),
        ("parallel_config.enable_dbo", True, "--enable-dbo"),
        ("parallel_config.enable_batch_sharded_sampling", True, "--no-enable-batch-sharded-sampling"),
        ("cache_config.cache_dtype", "nvfp4", "--kv-cache-dtype"),
        ("cache_config.use_replayssm", True, "--use-replayssm"),
        ("cache_config.kv_sharing_fast_prefill", True, "--kv-sharing-fast-prefill"),
        ("aux_output_config.enable_return_routed_experts", True, "--enable-return-routed-experts"),
        ("model_config.enable_trace_replay", True, "--enable-trace-replay"),
        ("compilation_config.cudagraph_mode", configs.CUDAGraphMode.FULL, "cudagraph_mode"),
        ("compilation_config.pass_config.fuse_attn_quant", True, "fuse_attn_quant"),
        ("speculative_config.rejection_sample_method", "synthetic", "rejection_sample_method"),
        ("speculative_config.prefill_context_kv_only", True, "prefill_context_kv_only"),
    ],
)
def test_settings_that_would_be_silently_wrong(config, monkeypatch, field, value, flag):
    """Set after vLLM's own checks, several of which need a GPU."""
    from ddtree.serving.startup.checks import check_config

    check_config(config)
    section, _, name = field.rpartition(".")
    monkeypatch.setattr(attrgetter(section)(config), name, value)
    with pytest.raises(DDTreeError, match=flag):
        check_config(config)


@pytest.mark.parametrize(
    ("target", "speculation", "settings", "message"),
    [
        ("hybrid", dict(rejection_sample_method="fly"), {}, "rejection_sample_method"),
        ("hybrid", dict(num_speculative_tokens=20), {}, "--no-enable-prefix-caching"),
        ("dense", {}, dict(attention_backend="flex_attention"), "--attention-backend"),
    ],
)
def test_a_real_start_is_refused(models, target, speculation, settings, message):
    with pytest.raises(DDTreeError, match=message), models.serve(target, "dflash", speculation, **settings):
        pytest.fail("the engine started")
