"""Stand-ins for the copies between a GPU and the host. The rest of offloading is vLLM's own."""

import ctypes
from importlib.util import find_spec
from types import SimpleNamespace

import torch

from . import stand_ins  # noqa: F401  It makes streams and events inert.


def copy_bytes(sources, destinations, sizes, **_):
    for source, destination, size in zip(
        sources.tolist(), destinations.tolist(), sizes.tolist(), strict=True
    ):
        ctypes.memmove(destination, source, size)


def copy_blocks(source_blocks, destination_blocks, caches):
    sources, destinations = caches
    with torch.inference_mode():
        for name, source in sources.items():
            destinations[name][destination_blocks] = source[source_blocks]


def install(monkeypatch):
    """For engines in this process."""
    from vllm.v1.simple_kv_offload import copy_backend

    monkeypatch.setattr(torch.Event, "query", lambda self: True, raising=False)
    monkeypatch.setattr(torch.Event, "elapsed_time", lambda self, end: 1.0, raising=False)
    monkeypatch.setattr(torch.cuda.Stream, "priority_range", lambda: (0, 0), raising=False)
    monkeypatch.setattr(copy_backend, "build_params", lambda *caches, **_: caches[:2])
    monkeypatch.setattr(copy_backend, "copy_blocks", copy_blocks)
    if find_spec("vllm.v1.kv_offload.cpu.platforms"):  # since vLLM 0.36
        _register_runtime(monkeypatch)
    else:
        _pose_as_a_gpu(monkeypatch)


def _register_runtime(monkeypatch):
    from vllm.platforms import PlatformEnum
    from vllm.v1.kv_offload.cpu.engines.torch import TorchCopyEngine, TorchEngineConfig
    from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities
    from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory

    class HostRuntime(DeviceRuntime):
        capabilities = RuntimeCapabilities(cpu_offload=True)

        def create_copy_engine(self, *, device_to_cpu, **_):
            return TorchCopyEngine(TorchEngineConfig(torch.cuda, copy_bytes), device_to_cpu=device_to_cpu)

    monkeypatch.setitem(DeviceRuntimeFactory._registry, PlatformEnum.OOT, lambda: HostRuntime)


def _pose_as_a_gpu(monkeypatch):
    """As an AMD one, for which vLLM keeps the offloaded blocks in plain tensors."""
    from vllm.v1.kv_offload.cpu import gpu_worker, spec

    platform = SimpleNamespace(
        is_cuda_alike=lambda: True,
        is_rocm=lambda: True,
        is_cuda=lambda: False,
        is_xpu=lambda: False,
        Stream=torch.cuda.Stream,
        stream=torch.cuda.stream,
        current_stream=torch.cuda.current_stream,
    )
    monkeypatch.setattr(spec, "current_platform", platform)
    monkeypatch.setattr(gpu_worker, "current_platform", platform)
    monkeypatch.setattr(gpu_worker, "_select_swap_blocks_fn", lambda *args, **kwargs: copy_bytes)
