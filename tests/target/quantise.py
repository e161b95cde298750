"""Rewrites a tiny checkpoint in the formats of the quantised releases."""

import json
import re

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

SIDE = 16  # of a block or a group
LINEAR = re.compile(r"(?<!visual)\.layers\.\d+\..*(_proj|_qkv|_z)\.weight$")


def fp8(name, weight):
    blocks = weight.unflatten(0, (-1, SIDE)).unflatten(2, (-1, SIDE))
    scale = (blocks.abs().amax((1, 3), keepdim=True) / 400).bfloat16()
    values = (blocks / scale).to(torch.float8_e4m3fn)
    stored = {name: values.view_as(weight), f"{name}_scale_inv": scale[:, 0, :, 0].contiguous()}
    return stored, (values.float() * scale).view_as(weight)


def pack(values):
    """Eight signed 4-bit values to a word, along the last axis."""
    values = F.pad(values.long() + 8, (0, -values.shape[1] % 8)).unflatten(1, (-1, 8))
    return (values << 4 * torch.arange(8)).sum(2).int()


def int4(name, weight, symmetric=True):
    groups = weight.unflatten(1, (-1, SIDE))
    scale = groups.abs().amax(2, keepdim=True) / 6
    zero = torch.zeros_like(scale) if symmetric else torch.randint_like(scale, -2, 2)
    values = (groups / scale).round() + zero
    stored = {"packed": pack(values.flatten(1)), "scale": scale[..., 0], "shape": torch.tensor(weight.shape)}
    if not symmetric:
        stored["zero_point"] = pack(zero[..., 0].T).T
    return {f"{name}_{key}": t.contiguous() for key, t in stored.items()}, ((values - zero) * scale).flatten(
        1
    )


def separate_experts(tensors):
    for name, tensor in tensors.items():
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            yield name, tensor
            continue
        prefix, parts = name.rpartition(".")[0], ["gate", "up"] if "gate_up" in name else ["down"]
        for index, expert in enumerate(tensor):
            for part, weight in zip(parts, expert.chunk(len(parts)), strict=True):
                yield f"{prefix}.{index}.{part}_proj.weight", weight.clone()


def quantise(folder, kind):
    """`kind` is fp8, int4 or int4-asymmetric. Returns the tensors that the stored ones stand for."""
    stored, meant = {}, {}
    for name, tensor in separate_experts(load_file(folder / "model.safetensors")):
        parts, meant[name] = {name: tensor}, tensor
        if LINEAR.search(name):
            parts, meant[name] = fp8(name, tensor) if kind == "fp8" else int4(name, tensor, kind == "int4")
        stored |= parts
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    # Like the real ones, the lists of exclusions don't match the tensors.
    settings = dict(
        quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[SIDE, SIDE]
    )
    settings["modules_to_not_convert"] = ["model.language_model.layers.0.linear_attn.in_proj_ba"]
    if kind != "fp8":
        weights = dict(num_bits=4, type="int", strategy="group", group_size=SIDE, symmetric=kind == "int4")
        settings = dict(quant_method="compressed-tensors", format="pack-quantized", ignore=["lm_head"])
        settings |= dict(
            quantization_status="compressed",
            config_groups={"group_0": dict(targets=["Linear"], weights=weights)},
        )
    change_config(folder, quantization_config=settings)
    return meant


def change_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
