"""Running a server of our own on loopback, and saying why it failed."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from ddtree.errors import DDTreeError
from ddtree.serving.offline.launch import NO_USAGE_REPORTS

VLLM = [sys.executable, "-m", "vllm.entrypoints.cli.main"]
OPENER = build_opener(ProxyHandler({}))  # A proxy from the environment could not reach our loopback.
POLL_SECONDS = 0.25


@contextmanager
def server(command: list[str], log: Path, timeout: float) -> Iterator[str]:
    """Run `vllm serve` or llama-server on a free loopback port, and give its address once it answers."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    deadline = time.monotonic() + timeout
    with started([*command, "--host", "127.0.0.1", "--port", str(port)], log) as process:
        while fetch(f"{url}/health") is None:
            if process.poll() is not None:
                raise DDTreeError(f"the server ended with {first_error(log)}")
            if time.monotonic() > deadline:
                raise DDTreeError(
                    f"the server was not ready within its start timeout of {timeout} s; see {log}"
                )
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


def first_error(log: Path) -> str:
    """The first error in `log`. That is the cause; vLLM's later ones only report that a process died."""
    lines = [line for line in log.read_text("utf-8", "replace").splitlines() if " WARNING " not in line]
    error = re.search(r"\w*(Error|error): .*", "\n".join(lines))
    return f"{error[0][:300] if error else 'no message'}; see {log}"


def fetch(url: str) -> str | None:
    """The page, or None if the server doesn't give it."""
    try:
        with OPENER.open(url, timeout=5) as page:
            return str(page.read().decode())
    except OSError:
        return None
