"""Starting or resuming a run in its folder. Every study starts here."""

import inspect
from collections.abc import Callable
from pathlib import Path

from ddtree.builders import TREES
from ddtree.builders.adaptive import head_file
from ddtree.experiments.data import Request
from ddtree.experiments.record.models import Models, backend_of, check_models
from ddtree.experiments.record.turns import Workload
from ddtree.hub import CONFIG_FILES, check_weights, fingerprint, locate, revision

from .settings import Settings
from .store import NO_HEAD, RUN_FILE, open_run


def revisions(settings: Settings, with_head: bool = True) -> dict[str, str]:
    """Which version of each checkpoint is in use. A missing or truncated one is refused here."""
    versions = {}
    for role, name in (("target", settings.target.checkpoint), ("drafter", settings.drafter.checkpoint)):
        if name is not None and name != "ngram":
            check_weights(locate(name, CONFIG_FILES))
            versions[role] = revision(name)
    if settings.drafter.shortlist:
        versions["shortlist"] = fingerprint(Path(settings.drafter.shortlist).expanduser())
    # The main job reads the head only for an adaptive arm.
    if with_head and (settings.study != "compare" or "adaptive" in settings.tree_names):
        file = head_file(settings.drafter.checkpoint, settings.drafter.head)
        versions["head"] = fingerprint(file) if file else NO_HEAD
    return versions | _builder_sources(settings)


def _builder_sources(settings: Settings) -> dict[str, str]:
    """A fingerprint of each user's builder, so that an edited one doesn't resume on its earlier rounds."""
    fingerprints = {}
    for name in settings.tree_names:
        if name != "plain" and name not in TREES:
            module = inspect.getmodule(settings.spec_of(name).factory())
            if file := getattr(module, "__file__", None):
                fingerprints[f"tree {name}"] = fingerprint(Path(file))
    return fingerprints


def start_run(
    settings: Settings, folder: Path, models: Callable[[], Models], needs_models: bool = True
) -> list[Request]:
    """Check the input, start or resume the run in `folder`, and return a request per row and turn.

    `models` is called only if an earlier turn has to be answered. Work that may need no model, such as
    replaying recordings from a larger machine, passes `needs_models=False`.
    """
    if needs_models and not (folder / RUN_FILE).exists():
        check_models(settings)  # This takes a moment, and fetching data sets can take minutes.
    workload = Workload.read(settings.target.checkpoint, settings.data)
    open_run(folder, settings, revisions(settings), prompts=workload.digest)
    return workload.with_later_turns(
        lambda: backend_of(settings, models), settings.sampling, folder / "turns"
    )
