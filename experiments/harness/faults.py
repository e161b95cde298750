"""From an exception that a user can do something about to one line that says what."""

import errno
import re
from collections.abc import Callable, Iterable
from difflib import get_close_matches

from hydra.errors import HydraException, MissingConfigException
from omegaconf.errors import OmegaConfBaseException

from ddtree.errors import DDTreeError
from ddtree.kernels.errors import KernelError

OUT_OF_MEMORY = re.compile(r"out of memory|(can't|cannot) allocate memory|ALLOC_FAILED|bad_alloc", re.I)
NO_SUCH_KEY = "see --help; a key that no preset lists takes a plus, as in +my_study.repeats=3"


def explain(error: Exception, keys: Callable[[], Iterable[str]]) -> str | None:
    """The line for `error`, or None for a bug, which needs its traceback. `keys` are offered for a typo."""
    text = " ".join(str(error).split())
    if isinstance(error, (DDTreeError, KernelError)):
        return text
    if isinstance(error, (HydraException, OmegaConfBaseException)):
        return _config_fault(error, list(keys()))
    if text.startswith("Config group override must be"):  # Hydra raises a plain ValueError
        return "a config group takes a name, as in tree=chain; to run with no drafter, set drafter.path=null"
    # safetensors reports the system's error as text, in an exception of its own.
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left on device" in text:
        return "the disk is full; free some space, and resume with the same hydra.run.dir"
    if isinstance(error, MemoryError) or OUT_OF_MEMORY.search(text):
        return (
            "out of memory; lower batch_size, tree.budget or, when recording, recordings.batch_size, "
            "or use shorter prompts, target.dtype=bfloat16 or a smaller target"
        )
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}" if error.filename else text
    return None


def _config_fault(error: Exception, keys: list[str]) -> str:
    first = str(error).strip().partition("\n")[0]
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).partition("/")
        hint = f", or set {group}.path" if f"{group}.path" in keys else ""
        return f"unknown {group} {name!r}; choose from {', '.join(error.options)}{hint}"
    if isinstance(error, MissingConfigException) and (group := str(error.missing_cfg_file).split("/")[0]):
        return first + (f"; a hub id or a path goes in {group}.path" if f"{group}.path" in keys else "")
    if unknown := re.match(r"(?:In '\w+': )?Could not override '([^']*)'", first):
        if unknown[1] == "experiment":
            return "a preset needs a plus: +experiment=NAME"
        key = unknown[1]
        close = get_close_matches(key, keys, 1) or [known for known in keys if known.endswith(f".{key}")]
        return f"unknown key {key!r}; " + (f"did you mean {close[0]}?" if close else NO_SUCH_KEY)
    if first.startswith("Ambiguous value"):
        return f"{first}; write a list as [a,b], quote text with commas, or add -m to run each value"
    if override := getattr(error, "override", None):
        return f"can't parse {override!r}; write KEY=VALUE, and quote odd values: 'data.path=\"a (1).csv\"'"
    cause = str(error.__cause__ or "").strip().partition("\n")[0]
    return f"{first}: {cause}" if cause and cause not in first else first
