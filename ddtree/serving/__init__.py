"""The vLLM plugin: `"method": "ddtree"` in `--speculative-config`.

Every vLLM process calls `register`, so this module imports neither torch nor the rest of the plugin.
"""

from functools import wraps
from importlib.metadata import version
from typing import Any

from ..errors import DDTreeError

METHOD = "ddtree"
VLLM_SERIES = "0.35"


def register() -> None:
    """The `vllm.general_plugins` entry point."""
    installed = version("vllm")
    if not installed.startswith(f"{VLLM_SERIES}."):
        _refuse_method(installed)
        return
    from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

    register_speculative_method(METHOD, f"{__name__}.config.TreeConfig")


def _refuse_method(installed: str) -> None:
    """Older versions have no registry of methods, and would only call the name invalid."""
    from vllm.engine.arg_utils import EngineArgs

    create = getattr(EngineArgs, "create_speculative_config", None)
    if create is None:
        return

    @wraps(create)
    def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
        asked = self.speculative_config if isinstance(self.speculative_config, dict) else {}
        if METHOD in (asked.get("method"), getattr(self, "spec_method", None)):
            raise DDTreeError(
                f'"method": "{METHOD}" needs vLLM {VLLM_SERIES}.x, and {installed} is installed. '
                f'Run `pip install "vllm=={VLLM_SERIES}.*"`.'
            )
        return create(self, *args, **kwargs)

    EngineArgs.create_speculative_config = checked
