"""A platform under which vLLM resolves a GPU server's config on a machine that has no GPU."""

from vllm.platforms.interface import Platform, PlatformEnum


class NoGPU(Platform):
    """vLLM's own CPU platform would turn off graphs, and choose another worker."""

    _enum = PlatformEnum.OOT
    device_name = "no GPU"
    device_type = "cpu"

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def support_static_graph_mode(cls) -> bool:
        return True
