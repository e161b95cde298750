"""Starting `vllm serve`, watching it, and saying why it failed."""

import os
import platform
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from ddtree.errors import DDTreeError
from ddtree.serving.offline.launch import NO_USAGE_REPORTS

VLLM = [sys.executable, "-m", "vllm.entrypoints.cli.main"]
POLL_SECONDS = 0.25
RUNNING_GAUGE = re.compile(r"^vllm:num_requests_running\{.*\} (\S+)$", re.MULTILINE)


@contextmanager
def server(command: list[str], log: Path, timeout: float) -> Iterator[str]:
    """Run `vllm serve` on a free loopback port, and give its address once it answers."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    deadline = time.monotonic() + timeout
    with started([*command, "--host", "127.0.0.1", "--port", str(port)], log) as process:
        while _fetch(f"{url}/health") is None:
            if process.poll() is not None:
                raise DDTreeError(f"vllm serve ended with {first_error(log)}")
            if time.monotonic() > deadline:
                raise DDTreeError(f"vllm serve was not ready in serve.start_timeout={timeout} s; see {log}")
            time.sleep(POLL_SECONDS)
        yield url


@contextmanager
def started(command: list[str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """A process that writes to `log`. It is stopped afterwards, with the workers that it started."""
    with log.open("w") as output:
        process = subprocess.Popen(
            command,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=NO_USAGE_REPORTS | os.environ,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(60)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def watch_running(url: str) -> Iterator[list[float]]:
    """A list that fills with readings of how many requests the server is running, whenever it runs any.

    A client's own count includes the requests that wait for cache or for a place in the batch.
    """
    readings: list[float] = []
    done = threading.Event()

    def poll() -> None:
        while not done.wait(POLL_SECONDS):
            if running := sum(map(float, RUNNING_GAUGE.findall(_fetch(f"{url}/metrics") or ""))):
                readings.append(running)

    thread = threading.Thread(target=poll)
    thread.start()
    try:
        yield readings
    finally:
        done.set()
        thread.join()


def first_error(log: Path) -> str:
    """The first error is the cause; vLLM's later ones only report that a process died."""
    error = re.search(r"\w*(Error|error): .*", log.read_text("utf-8", "replace"))
    return f"{error[0][:300] if error else 'no message'}; see {log}"


def vllm_version() -> str:
    try:
        return version("vllm")
    except PackageNotFoundError:
        raise DDTreeError('this benchmark needs vLLM: pip install ".[vllm]"') from None


def hardware() -> str:
    """Through nvidia-smi, since a CUDA context here would take memory from the server."""
    parts = [f"{os.cpu_count()} {platform.machine()} CPU cores"]
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
        answer = subprocess.run(query, capture_output=True, text=True, check=False)
        parts += answer.stdout.splitlines() if answer.returncode == 0 else []
    return "; ".join(parts)


def _fetch(url: str) -> str | None:
    try:
        with build_opener(ProxyHandler({})).open(url, timeout=5) as page:
            return str(page.read().decode())
    except OSError:
        return None
