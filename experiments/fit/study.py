"""`+experiment=fit`: count the table on some answers, and fit the scorer on recordings of others."""

from pathlib import Path

from ddtree.builders.adaptive import HEAD_FILE
from ddtree.experiments.harness.material import FitSettings, Material
from ddtree.experiments.harness.recordings import lazy_models
from ddtree.files import atomic


def run(settings: FitSettings, folder: Path) -> None:
    head = Material.gather(settings, folder, lazy_models(settings)).fit()
    file, beside = folder / HEAD_FILE, Path(settings.needed_drafter()).expanduser() / HEAD_FILE
    if beside.parent.is_dir() and not beside.exists():
        file = beside
    with atomic(file) as partial:
        head.save(partial)
    print(
        f"Saved {file}. " + ("tree=adaptive now uses it." if file == beside else f"Set drafter.head={file}")
    )
