"""The platform class. It calls itself out of tree, because on "CPU" vLLM's layers take other code paths."""

import torch
from vllm.platforms.interface import Platform, PlatformEnum
from vllm.v1.attention.backends.registry import AttentionBackendEnum

WORKERS = {
    "auto": "tests.serving.cpu.worker.PlainWorker",
    "ddtree.serving.runner.TreeWorker": "tests.serving.cpu.worker.ProbedWorker",
    "ddtree.serving.offline.worker.RecordingWorker": "tests.serving.cpu.worker.HostRecordingWorker",
}


def constant(value):
    return classmethod(lambda cls, *args, **kwargs: value)


class HostPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name, device_type, dispatch_key, dist_backend = "cpu", "cpu", "CPU", "gloo"
    simple_compile_backend = "eager"
    ray_device_key = "GPU"  # Ray only counts them, so a test may declare some.

    import_kernels = set_device = manual_seed_all = check_runner_kv_caches_multi_layer = constant(None)
    support_hybrid_kv_cache = support_static_graph_mode = opaque_attention_op = constant(True)
    is_pin_memory_available = constant(False)
    current_device = constant(torch.device("cpu"))
    get_device_name = constant("host")
    num_compute_units = constant(1)
    get_current_memory_usage = constant(0)
    get_device_total_memory = constant(2**33)
    graph_pool_handle = constant((0, 1))
    get_punica_wrapper = constant("vllm.lora.punica_wrapper.punica_cpu.PunicaWrapperCPU")  # LoRA's products

    @classmethod
    def pre_register_and_update(cls, parser=None):
        from vllm.model_executor.models import registry

        # To keep CUDA uninitialised, vLLM inspects each model class in a new process, which is slow.
        registry._run_in_subprocess = lambda function: function()

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, *args, **kwargs):
        return (selected_backend or AttentionBackendEnum.FLASH_ATTN).get_path()

    @classmethod
    def check_and_update_config(cls, vllm_config):
        parallel = vllm_config.parallel_config
        parallel.worker_cls = WORKERS.get(parallel.worker_cls, parallel.worker_cls)
        parallel.disable_custom_all_reduce = True
        vllm_config.compilation_config.custom_ops = ["none"]
