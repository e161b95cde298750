"""Starting and stopping engines. An engine takes its GPUs whole, so a process keeps one at a time."""

import copy
import gc
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from difflib import get_close_matches
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ...errors import DDTreeError
from .. import VLLM_RELEASES, installed_vllm, is_supported

if TYPE_CHECKING:
    from vllm import LLM

# A user's own value of any of these wins.
NO_USAGE_REPORTS = {"VLLM_NO_USAGE_STATS": "1"}  # By default vLLM sends them to an outside address.
ENVIRONMENT = NO_USAGE_REPORTS | {
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # A fork inherits whatever CUDA and OpenMP have begun here.
}
# By default vLLM kills its workers after 5 seconds, and the next engine may then find their memory held.
SHUTDOWN_SECONDS = 60

_running: list[tuple[Mapping[str, Any], "LLM"]] = []  # the one engine, if any, after its arguments


def installed_version() -> str | None:
    """vLLM's version, if it is one that ddtree works with."""
    return installed_vllm() if is_supported() else None


def import_vllm() -> ModuleType:
    if installed_version() is None:
        releases = " or ".join(VLLM_RELEASES)
        raise DDTreeError(f'target.backend=vllm needs vLLM {releases}: pip install ".[vllm]"')
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    import vllm

    return vllm


def check_names(arguments: Mapping[str, Any]) -> None:
    known = [field.name for field in fields(import_vllm().EngineArgs)]
    for name in arguments:
        if name not in known:
            close = get_close_matches(name, known, 1)
            hint = f"did you mean {close[0]}?" if close else "`vllm serve --help=all` lists them"
            raise DDTreeError(f"target.vllm.{name} is not one of vLLM's engine arguments; {hint}")


def is_running(arguments: Mapping[str, Any]) -> bool:
    return any(running == arguments for running, _ in _running)


def engine(arguments: Mapping[str, Any], purpose: str) -> "LLM":
    """vLLM's `LLM` with these arguments. It runs until another is asked for, or `stopping_vllm` ends."""
    if is_running(arguments):
        return _running[0][1]
    _stop()
    vllm = import_vllm()
    print(f"vLLM:    starting, to {purpose}", flush=True)
    with failures_named(f"start, to {purpose}"):
        try:
            llm = vllm.LLM(**copy.deepcopy(dict(arguments)))  # vLLM writes into the nested ones.
        except Exception:
            _release()
            raise
    _running.append((arguments, llm))
    return llm


@contextmanager
def stopping_vllm() -> Iterator[None]:
    """No engine outlives this block."""
    try:
        yield
    finally:
        _stop()


def _stop() -> None:
    if _running:
        _running.pop()[1].llm_engine.engine_core.shutdown(SHUTDOWN_SECONDS)
        _release()


def _release() -> None:
    """A worker in this process leaves its process groups and its memory behind."""
    if os.environ.get("VLLM_ENABLE_V1_MULTIPROCESSING") == "0":
        from vllm.distributed import cleanup_dist_env_and_memory

        cleanup_dist_env_and_memory()
    gc.collect()


@contextmanager
def failures_named(task: str) -> Iterator[None]:
    """A worker's exception reaches this process only as a line in the log."""
    try:
        yield
    except DDTreeError:
        raise
    except Exception as error:  # vLLM's errors share no base class.
        cause = " ".join(str(error).split())[:400] or type(error).__name__
        raise DDTreeError(f"vLLM failed to {task}: {cause} (its own log is above)") from error
