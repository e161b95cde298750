"""Ray's executor with tensor parallel 2.

By default Ray reports usage and looks for outside addresses. So it only ever starts in a child process, in a
network namespace that has nothing but loopback.
"""

import fcntl
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import astuple
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.serving.harness import Models, prompt

SET_INTERFACE_FLAGS, UP = 0x8914, 1  # of Linux's ioctl
RAY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray then takes 127.0.0.1 as its address.
    "CUDA_VISIBLE_DEVICES": "0,1",  # Ray counts them, and nothing uses them.
}


def namespace():
    return os.readlink("/proc/self/ns/net")


def unshare():
    """The command that runs another in a new network namespace, as root or as any other user."""
    for command in (["unshare", "-n"], ["unshare", "-rn"]) if shutil.which("unshare") else ():
        if subprocess.run([*command, "true"], capture_output=True, check=False).returncode == 0:
            return command
    pytest.skip("needs `unshare -n`: Ray may run only in a network namespace of its own")


@pytest.mark.skipif(not find_spec("ray"), reason="needs Ray: run `make test-vllm`")
def test_two_ray_workers_verify_one_tree():
    command = [*unshare(), sys.executable, "-m", "tests.serving.test_ray", namespace()]
    with tempfile.TemporaryDirectory() as folder:  # pytest's path is too long for Ray's sockets.
        child = subprocess.Popen([*command, folder], env=os.environ | RAY_ENVIRONMENT, start_new_session=True)
        try:
            assert child.wait(timeout=900) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


def serve_on_ray(folder):
    import ray

    ray.init(
        address="local",
        num_cpus=0,
        num_gpus=2,
        object_store_memory=80 * 2**20,
        include_dashboard=False,
        runtime_env=dict(worker_process_setup_hook="tests.serving.cpu.find_triton"),
        _temp_dir=str(folder / "ray"),
    )
    speculation = dict(num_speculative_tokens=3, speculator_options=dict(size="auto"))
    settings = dict(tensor_parallel_size=2, distributed_executor_backend="ray", max_num_seqs=2)
    try:
        with Models(folder).serve("hybrid", "dflash", speculation, **settings) as served:
            from ddtree.serving.scheduling.sizing import StepCosts

            assert all(served.llm.collective_rpc(lambda _: ray.get_runtime_context().get_actor_id()))
            # The costs that the workers timed reach the scheduler. Then they are made to favour trees.
            served.check_greedy([prompt(2)], 1)
            assert served.scheduler.sizer.costs.seconds.keys() == {0, 3}
            served.scheduler.sizer.costs = StepCosts({0: {1: 1.0}, 3: {1: 1.0}})

            served.check_greedy([prompt(5), prompt(11)], 8)
            served.check_drafts()
            first, second = served.llm.collective_rpc(lambda worker: worker.probe.rounds)
    finally:
        ray.shutdown()
    assert any(done.branched for done in first)
    assert list(map(astuple, first)) == list(map(astuple, second))


if __name__ == "__main__":
    assert namespace() != sys.argv[1], "Ray must not start in the tests' own network namespace"
    with socket.socket() as handle:  # A new namespace's loopback is down.
        fcntl.ioctl(handle, SET_INTERFACE_FLAGS, struct.pack("16sH14x", b"lo", UP))
    serve_on_ray(Path(sys.argv[2]))
