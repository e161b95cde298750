"""The vLLM plugin: `"method": "ddtree"` in `--speculative-config`.

Every vLLM process calls `register`, so this module imports neither torch nor the rest of the plugin.
"""

import logging
from functools import cache
from importlib.metadata import PackageNotFoundError, version

from ..errors import DDTreeError

METHOD = "ddtree"
VLLM_RELEASES = ("0.36", "0.35")  # the two newest; the Makefile tests the first
WAY_BACK = 'Change "method" to "dflash" in --speculative-config to serve without trees.'


def register() -> None:
    """The `vllm.general_plugins` entry point. It never raises, since engines without trees call it too."""
    try:
        from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method
    except ImportError:
        logging.getLogger(f"vllm.{__name__}").warning(_wrong_release())
        return
    register_speculative_method(METHOD, f"{__name__}.TreeConfig")
    if is_supported():
        from .startup.arguments import patch_arguments

        patch_arguments()


def __getattr__(name: str) -> type:
    """`TreeConfig`, which vLLM looks up when the method is asked for. Another release may not import it."""
    if name != "TreeConfig":
        raise AttributeError(name)
    check_release()
    from .startup.config import TreeConfig

    return TreeConfig


@cache
def installed_vllm() -> str | None:
    try:
        return version("vllm")
    except PackageNotFoundError:
        return None


def is_release(release: str) -> bool:
    return (installed_vllm() or "").startswith(f"{release}.")


def is_supported() -> bool:
    """Whether one of the `VLLM_RELEASES` is installed."""
    return any(map(is_release, VLLM_RELEASES))


def check_release() -> None:
    if not is_supported():
        raise DDTreeError(f"{_wrong_release()} {WAY_BACK}")


def _wrong_release() -> str:
    return (
        f"ddtree needs vLLM {' or '.join(VLLM_RELEASES)}, and {installed_vllm() or 'none'} is installed. "
        f'`pip install "vllm=={VLLM_RELEASES[0]}.*"` installs the newest that it serves on.'
    )
