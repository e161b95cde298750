"""Naming what a sweep measured, so that a server that starts in any folder finds the same."""

import site
import sys
from pathlib import Path

from ddtree.analysis.recommendation import Deployment
from ddtree.builders import TREES
from ddtree.recordings import DrafterFacts

from .settings import SweepSettings


def deployment(settings: SweepSettings, facts: DrafterFacts) -> Deployment:
    drafter = settings.drafter
    assert drafter.path is not None
    obstacle = None
    if not facts.reads_target:
        obstacle = "the vLLM plugin takes block drafters only"
    elif drafter.min_confidence:
        obstacle = "the vLLM plugin has no drafter.min_confidence, so sweep without it to serve"
    folders = {tree: _import_folder(tree) for tree in settings.sweep.trees if tree not in TREES}
    return Deployment(
        drafter=drafter.path,
        revision=drafter.revision,
        head=drafter.head,
        shortlist=drafter.shortlist,
        python_paths={tree: folder for tree, folder in folders.items() if folder},
        options={settings.tree.name: settings.tree.options},
        obstacle=obstacle,
    )


def _import_folder(tree: str) -> str | None:
    """The folder that a user's tree was imported from, unless it is installed."""
    package = sys.modules[tree.replace(":", ".").partition(".")[0]]
    # A package has a folder, and a lone module only a file.
    location = next(iter(getattr(package, "__path__", ())), None) or getattr(package, "__file__", None)
    if location is None:
        return None
    folder = Path(location).resolve().parent
    installed = [Path(each).resolve() for each in (*site.getsitepackages(), site.getusersitepackages())]
    return None if folder in installed else str(folder)
