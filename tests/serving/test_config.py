"""What the plugin's options resolve to, before any weights load."""

import shutil
from types import SimpleNamespace

import pytest

from ddtree.builders.adaptive import HEAD_FILE, AdaptiveHead
from tests import tiny
from tests.serving.harness import vllm


def configure(models, speculation=None, options=None, target="dense", **settings):
    speculation = (speculation or {}) | dict(speculator_options=dict(size="auto") | (options or {}))
    return vllm.EngineArgs(
        **models.arguments(target, "dflash", speculation, **settings)
    ).create_engine_config()


def ladder_of(config):
    return config.speculative_config.speculator_config.ladder(config.scheduler_config)


@pytest.fixture
def warnings(monkeypatch):
    said = []
    logger = SimpleNamespace(warning_once=lambda message, *args: said.append(message % args))
    monkeypatch.setattr("ddtree.serving.startup.config.logger", logger)
    return said


def test_with_no_number_every_request_is_admitted_and_trees_shrink(models, warnings):
    config = configure(
        models, dict(num_speculative_tokens=None), max_num_seqs=600, max_num_batched_tokens=4096
    )
    ladder = ladder_of(config)
    assert config.scheduler_config.max_num_active_seqs is None and not warnings
    assert ladder.most_requests == {63: 16, 31: 32, 15: 64, 7: 128, 4: 204, 3: 256, 0: 600}
    assert ladder.max_rows == 1024
    assert config.speculative_config.speculator_options["tree"] == "ddtree"


def test_a_fixed_size_admits_the_trees_that_fit_in_a_step(models):
    settings = dict(max_num_seqs=600, max_num_batched_tokens=4096)
    config = configure(models, dict(num_speculative_tokens=None), dict(size="fixed"), **settings)
    assert config.scheduler_config.max_num_active_seqs == 64
    assert set(ladder_of(config).prescribed) == {63}


def test_a_chain_takes_no_more_rows_than_it_can_fill(models):
    assert max(ladder_of(configure(models, options=dict(tree="chain"))).most_requests) == 4


def test_a_chains_number_of_tokens_draws_a_notice(models, warnings):
    configure(models, dict(num_speculative_tokens=7), dict(size="fixed"))
    assert not warnings
    configure(models, dict(num_speculative_tokens=7))
    assert "num_speculative_tokens=7 suits a chain" in warnings[0]


def test_ranks_that_share_experts_keep_one_size(models, warnings):
    settings = dict(data_parallel_size=2, language_model_only=True)
    config = configure(models, dict(num_speculative_tokens=20), target="moe", **settings)
    assert set(ladder_of(config).prescribed) == {20} and "would deadlock" in warnings[0]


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
    assert spec.speculator_options["tree"] == "adaptive" and asked == [("someone/drafter", "v2", True)]


def test_a_drafter_that_the_hub_does_not_hold_gets_no_head(models, warnings):
    from ddtree.serving.startup.config import TreeConfig

    spec = configure(models, dict(num_speculative_tokens=20)).speculative_config
    spec.model = "not/a/hub-id"
    spec.speculator_options["tree"] = None
    TreeConfig(spec)._settle_tree()
    assert spec.speculator_options["tree"] == "ddtree" and "could not look for a fitted head" in warnings[0]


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


def test_capture_sizes_that_the_user_sets_are_kept(models):
    from ddtree.serving.startup.capture import covering

    graphs = dict(cudagraph_mode="FULL_DECODE_ONLY", max_decode_cudagraph_capture_requests=2)
    config = configure(models, enforce_eager=False, compilation_config=graphs)
    assert covering(config, 4, 40).compilation_config.decode_cudagraph_capture_request_sizes == [1, 2]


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
