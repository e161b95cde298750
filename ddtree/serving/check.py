"""`python -m ddtree.serving.check ARGS`: what `vllm serve ARGS` would serve, or what to change.

It reads configs, the headers of the drafter's weights and the head. It loads no weights and takes no GPU.
"""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING

from pydantic import ValidationError

from ..errors import DDTreeError
from . import METHOD, check_release, installed_vllm

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def main(arguments: list[str]) -> int:
    try:
        check_release()
        print(describe(configure(arguments)))
    except Exception as error:  # vLLM's refusals share no base class, and any of them would stop the server.
        print(f"This server would not start: {_cause(error)}", file=sys.stderr)
        return 1
    return 0


def configure(arguments: list[str]) -> "VllmConfig":
    """The engine's config, made as `vllm serve` makes it."""
    from vllm import platforms

    if platforms.current_platform.is_unspecified():

        class NoGPU(platforms.Platform):
            """It resolves a GPU's config. vLLM's CPU platform would drop graphs, and take another worker."""

            _enum = platforms.PlatformEnum.OOT
            device_name = "no GPU"
            device_type = "cpu"
            support_hybrid_kv_cache = support_static_graph_mode = staticmethod(lambda: True)

        platforms.current_platform = NoGPU()
        print("No GPU was found, so what vLLM refuses or chooses by the GPU is not checked.")

    from vllm import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    serve = ServeSubcommand()
    serve.subparser_init(parser.add_subparsers(dest="subparser"))
    try:
        parsed = parser.parse_args(["serve", *arguments])
    except SystemExit as stop:
        raise SystemExit(1 if stop.code else 0) from None  # The parser has said what is wrong.
    serve.validate(parsed)
    parsed.model = parsed.model_tag or parsed.model
    return AsyncEngineArgs.from_cli_args(parsed).create_engine_config(UsageContext.OPENAI_API_SERVER)


def describe(config: "VllmConfig") -> str:
    """What would be served, after the checks that a worker makes before it loads weights."""
    from .seam import check_seam
    from .startup.capture import describe_sizes
    from .startup.checks import check_config
    from .startup.engine_config import serves_trees

    if not serves_trees(config):
        raise DDTreeError(f'ddtree is not asked for: set "method": "{METHOD}" in --speculative-config')
    check_seam()
    import_module(f"{__package__}.runner")  # and with it every public name that the workers take from vLLM
    check_config(config)
    method = config.speculative_config.speculator_config
    builder = method.builder(method.head() if method.tree.is_adaptive else None)
    if method.recording:
        method.recording.check_folder(create=False)
    ladder = method.ladder(config)
    return "\n".join(
        [
            f"vLLM:    {installed_vllm()}",
            f"target:  {config.model_config.model}",
            f"drafter: {method.drafter}, in blocks of {method.num_query_tokens} rows",
            f"tree:    {method.tree.name}, of up to {builder.budget} nodes and {builder.max_depth} levels",
            f"head:    {method.head_name}",
            f"record:  {method.recording.folder if method.recording else 'off'}",
            f"sizes:   {method.sizing}",
            describe_sizes(config, ladder),
            "Only a start checks the weights, the memory, the target's layers and the kernels.",
        ]
    )


def _cause(error: Exception) -> str:
    """vLLM's configs wrap an error in pydantic's, whose text repeats every argument."""
    if isinstance(error, ValidationError):
        return "; ".join(
            " ".join([*map(str, fault["loc"]), fault["msg"].removeprefix("Value error, ")])
            for fault in error.errors()
        )
    return str(error) if isinstance(error, DDTreeError) else f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    sys.exit(main(sys.argv[1:]))
