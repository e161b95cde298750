"""What the plugin's options resolve to, before any weights load."""

import shutil
from types import SimpleNamespace

import pytest

from ddtree import DDTreeError
from ddtree.builders.adaptive import HEAD_FILE, AdaptiveHead
from tests import tiny
from tests.serving.harness import vllm


def configure(models, speculation=None, options=None, target="dense", **settings):
    speculation = (speculation or {}) | dict(speculator_options=dict(size="auto") | (options or {}))
    return vllm.EngineArgs(
        **models.arguments(target, "dflash", speculation, **settings)
    ).create_engine_config()


def ladder_of(config):
    return config.speculative_config.speculator_config.ladder(config)


@pytest.fixture
def warnings(monkeypatch):
    said = []
    logger = SimpleNamespace(warning_once=lambda message, *args: said.append(message % args))
    monkeypatch.setattr("ddtree.serving.startup.config.logger", logger)
    return said


def test_with_no_number_every_request_is_admitted_and_trees_shrink(models, warnings):
    config = configure(
        models,
        dict(num_speculative_tokens=None),
        dict(tree=None),
        max_num_seqs=600,
        max_num_batched_tokens=4096,
    )
    ladder = ladder_of(config)
    assert config.scheduler_config.max_num_active_seqs is None and not warnings
    assert ladder.most_requests == {
        63: 4,
        31: 8,
        15: 64,
        11: 85,
        9: 102,
        7: 128,
        6: 146,
        5: 170,
        4: 204,
        3: 256,
        0: 600,
    }
    assert ladder.max_rows == 1024
    assert config.speculative_config.speculator_options["tree"] == "adaptive"


def test_a_fixed_size_admits_the_trees_that_fit_in_a_step(models):
    settings = dict(max_num_seqs=600, max_num_batched_tokens=4096)
    config = configure(models, dict(num_speculative_tokens=None), dict(size="fixed"), **settings)
    assert config.scheduler_config.max_num_active_seqs == 64
    assert set(ladder_of(config).prescribed) == {63}


def test_rows_are_shared_by_default_and_beside_a_table_on_request(models):
    from ddtree.serving.startup.checks import check_config

    table = dict(num_speculative_tokens_per_batch_size=[(1, 4, 3)])
    asked = table | dict(enable_adaptive_verification=True)
    configs = [configure(models, keys) for keys in ({}, table, asked)] + [configure(models, enable_lora=True)]
    assert [ladder_of(config).reach(3, requests=2) for config in configs] == [9, 3, 9, 3]
    with pytest.raises(DDTreeError, match="beside LoRA: drop enable_adaptive_verification"):
        check_config(configure(models, asked, enable_lora=True))


def test_a_chain_takes_no_more_rows_than_it_can_fill(models):
    assert max(ladder_of(configure(models, options=dict(tree="chain"))).most_requests) == 4


def test_a_chains_number_of_tokens_draws_a_notice(models, warnings):
    configure(models, dict(num_speculative_tokens=7), dict(size="fixed"))
    assert not warnings
    configure(models, dict(num_speculative_tokens=7))
    assert "num_speculative_tokens=7 suits a chain" in warnings[0]


def sharing_experts(models, speculation, **options):
    settings = dict(data_parallel_size=2, language_model_only=True, max_num_batched_tokens=512)
    return configure(models, speculation, options, target="moe", **settings)


@pytest.mark.parametrize(("given", "size"), [(None, 7), (31, 7), (15, 15)])
def test_ranks_that_share_experts_take_a_chains_rows(models, warnings, given, size):
    config = sharing_experts(models, dict(num_speculative_tokens=given))
    assert set(ladder_of(config).prescribed) == {size} and config.num_speculative_tokens == size
    assert f"verifies {size} nodes at any load" in warnings[0]


def test_ranks_that_share_experts_keep_the_users_sizes(models):
    assert set(
        ladder_of(sharing_experts(models, dict(num_speculative_tokens=31), size="fixed")).prescribed
    ) == {31}
    table = dict(num_speculative_tokens=None, num_speculative_tokens_per_batch_size=[(1, 2, 31), (3, 4, 3)])
    assert ladder_of(sharing_experts(models, table)).prescribed[1:] == [31, 31, 3, 3]
    table["num_speculative_tokens_per_batch_size"] = [(1, 2, 31), (3, 4, 0)]
    with pytest.raises(ValueError, match="must all draft in every step"):
        sharing_experts(models, table)


def test_lora_is_judged_by_the_rows_that_a_step_can_take(models):
    settings = dict(enable_lora=True, max_num_seqs=256, max_num_batched_tokens=8192)
    config = configure(models, dict(num_speculative_tokens=None), **settings)
    assert ladder_of(config).max_rows <= 8192 and config.scheduler_config.max_num_active_seqs is None
    assert config.num_speculative_tokens == 63
    assert "verify_with_speculative_config" not in vars(config.lora_config)  # The patch would not pickle.


def test_a_head_is_found_beside_a_hub_drafter_at_its_revision(models, tmp_path, monkeypatch):
    from ddtree.serving.startup.config import TreeConfig

    snapshot = shutil.copytree(models.drafter("dflash"), tmp_path / "snapshot")
    AdaptiveHead.unfitted(tiny.VOCAB).save(snapshot / HEAD_FILE)
    asked = []

    def download(repository, revision=None, allow_patterns=(), **_):
        asked.append((repository, revision, HEAD_FILE in allow_patterns))
        return snapshot

    spec = configure(models).speculative_config
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    spec.model = "someone/drafter"
    spec.revision = "v2"
    spec.speculator_options["tree"] = None
    TreeConfig(spec)._settle_tree()
    assert TreeConfig(spec).head_name == str(snapshot / HEAD_FILE)
    assert asked == [("someone/drafter", "v2", True)]


def test_a_drafter_that_the_hub_does_not_hold_gets_no_head(models, warnings):
    from ddtree.serving.startup.config import TreeConfig

    spec = configure(models, dict(num_speculative_tokens=20)).speculative_config
    spec.model = "not/a/hub-id"
    spec.speculator_options["tree"] = None
    TreeConfig(spec)._settle_tree()
    assert TreeConfig(spec).head().sources.table is None
    assert TreeConfig(spec).head_name == "unfitted" and "could not look for a fitted head" in warnings[0]


def test_a_drafter_is_read_from_vllms_mirror_of_object_storage(models, monkeypatch):
    from ddtree.builders.adaptive import head_file
    from ddtree.serving.startup.draft_config import draft_config

    def pull(url, folder, *patterns):
        assert url == "s3://bucket/drafter/"
        shutil.copy(models.drafter("dflash") / "config.json", folder)

    monkeypatch.setattr("vllm.transformers_utils.runai_utils.runai_pull_files", pull)
    spec = configure(models, dict(model="s3://bucket/drafter"), dict(tree="adaptive")).speculative_config
    assert spec.draft_model_config.model_weights == "s3://bucket/drafter"
    assert head_file(spec.speculator_config.drafter, None) is None
    shutil.rmtree(spec.draft_model_config.model)  # as for a worker on another machine
    assert draft_config(spec).taps == draft_config(configure(models).speculative_config).taps


def test_a_redirected_drafter_is_read_from_its_folder(models, tmp_path, monkeypatch):
    folder = str(models.drafter("dflash"))
    (tmp_path / "redirects").write_text(f"/moved/drafter {folder}")
    monkeypatch.setenv("VLLM_MODEL_REDIRECT_PATH", str(tmp_path / "redirects"))
    spec = configure(models, dict(model="/moved/drafter")).speculative_config
    assert spec.speculator_config.drafter == folder


@pytest.mark.parametrize(
    ("limit", "in_graphs"),
    [
        ({}, {63: 4, 31: 8, 15: 64, 7: 64, 3: 64, 0: 64}),
        (dict(max_cudagraph_capture_size=512), {63: 4, 31: 8, 15: 32, 7: 32, 3: 32, 0: 64}),
        (dict(max_decode_cudagraph_capture_tokens=128), {63: 2, 31: 4, 15: 8, 7: 8, 3: 8, 0: 64}),
        (dict(cudagraph_capture_sizes=[1, 16, 32]), {63: 0, 31: 1, 15: 2, 7: 2, 3: 2, 0: 32}),
        (dict(max_decode_cudagraph_capture_requests=2), {63: 2, 31: 2, 15: 2, 7: 2, 3: 2, 0: 2}),
    ],
)
def test_a_capture_size_caps_rows_and_not_whole_budgets(models, limit, in_graphs):
    """Under each cap, trees of 15 have graphs as far as `dflash` with 15 tokens has. Blocks have 16 rows."""
    from ddtree.serving.startup.capture import most_in_graphs

    graphs = dict(mode=3, backend="eager", cudagraph_mode="FULL_AND_PIECEWISE") | limit
    settings = dict(
        enforce_eager=False, compilation_config=graphs, max_num_seqs=64, max_num_batched_tokens=8192
    )
    config = configure(models, dict(num_speculative_tokens=None), dict(block_size=16), **settings)
    assert most_in_graphs(config, ladder_of(config)).items() >= in_graphs.items()


@pytest.mark.parametrize(
    ("speculation", "options", "settings", "message"),
    [
        ({}, dict(size=7), {}, '"size" must be "auto" or "fixed"'),
        (dict(num_speculative_tokens_per_batch_size=[(1, 2, 3)]), dict(size="fixed"), {}, "contradicts"),
        ({}, dict(tree="no_such_module.Tree"), {}, "can't import tree no_such_module.Tree"),
        ({}, {}, dict(scheduler_cls="vllm.v1.core.sched.interface.SchedulerInterface"), "--scheduler-cls"),
    ],
)
def test_bad_sizes_trees_and_schedulers_are_refused(models, speculation, options, settings, message):
    with pytest.raises(ValueError, match=message):
        configure(models, speculation, options, **settings)
