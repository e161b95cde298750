"""`+experiment=fit`: count the table on some answers, and fit the scorer on recordings of others."""

from pathlib import Path

from ddtree.builders.adaptive import HEAD_FILE
from ddtree.experiments.harness.schema import as_override
from ddtree.experiments.record.heads import save_head
from ddtree.experiments.record.material import FitSettings, Material
from ddtree.experiments.record.models import backend_of, lazy_models

from .recorded import fit_on_recording
from .shortlist import write_shortlist


def run(settings: FitSettings, folder: Path) -> None:
    if settings.fit.recording is not None:
        fit_on_recording(settings, Path(settings.fit.recording).expanduser(), folder)
        return
    models = lazy_models(settings)
    material = Material.gather(settings, folder, models)
    head = material.fit()
    drafter = Path(settings.needed_drafter()).expanduser().absolute()
    file = save_head(head, folder, drafter)
    is_found = file == drafter / HEAD_FILE
    advice = "tree=adaptive now uses it." if is_found else f"Set {as_override('drafter.head', file)}"
    print(f"Saved {file}. {advice}")
    if head.from_traffic:
        print("It has learnt from people's text, so only its owner can read it. Don't pass it on.")
    if settings.fit.shortlist:
        write_shortlist(material, backend_of(settings, models), settings.fit.shortlist, folder)
