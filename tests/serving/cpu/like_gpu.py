"""Switching on what vLLM does only on a GPU. Each function takes a `MonkeyPatch`."""

from . import worker  # isort: skip  first, since it installs the stand-ins

import ctypes
import mmap
from types import SimpleNamespace

import torch
import vllm
from vllm.compilation import breakable_cudagraph
from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as gdn
from vllm.utils import extensible_tensor
from vllm.v1.worker import extensible_kv_cache, gpu_worker

from ddtree.serving.runner import TreeRunner

from .graphs import Recorder
from .stand_ins import gemma_add_rms_norm

PAGE = mmap.PAGESIZE
libc = ctypes.CDLL(None)
libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def use_nvidias_model(patch):
    """Qwen3.5's model file for NVIDIA GPUs, and the breakable graphs that it uses."""
    patch.setenv("VLLM_USE_BREAKABLE_CUDAGRAPH", "1")
    for name in ("weak_ref_tensor", "weak_ref_tensors"):  # a CUDA extension
        patch.setattr(breakable_cudagraph, name, lambda x: x)
    patch.setattr("vllm.models.qwen3_5.nvidia.model.gemma_add_rms_norm", gemma_add_rms_norm)
    patch.setattr("vllm.model_executor.model_loader.utils._MODEL_ARCH_BY_HASH", {})
    for name in ("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"):
        patch.setitem(vllm.ModelRegistry.models, name, None)  # restored afterwards
        vllm.ModelRegistry.register_model(name, f"vllm.models.qwen3_5.nvidia.model:{name}")


def save_prefill_checkpoints(patch):
    """DeltaNet's prefill also saves its state at a prompt's last block boundary, for prefix caching."""
    platform = gdn.current_platform

    class PosingAsCuda(SimpleNamespace):
        def __getattr__(self, name):
            return getattr(platform, name)

    patch.setattr(gdn, "current_platform", PosingAsCuda(is_cuda_alike=lambda: True))
    patch.setattr(gdn, "FLA_CHUNK_SIZE", 16)


class ReservedMemory:
    """Addresses that fault until they are committed, as a GPU's virtual memory does."""

    granularity = PAGE
    mappings = []  # noqa: RUF012  Tensors may outlive the buffer that they view.

    def __init__(self, size, *args):
        self.reserved_size = -(-size // PAGE) * PAGE
        self.mappings.append(mmap.mmap(-1, self.reserved_size))
        self.base_ptr = ctypes.addressof(ctypes.c_char.from_buffer(self.mappings[-1]))
        self.release_physical()

    @property
    def committed_bytes(self):
        return len(self.pages) * PAGE

    def ensure_committed_range(self, start, end):
        pages = range(start // PAGE, -(-end // PAGE))
        access = mmap.PROT_READ | mmap.PROT_WRITE
        assert libc.mprotect(self.base_ptr + pages.start * PAGE, len(pages) * PAGE, access) == 0
        self.pages.update(pages)

    def release_physical(self):
        assert libc.mprotect(self.base_ptr, self.reserved_size, 0) == 0
        self.pages = set()

    def free(self):
        pass


def start_as_on_a_gpu(patch):
    """vLLM's own start: a cache with almost no blocks, warm-ups that size it, capture, then its growth."""

    class OnHost(extensible_tensor.ExtensibleTensor):
        def __init__(self, size, device, **keys):
            super().__init__(size, "cuda:0", **keys)

    def turn_on(config):
        config.cache_config.enable_extensible_kv_cache = True

    def view(address, size, device):
        return torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)

    def autotune(gpu):
        """What FlashInfer's autotuning runs on Hopper."""
        runner = gpu.model_runner
        runner._dummy_run(runner.max_num_tokens, skip_eplb=True, is_profile=True, randomize_inputs=True)

    def capture_recorded(runner, capture=TreeRunner.capture_model, **keys):
        with Recorder():
            return capture(runner, **keys)

    patch.setattr(VllmConfig, "_resolve_extensible_kv_cache", turn_on)
    patch.setattr(extensible_tensor, "_VirtualBuffer", ReservedMemory)
    patch.setattr(extensible_tensor, "uint8_tensor_from_ptr", view)
    patch.setattr(extensible_kv_cache, "ExtensibleTensor", OnHost)
    patch.setattr(extensible_kv_cache, "device_memory_info", lambda *args: (2**34, 2**35))
    patch.setattr(gpu_worker, "vmm_unavailable_reason", lambda *args: None)
    patch.setattr(gpu_worker, "granule_size", lambda *args: PAGE)
    patch.setattr(gpu_worker, "measure_kv_cache_blocks", lambda cache, *_, **keys: cache.capacity_blocks - 8)
    patch.setattr(gpu_worker, "kernel_warmup", autotune)
    patch.setattr(gpu_worker.Worker, "_maybe_activate_jit_monitor", lambda gpu: None)
    for name in ("init_free_memory", "requested_memory"):
        patch.setattr(gpu_worker.Worker, name, 0, raising=False)
    for name, value in dict(memory_stats={}, reset_peak_memory_stats=None, current_device_index=0).items():
        patch.setattr(torch.accelerator, name, lambda *args, value=value: value)
    patch.delattr(worker.OnHost, "compile_or_warm_up_model")
    patch.setattr(TreeRunner, "capture_model", capture_recorded)
