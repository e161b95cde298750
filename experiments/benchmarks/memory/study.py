"""Does memory follow the tokens in use? Two jobs with a long prompt, each against its baseline."""

import multiprocessing
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path

from tqdm import tqdm

from ddtree.analysis.report import RESULT_FORMAT
from ddtree.experiments.harness.schema import Count, Section
from ddtree.experiments.harness.settings import Settings
from ddtree.experiments.harness.store import environment
from ddtree.files import write_json

from .measure import Job, Peak, measure
from .pair import save_pair
from .report import memory_report


class MemorySection(Section):
    long_tokens: Count = 30_000
    short_prompts: Count = 31
    short_tokens: Count = 32
    recorded_tokens: Count = 12_000
    repeats: Count = 3


class MemorySettings(Settings):
    memory: MemorySection = MemorySection()


def run(settings: MemorySettings, folder: Path) -> None:
    comparisons = _comparisons(settings.memory)
    jobs = [job for pair in comparisons for job in pair]
    peaks: dict[str, list[Peak]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as models:
        target = Path(models) / "target"
        drafter = Path(models) / "drafter"
        save_pair(target, drafter)
        with_pair = settings.changed(target={"path": str(target)}, drafter={"path": str(drafter)})
        for job in tqdm(jobs * settings.memory.repeats, "jobs"):
            peaks[job.name].append(_in_new_process(with_pair, job))

    result = {
        "format": RESULT_FORMAT,
        "device": peaks[jobs[0].name][0].device,
        "environment": environment(),
        "comparisons": [{"baseline": baseline.name, "job": job.name} for baseline, job in comparisons],
        "peaks": {name: [asdict(peak) for peak in runs] for name, runs in peaks.items()},
    }
    write_json(folder / "memory.json", result)
    report = memory_report(result)
    report.write(folder)
    print(f"\n{report.text()}\n\nResults are in {folder}")


def _comparisons(sizes: MemorySection) -> list[tuple[Job, Job]]:
    """Each baseline, and the job that is compared with it."""
    short = [sizes.short_tokens] * sizes.short_prompts
    return [
        (
            Job(f"one prompt of {sizes.long_tokens} tokens", [sizes.long_tokens]),
            Job(f"the same beside {len(short)} short ones", [*short, sizes.long_tokens]),
        ),
        (
            Job(f"decoding after {sizes.recorded_tokens} tokens", [sizes.recorded_tokens]),
            Job("recording the same", [sizes.recorded_tokens], recording=True),
        ),
    ]


def _in_new_process(settings: Settings, job: Job) -> Peak:
    """The fork server imports torch once for all jobs, and has run nothing."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(measure, settings, job).result()
