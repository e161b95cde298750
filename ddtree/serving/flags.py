"""Writing `--speculative-config`, so that a server in any folder finds the same files. It needs no vLLM."""

import json
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..hub import locate
from . import METHOD


def speculative_config(
    drafter: str | None,
    revision: str | None = None,
    budget: int | None = None,
    method: str = METHOD,
    **options: Any,
) -> dict[str, Any]:
    """The flag's value. `options` are the plugin's `speculator_options`, and whatever is None is left out."""
    if options.get("tree", "adaptive") != "adaptive":
        options["head"] = None  # The plugin refuses one for another tree.
    for name in ("head", "shortlist"):
        if options.get(name) and options[name] != "unfitted":
            options[name] = absolute(options[name])
    config = {
        "method": method,
        **(checkpoint_arguments(drafter, revision) if drafter else {}),
        "num_speculative_tokens": budget,
        "speculator_options": _without_nones(options) or None,
    }
    return _without_nones(config)


def chain_config(
    drafter: str | None,
    revision: str | None,
    tokens: int,
    method: str,
    table: Sequence[Sequence[int]] | None = None,
    is_ragged: bool = False,
    is_probabilistic: bool = False,
) -> dict[str, Any]:
    """The flag's value for one of vLLM's own chains. A row of `table` is a range of requests, and a size."""
    variants = {
        "num_speculative_tokens_per_batch_size": table,
        "enable_adaptive_verification": True if is_ragged else None,
        "draft_sample_method": "probabilistic" if is_probabilistic else None,
    }
    return speculative_config(drafter, revision, tokens, method) | _without_nones(variants)


def speculative_flag(config: Mapping[str, Any]) -> str:
    """`config` for a shell, after `vllm serve TARGET`. A stored one may still name a shipped drafter."""
    config = {**config, **checkpoint_arguments(config["model"], config.get("revision"))}
    return f"--speculative-config {shlex.quote(json.dumps(_without_nones(config)))}"


def checkpoint_arguments(path: str, revision: str | None) -> dict[str, Any]:
    """vLLM's `model` and `revision` for a hub id, a folder or a shipped drafter."""
    if path.startswith("shipped:") or Path(path).expanduser().is_dir():
        return {"model": absolute(locate(path))}
    return {"model": path, "revision": revision}


def absolute(file: str | Path) -> str:
    return str(Path(file).expanduser().absolute())


def _without_nones(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
