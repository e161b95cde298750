"""Other ways to run the same model. Each takes a prompt's ids and returns the greedy output's ids."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ddtree.hub import locate, read_json, read_tensors
from ddtree.target import Target

from ..servers import OPENER, server

Decoder = Callable[[list[int]], list[int]]
LOOKUP_TOKENS = 10  # transformers' documented setting
START_SECONDS = 120


def transformers_peers(name: str, target: Target, max_tokens: int) -> dict[str, Decoder]:
    from transformers import AutoModelForCausalLM  # slow to import

    model = AutoModelForCausalLM.from_pretrained(
        locate(name), dtype=target.dtype, device_map=target.device, use_safetensors=True, use_kernels=False
    )

    def peer(**options: Any) -> Decoder:
        @torch.inference_mode()
        def generate(prompt: list[int]) -> list[int]:
            ids = torch.tensor([prompt], device=target.device)
            out = model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=max_tokens,
                do_sample=False,
                eos_token_id=list(target.stop_ids) or None,
                **options,
            )
            return list(out[0, len(prompt) :].tolist())

        return generate

    return {
        "transformers": peer(),
        "transformers, prompt lookup": peer(prompt_lookup_num_tokens=LOOKUP_TOKENS),
    }


def fits_gguf(name: str, target: Target) -> bool:
    """Whether `write_gguf` describes this target whole, so that llama.cpp does the same work."""
    config = target.config
    if target.device.type != "cpu" or config.model_type != "llama" or not target.stop_ids:
        return False
    if config.rope_parameters["rope_type"] != "default" or hasattr(config, "quantization_config"):
        return False
    tokenizer = locate(name) / "tokenizer.json"
    bpe = read_json(tokenizer)["model"] if tokenizer.exists() else {}
    return bpe.get("type") == "BPE" and len(bpe["vocab"]) == target.vocab_size


def write_gguf(name: str, target: Target, file: Path) -> None:
    """A Llama checkpoint with a BPE tokenizer, in float32. Prompts go in as ids, so no text is ever split."""
    import gguf

    config = target.config
    folder = locate(name)
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_context_length(target.max_length)
    writer.add_embedding_length(target.hidden_size)
    writer.add_block_count(len(target.layers))
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(target.eps)
    bpe = read_json(folder / "tokenizer.json")["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(bpe["vocab"], key=bpe["vocab"].get))
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in bpe["merges"]])
    writer.add_eos_token_id(target.stop_ids[0])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(target.layers))
    for key, tensor in read_tensors(folder).items():
        if key.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, not halves
            tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(str(names.get_name(key, try_suffixes=(".weight",))), tensor.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def llama_cpp(program: str, model: Path, context: int, max_tokens: int) -> Iterator[Decoder]:
    """A llama-server of our own on loopback, with our thread count and a float32 cache."""
    command = [program, "-m", str(model), "-c", str(context)]
    command += ["-np", "1", "-t", str(torch.get_num_threads()), "-ctk", "f32", "-ctv", "f32"]

    def generate(prompt: list[int]) -> list[int]:
        body = {
            "prompt": prompt,
            "n_predict": max_tokens,
            "samplers": ["top_k"],
            "top_k": 1,
            "cache_prompt": False,  # Every arm pays for its prefill.
            "return_tokens": True,
        }
        with OPENER.open(f"{url}/completion", json.dumps(body).encode(), timeout=600) as answer:
            return list(json.load(answer)["tokens"])

    with server(command, model.with_suffix(".log"), START_SECONDS) as url:
        yield generate
