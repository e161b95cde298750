"""The main job: the chosen tree beside its baselines, on the same prompts."""

import json
import shlex
from dataclasses import asdict
from pathlib import Path

from hydra.core.hydra_config import HydraConfig

from ddtree.analysis.decoded import decode, write_decoded
from ddtree.analysis.report import RESULT_FORMAT, Report
from ddtree.errors import DDTreeError
from ddtree.experiments.harness.redact import redact
from ddtree.experiments.harness.settings import Settings
from ddtree.experiments.harness.setup import start_run
from ddtree.experiments.record.models import lazy_models
from ddtree.files import write_stored, write_text
from ddtree.prompts import load_tokenizer
from ddtree.recordings.splits import field_labels

from .arms import ROW_FORMAT, Arms
from .published import PUBLISHED, write_beside
from .report import chain_verdict, compare_report, terminal_text
from .summary import SUMMARY_FILE, summarise


def run(settings: Settings, folder: Path) -> None:
    if settings.published not in (None, *PUBLISHED):
        choices = ", ".join(PUBLISHED)
        raise DDTreeError(f"unknown published figures {settings.published!r}; choose from {choices}, or null")
    is_logged = settings.data.answers == "logged"
    if is_logged and (settings.drafter.path is None or settings.tree.budget == 0):
        raise DDTreeError(
            "data.answers=logged scores a drafter's tree; set drafter.path, and a budget above 0"
        )
    models = lazy_models(settings)
    requests = start_run(settings, folder, models)
    labels = field_labels([request.fields for request in requests], settings.split_by)
    arms = Arms(settings, requests, models, load_tokenizer(settings.target.checkpoint), folder)
    names = [name for name in arm_names(settings) if name != "plain" or not is_logged]
    if not is_logged:
        passes = len(names) if arms.are_live else 1
        tokens = sum(request.params(settings.sampling).max_tokens for request in requests)
        each = f", {tokens:,} for each of {passes} arms" if passes > 1 else ""
        advice = "data.limit and sampling.max_tokens lower that"
        print(f"decode:  up to {passes * tokens:,} tokens{each}; {advice}")
    outcomes = arms.outcomes(names)

    summary = summarise(arms, outcomes, labels)
    write_stored(folder / SUMMARY_FILE, summary, RESULT_FORMAT)
    rows = (row for outcome in outcomes.values() for row in outcome.rows)
    lines = (json.dumps({"format": ROW_FORMAT, **asdict(row)}) + "\n" for row in rows)
    write_text(folder / "generations.jsonl", "".join(lines))
    chosen = outcomes.get(settings.tree.name) or outcomes["plain"]
    outputs = (decode(arms.tokenizer, row.token_ids) for row in chosen.rows)
    write_decoded(folder, arms.tokenizer, requests, outputs)
    compare_report(summary).write(folder)
    print(f"\n{terminal_text(summary)}")
    if settings.published and settings.drafter.path is not None and not is_logged:
        print(f"{write_beside(PUBLISHED[settings.published], arms)}\n")
    if settings.drafter.path is not None:
        print(Report("", [chain_verdict(summary)]).text())
        print(f"  To learn why rounds stop, and what to serve:\n{_sweep_command()}\n")
    print(f"Results are in {folder}")


def arm_names(settings: Settings) -> list[str]:
    if settings.drafter.path is None:
        return ["plain"]
    return list(dict.fromkeys([*settings.baselines, settings.tree.name]))


def _sweep_command() -> str:
    """This run's command, with the sweep as a further preset and a folder of its own."""
    overrides = list(HydraConfig.get().overrides.task)
    presets = [each.partition("=")[2].strip("[]") for each in overrides if each.startswith("+experiment=")]
    others = [each for each in overrides if not each.startswith(("+experiment=", "study="))]
    experiment = f"+experiment=[{','.join(presets)},sweep]" if presets else "+experiment=sweep"
    return shlex.join(redact(["python", "-m", "ddtree.run", experiment, *others]))
