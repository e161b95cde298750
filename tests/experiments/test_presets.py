import json
import shutil

import pytest
import torch
import transformers

from ddtree import DDTreeError, Engine
from ddtree.engine import preflight
from ddtree.experiments.harness import setup
from ddtree.experiments.record import models as presets
from ddtree.hub import read_json
from ddtree.target.config import text_config
from tests import published
from tests.cli import read_jsonl, run, settings, write_jsonl
from tests.drafters.common import DFLASH2, dspark, in_layout, random_tensors, save_random
from tests.target.quantise import change_config, quantise
from tests.tiny import drafter_config, save_drafter

SLIDING = dict(layer_types=["sliding_attention", "full_attention"], sliding_window=8, block_size=16)
# the target's family and quantisation; the drafter's layout and keys
PAIRS = {
    "qwen36_27b": ("qwen3_5", None, "z-lab", SLIDING),
    "qwen36_27b_fp8": ("qwen3_5", "fp8", "z-lab", SLIDING),
    "qwen36_35b_a3b": ("qwen3_5_moe", None, "z-lab", SLIDING),
    "qwen35_27b_awq": ("qwen3_5", "int4", "z-lab", SLIDING),
    "qwen36_35b_dspark": ("qwen3_5_moe", "fp8", "torchspec", dspark()),
    "qwen35_2b": ("qwen3_5", None, "z-lab", dict(shift_label=False, block_size=16)),
    "qwen3_8b": ("qwen3", None, "z-lab", dict(block_size=16)),
    "qwen38_27b": ("qwen3_5", None, "z-lab", SLIDING | DFLASH2 | dict(block_size=8)),
    "qwen3_coder_next": ("qwen3_next", None, "z-lab", dict(block_size=16)),
    "gemma4_31b": ("gemma4", None, "z-lab", SLIDING),
    "gpt_oss_20b": ("gpt_oss", None, "z-lab", dict(block_size=16)),
    "smollm2_360m": ("llama", None, None, None),
}
THINKING = {
    **dict.fromkeys(["qwen36_27b", "qwen36_27b_fp8", "qwen36_35b_a3b", "qwen35_27b_awq"], "True"),
    "qwen38_27b": "True",
    "qwen3_8b": "False",
}
DEPTHS = {"qwen36_35b_dspark": 8, "qwen38_27b": 7, "smollm2_360m": 4}
CHARACTERS = [*map(chr, range(33, 127)), "\u0120", "<|endoftext|>"]
GIB = 1 << 30


def save_qwen_tokenizer(folder):
    """transformers reads a Qwen3.5 model's tokenizer as byte-level BPE, whatever its files say."""
    tokenizer = transformers.Qwen2Tokenizer(vocab={text: i for i, text in enumerate(CHARACTERS)}, merges=[])
    tokenizer.chat_template = "{{ messages[0].content }}{{ enable_thinking | default('?') }}"
    tokenizer.save_pretrained(folder)


@pytest.mark.parametrize("name", presets.SIZES)
def test_a_preset_runs_on_tiny_checkpoints_of_its_kind(checkpoint, tmp_path, capsys, monkeypatch, name):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda self, file, **_: open(file, "w").close())
    family, kind, layout, keys = PAIRS[name]
    target = drafter = shutil.copytree(
        checkpoint(family, family.startswith(("qwen3_5", "gemma4")))[0], tmp_path / "target"
    )
    if kind:
        quantise(target, kind)
    if layout:
        raw = drafter_config(**keys)
        drafter = save_drafter(tmp_path / "drafter", *in_layout(layout, raw, random_tensors(raw)))
    save_qwen_tokenizer(target)
    prompts, out = write_jsonl(tmp_path / "gsm8k.jsonl", [{"prompt": "abc"}]), tmp_path / "out"
    swaps = [f"target.path={target}", f"drafter.path={drafter}", f"data.path={prompts}", "target.device=cpu"]
    swaps += [] if layout else ["tree.budget=7"]
    assert run(f"+experiment={name}", *swaps, "sampling.max_tokens=6", f"hydra.run.dir={out}") == 0

    arms, printed = read_json(out / "summary.json")["arms"], capsys.readouterr().out
    assert list(arms) == ["plain", "chain", "ddtree" if name == "qwen3_8b" else "adaptive"]
    assert all(arm["prompts_equal_to_plain"] == 1 for arm in arms.values())
    ids = read_jsonl(out / "generations.jsonl")[0]["prompt_token_ids"]
    assert "".join(CHARACTERS[i] for i in ids) == "abc" + THINKING.get(name, "?")
    assert len(arms["chain"]["survival"]) == DEPTHS.get(name, 15)
    assert ("dequantised" in printed) == bool(kind)
    assert ("taps [0, 1]" in printed and "alignment" in printed) == bool(layout)
    figures = {
        "qwen35_2b": {("chain", 8): 4.707, ("chain", 16): 5.574},
        "qwen3_8b": {("chain", 16): 6.57, ("ddtree", 16): 9.54},
    }.get(name)
    assert ("Published:" in printed) == bool(figures)
    if figures:
        rows = {
            (r["tree"], r["block"]): r
            for r in read_json(out / "published.json")["rows"]
            if r["set"] == "gsm8k"
        }
        assert {key: row["published_length"] for key, row in rows.items()} == figures
        assert rows["chain", 16]["measured_length"] == arms["chain"]["accept_length"]
        for (tree, block), row in rows.items():
            assert row["published_rate"] == pytest.approx((figures[tree, block] - 1) / (block - 1))
            assert tree != "chain" or row["our_budget"] == block - 1
            assert f"{figures[tree, block]:.3f}" in printed


def test_presets_take_sampling_thinking_and_another_experiment():
    cfg = settings(
        "+experiment=[qwen36_27b,train]", "sampling=qwen", "data.chat_template_kwargs.enable_thinking=false"
    )
    assert (cfg.study, cfg.target.path) == ("train", "Qwen/Qwen3.6-27B")
    assert settings("+experiment=qwen36_27b", "tree=adaptive").tree.name == "adaptive"
    params = cfg.sampling
    assert (params.temperature, params.top_p, params.top_k, params.max_tokens) == (0.6, 0.95, 20, 2048)
    assert cfg.data.enable_thinking is False
    assert {file.stem for file in presets.PRESETS.glob("qwen*.yaml")} < presets.SIZES.keys() == PAIRS.keys()


@pytest.fixture
def real(tmp_path):
    """A folder that holds a real config and no weights."""

    def make(name):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(published.config(name)))
        return folder

    return make


@pytest.mark.parametrize(
    ("preset", "target", "drafter"),
    [
        ("qwen36_27b", "Qwen--Qwen3.6-27B", "specforge--qwen3.6-27b-dflash"),
        ("qwen36_35b_a3b", "Qwen--Qwen3.6-35B-A3B", "z-lab--Qwen3.6-35B-A3B-DFlash"),
        ("qwen3_8b", "Qwen--Qwen3-8B", "specforge--qwen3-8b-dflash"),
        ("qwen38_27b", "Qwen--Qwen3.6-27B", "z-lab--Qwen3.8-27B-DFlash2"),  # 3.8 has 3.6's shapes
    ],
)
def test_the_sizes_of_presets_match_their_configs(real, monkeypatch, preset, target, drafter):
    monkeypatch.setattr(preflight, "memory", lambda device: 80 * GIB)
    line = preflight.check_pair(real(target), real(drafter), "cpu", "bfloat16")
    assert float(line.split()[1]) * GIB / 2e9 == pytest.approx(presets.SIZES[preset], abs=0.12)


@pytest.mark.parametrize(
    ("gib", "drafter", "more", "expected"),
    [
        (24, "specforge--qwen3.6-27b-dflash", [], ["won't fit: weights 53.3 GiB", "+experiment=qwen3_8b"]),
        (8, "specforge--qwen3.6-27b-dflash", [], ["of 8.0 GiB on cpu", "+experiment=qwen35_2b"]),
        (
            64,
            "specforge--qwen3.6-27b-dflash",
            ["batch_size=128"],
            ["and caches", "lower the batch"],
        ),
        (
            64,
            "specforge--qwen3-8b-dflash",
            [],
            ["hidden size is 4096, the target's 5120", "+experiment=qwen36_27b"],
        ),
    ],
)
def test_a_misfit_is_refused_from_the_configs_alone(real, monkeypatch, gib, drafter, more, expected):
    for module in (preflight, presets):
        monkeypatch.setattr(module, "memory", lambda device: gib * GIB)
    paths = f"target.path={real('Qwen--Qwen3.6-27B')}", f"drafter.path={real(drafter)}"
    with pytest.raises(DDTreeError) as refusal:
        setup.Models.load(settings(*paths, "target.device=cpu", "target.dtype=bfloat16", *more))
    assert all(part in str(refusal.value) for part in expected)


def test_the_footprint_is_what_a_loaded_model_takes(checkpoint):
    folder, model = checkpoint("qwen3_5_moe")
    weights, per_request = preflight.model_footprint(text_config(folder), torch.float32, 64, fp8=False)
    cache = Engine.from_pretrained(folder, device="cpu").target.new_cache(3, 64)
    assert weights == sum(p.nbytes for p in model.parameters())
    assert 3 * per_request == cache.pages.nbytes + cache.conv.nbytes + cache.state.nbytes


def test_the_engine_checks_before_it_reads_weights(checkpoint, tmp_path):
    target, small = (
        shutil.copytree(
            checkpoint("llama")[0], tmp_path / name, ignore=shutil.ignore_patterns("*.safetensors")
        )
        for name in "ab"
    )
    taps = save_random(tmp_path / "c", dflash_config={"mask_token_id": 2, "target_layer_ids": [0, 3]})
    with pytest.raises(DDTreeError, match="taps layers"):
        Engine.from_pretrained(target, taps)
    tokenizer = read_json(small / "tokenizer.json")
    tokenizer["model"]["vocab"] |= {"t7": 8, "t8": 7}
    (small / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(DDTreeError, match="tokenizers"):
        Engine.from_pretrained(target, small)
    change_config(small, vocab_size=100)
    with pytest.raises(DDTreeError, match="vocabulary is 100"):
        Engine.from_pretrained(target, small)


def test_a_download_larger_than_the_disk_is_refused(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("llama")[0], tmp_path / "snapshots" / "abc")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {"total_size": 1 << 60}}))
    with pytest.raises(DDTreeError, match="the download needs"):
        preflight.check_pair(folder, None)
