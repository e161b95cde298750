import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from ddtree import DDTreeError
from ddtree.hub import read_json
from ddtree.target import load, load_target, quantised
from ddtree.target.config import text_config
from tests.target.quantise import change_config, quantise
from tests.tiny import save_target


@pytest.fixture
def copy(checkpoint, tmp_path):
    return lambda family, name="quantised": shutil.copytree(
        checkpoint(family, family.startswith("qwen3_5"))[0], tmp_path / name
    )


def logits(folder):
    target = load_target(folder, "cpu")
    return target.lm_head(target.read(torch.arange(5, 25))[0])


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("qwen3", "fp8"),
        ("qwen3_5", "fp8"),
        ("qwen3_5_moe", "fp8"),
        ("qwen3_next", "fp8"),
        ("qwen3_5", "int4"),
        ("qwen3_5", "int4-asymmetric"),
        ("qwen3_5_moe", "int4"),
    ],
)
def test_logits_equal_those_of_the_weights_that_are_meant(copy, family, kind):
    folder, plain = copy(family), copy(family, "plain")
    original = logits(plain)
    save_file(quantise(folder, kind), plain / "model.safetensors", metadata={"format": "pt"})
    torch.testing.assert_close(logits(folder), logits(plain), atol=1e-4, rtol=0)
    assert (logits(folder) - original).abs().max() > 1e-2


def test_mxfp4_experts_equal_the_weights_that_are_meant(tmp_path):
    folder, plain = tmp_path / "quantised", tmp_path / "plain"
    for path in (folder, plain):
        save_target(path, "gpt_oss", intermediate_size=64)
    meant = {name: tensor.clone() for name, tensor in load_file(plain / "model.safetensors").items()}
    stored = dict(meant)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [name for name in meant if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
        scales = torch.randint(121, 124, codes.shape[:3], dtype=torch.uint8)
        stored |= {f"{name}_blocks": codes[..., 0::2] | codes[..., 1::2] << 4, f"{name}_scales": scales}
        values = torch.cat([magnitudes, -magnitudes])[codes.long()] * 2.0 ** (scales[..., None] - 127.0)
        meant[name] = values.flatten(2).mT.contiguous()
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    save_file(meant, plain / "model.safetensors", metadata={"format": "pt"})
    change_config(folder, quantization_config={"quant_method": "mxfp4"})
    torch.testing.assert_close(logits(folder), logits(plain), atol=1e-4, rtol=0)


def test_the_hubs_fp8_kernel_runs_only_on_request(monkeypatch):
    raw, gpu = {"quantization_config": {"quant_method": "fp8"}}, torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr("transformers.utils.is_kernels_available", lambda: True)
    monkeypatch.delenv("DDTREE_KEEP_FP8", raising=False)
    assert not quantised.stays_fp8(raw, gpu)
    monkeypatch.setenv("DDTREE_KEEP_FP8", "1")
    assert quantised.stays_fp8(raw, gpu) and not quantised.stays_fp8(raw, torch.device("cpu"))
    monkeypatch.setattr("transformers.utils.is_kernels_available", lambda: False)
    with pytest.raises(DDTreeError, match="pip install"):
        quantised.stays_fp8(raw, gpu)


def test_on_a_gpu_with_fp8_exactly_the_stored_modules_stay_fp8(copy, monkeypatch):
    folder = copy("qwen3_5_moe")
    quantise(folder, "fp8")
    monkeypatch.setattr(quantised, "stays_fp8", lambda *args: True)
    monkeypatch.setattr(
        "transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer.validate_environment",
        lambda *args, **kwargs: None,
    )
    model, report = load._from_pretrained(
        folder, read_json(folder / "config.json"), text_config(folder), torch.device("cpu"), torch.float32
    )
    load._check_report("the model", report, skips=("visual",))
    kept = sum(p.numel() for p in model.parameters() if p.dtype == torch.float8_e4m3fn)
    stored = load_file(folder / "model.safetensors").values()
    assert kept == sum(t.numel() for t in stored if t.dtype == torch.float8_e4m3fn) > 0


UP = "model.layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("family", "kind", "tensors", "config", "message"),
    [
        ("qwen3", "fp8", {}, dict(quantization_config=None), "doesn't explain.*weight_scale_inv"),
        ("qwen3", "int4", {}, dict(quantization_config=None), "doesn't explain.*weight_packed"),
        ("qwen3", "fp8", {}, dict(quantization_config={"quant_method": "awq"}), "quantised with awq"),
        ("qwen3", "fp8", {f"{UP}_scale_inv": None}, {}, "needs a weight_scale_inv"),
        (
            "qwen3",
            "fp8",
            {},
            dict(quantization_config=dict(quant_method="fp8", weight_block_size=[20, 20])),
            "blocks|needs",
        ),
        ("qwen3", "int4", {f"{UP}_g_idx": torch.zeros(32)}, {}, "weight_g_idx"),
        ("qwen3", "int4", {f"{UP}_scale": None}, {}, "up_proj.weight_packed has no weight_scale"),
        ("qwen3", "int4", {f"{UP}_scale": torch.ones(5, 7)}, {}, "don't match its config"),
        ("qwen3", "fp8", {"model.norm.weight": torch.ones(3)}, {}, "wrong shape.*model.norm"),
        ("qwen3_5_moe", "int4-asymmetric", {}, {}, "asymmetric int4 experts"),
    ],
)
def test_what_would_load_wrongly_is_refused(copy, family, kind, tensors, config, message):
    folder = copy(family)
    quantise(folder, kind)
    change_config(folder, **config)
    tensors = {
        name: t.clone()
        for name, t in (load_file(folder / "model.safetensors") | tensors).items()
        if t is not None
    }
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    with pytest.raises(DDTreeError, match=message):
        load_target(folder, "cpu")
