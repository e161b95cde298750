"""A vLLM platform for tests: the official wheel's GPU model runner on CPU tensors.

vLLM's Triton kernels run in Triton's interpreter, its CUDA extensions have torch stand-ins, and CUDA graphs
are recordings that replay without the Python code that made them.
"""

import os
import sys
from pathlib import Path
from unittest import mock

OFFLINE = {
    # By default vLLM reports usage, and finds its own address by routing to an outside one.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
ENVIRONMENT = OFFLINE | {
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "OMP_NUM_THREADS": "1",
    "VLLM_TRITON_FORCE_FIRST_CONFIG": "1",  # autotuning needs a GPU's clock
    "VLLM_ENABLE_FLA_PACKED_RECURRENT_DECODE": "0",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
ORIGINAL_ENVIRONMENT = dict(os.environ)  # for a child that is to use the real platform


def install(folder):
    """Make this process and its children find the platform, through package metadata written to `folder`."""
    metadata = Path(folder, "cpu_platform-0.dist-info")
    metadata.mkdir(parents=True, exist_ok=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: cpu-platform\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[vllm.platform_plugins]\ncpu_platform = {__name__}:select\n")
    sys.path.append(str(folder))
    search = os.pathsep.join([str(Path(__file__).parents[3]), str(folder)])
    os.environ.update(ENVIRONMENT, PYTHONPATH=search, VLLM_CACHE_ROOT=str(folder))


def find_triton():
    """For Ray's workers, which are told of GPUs. vLLM keeps a Triton with no driver only if it sees none."""
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        import vllm.triton_utils  # noqa: F401


def select():
    return f"{__name__}.host.HostPlatform"
