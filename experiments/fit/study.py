"""`+experiment=fit`: count the table on some answers, and fit the scorer on recordings of others."""

from pathlib import Path

from ddtree.builders.adaptive import HEAD_FILE, AdaptiveHead
from ddtree.experiments.record.models import backend_of, lazy_models
from ddtree.files import atomic

from .material import FitSettings, Material
from .recorded import fit_on_recording
from .shortlist import write_shortlist


def run(settings: FitSettings, folder: Path) -> None:
    if settings.fit.recording is not None:
        fit_on_recording(settings, Path(settings.fit.recording).expanduser(), folder)
        return
    models = lazy_models(settings)
    material = Material.gather(settings, folder, models)
    _save_head(material.fit(), Path(settings.needed_drafter()).expanduser(), folder)
    if settings.fit.shortlist:
        write_shortlist(material, backend_of(settings, models), settings.fit.shortlist, folder)


def _save_head(head: AdaptiveHead, drafter: Path, folder: Path) -> None:
    """Beside a drafter that is a folder and has no head yet, and otherwise in the run's `folder`."""
    goes_beside = drafter.is_dir() and not (drafter / HEAD_FILE).exists()
    file = (drafter if goes_beside else folder) / HEAD_FILE
    with atomic(file) as partial:
        head.save(partial)
    print(f"Saved {file}. " + ("tree=adaptive now uses it." if goes_beside else f"Set drafter.head={file}"))
