"""`python -m ddtree.run [+experiment=NAME] [overrides]`"""

import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from ddtree.errors import DDTreeError
from ddtree.experiments.harness.faults import explain
from ddtree.experiments.harness.redact import redact
from ddtree.experiments.harness.schema import as_override
from ddtree.experiments.harness.store import RUN_FILE
from ddtree.experiments.harness.studies import BENCHMARKS, run_job, study_folders

CONF = Path(__file__).parent / "conf"
# The libraries read these when they are imported, which is after `main` starts.
QUIET = {
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "critical",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "TQDM_DELAY": "3",  # seconds; only slow work gets a bar
}
QUIET_IN_LOGS = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TQDM_DELAY": "30", "TQDM_MININTERVAL": "30"}
# An idle OpenMP thread spins this many times before it sleeps. At libgomp's 300,000 it holds a core
# that the thread it waits for needs, which makes a run on a busy machine several times slower.
SPIN_COUNT = "10000"


def main() -> None:
    """Run the command line. A fault ends it with one line; HYDRA_FULL_ERROR=1 gives the traceback too."""
    for name, value in (QUIET if sys.stderr.isatty() else QUIET | QUIET_IN_LOGS).items():
        os.environ.setdefault(name, value)
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", SPIN_COUNT)
    OmegaConf.register_new_resolver("presets", _presets, replace=True)
    OmegaConf.register_new_resolver("choices", lambda group: ", ".join(_files(group)), replace=True)
    full_error = os.environ.get("HYDRA_FULL_ERROR", "0")
    usual_format = warnings.formatwarning
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra raise its errors instead of printing them
    warnings.formatwarning = _format_warning

    @hydra.main(config_path="pkg://ddtree.conf", config_name="config", version_base="1.3")
    def job(config: DictConfig) -> None:
        folder = Path(HydraConfig.get().runtime.output_dir)
        resume = as_override("hydra.run.dir", folder)
        # Hydra would answer an exception by printing the overrides, secrets and all.
        with _exit_on_fault(full_error == "1", f"interrupted; to resume, run the same command with {resume}"):
            run_job(config, folder)

    try:
        with _exit_on_fault(full_error == "1", "interrupted"):
            if {"-m", "--multirun"} & set(sys.argv) and redact(sys.argv) != sys.argv:
                raise DDTreeError("--multirun saves its arguments, and one holds a secret; set HF_TOKEN")
            sys.argv[1:] = map(_adding_open_keys, sys.argv[1:])
            job()
    finally:
        os.environ["HYDRA_FULL_ERROR"] = full_error
        warnings.formatwarning = usual_format


def _adding_open_keys(argument: str) -> str:
    """Hydra wants a plus before any key that no config lists, and none lists vLLM's or a builder's."""
    return f"++{argument}" if argument.startswith(("target.vllm.", "tree.options")) else argument


class CompareJobs(Callback):
    """Ends a multirun with the comparison of its jobs. Hydra calls it in the process that launched them."""

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        from ddtree.experiments.compare_runs.study import compare_multirun  # It imports torch.

        folder = Path(config.hydra.sweep.dir)
        jobs = [record.parent for record in folder.rglob(RUN_FILE)]
        # Jobs are numbered, and 10 comes after 9.
        jobs.sort(key=lambda job: (len(job.name), job))
        compare_multirun(jobs, folder)


@contextmanager
def _exit_on_fault(with_traceback: bool, interrupted: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print(redact(f"\n{interrupted}"), file=sys.stderr)
        sys.exit(130)
    except Exception as error:
        cause = explain(error, _keys)
        if cause is None or with_traceback:
            print(redact(traceback.format_exc()), end="", file=sys.stderr)
        sys.exit(redact(f"error: {cause}") if cause else 1)


def _format_warning(message: Warning | str, *args: Any, **kwargs: Any) -> str:
    return redact(f"warning: {' '.join(str(message).split())}\n")


def _files(group: str) -> dict[str, Path]:
    return {file.stem: file for file in sorted((CONF / group).glob("*.yaml"))}


def _presets(kind: str) -> str:
    """The lines of `--help` for one kind of preset: "studies", "models" or "benchmarks"."""
    folders = study_folders()
    presets = _files("experiment").values()
    lines = [(_study_of(file), f"  {file.stem:<18} {_first_sentence(file)}") for file in presets]
    without_preset = set(folders) - {_study_of(file) for file in (CONF / "config.yaml", *presets)}
    lines += [(name, f"  study={name}") for name in sorted(without_preset)]
    kinds = {name: BENCHMARKS if at.parent.name == BENCHMARKS else "studies" for name, at in folders.items()}
    text = "\n".join(line for study, line in lines if kinds.get(study, "models") == kind)
    return text.replace("$", "$$")  # Hydra would fill in $NAMES.


@cache  # Hydra fills in the text of --help whenever it composes a config, which is twice in every run.
def _study_of(config: Path) -> Any:
    return OmegaConf.select(OmegaConf.load(config), "study")


def _first_sentence(preset: Path) -> str:
    """The first sentence of a preset's comments."""
    comments = [line[1:].strip() for line in preset.read_text("utf-8").splitlines() if line.startswith("#")]
    about = " ".join(comment for comment in comments if not comment.startswith("@"))
    return about.partition(". ")[0].removesuffix(".")


def _keys() -> Iterator[str]:
    """The dotted keys of every config file."""

    def walk(node: Any, prefix: str) -> Iterator[str]:
        for name, value in node.items():
            yield from walk(value, f"{prefix}{name}.") if isinstance(value, dict) else [f"{prefix}{name}"]

    for file in sorted([*CONF.glob("*.yaml"), *CONF.glob("*/*.yaml")]):
        is_global = file.parent == CONF or "@package _global_" in file.read_text("utf-8")
        prefix = "" if is_global else f"{file.parent.name}."
        yield from walk(OmegaConf.to_container(OmegaConf.load(file)), prefix)


if __name__ == "__main__":
    main()
