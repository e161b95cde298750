"""The peak memory of one job. Each runs in a process of its own, since a peak can't be reset."""

import contextlib
import io
import resource
import sys
import tempfile
import warnings
from dataclasses import dataclass

import psutil
import torch

from ddtree.experiments.data import Request
from ddtree.experiments.harness.settings import Settings
from ddtree.experiments.record.models import Models, describe_device
from ddtree.experiments.record.recordings import record

from .pair import VOCAB_SIZE

WARM_UP_TOKENS = 32
RECORDED_WIDTH = 64  # what the adaptive tree needs, and so what a sweep records
MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024


@dataclass(frozen=True)
class Job:
    name: str
    prompt_lengths: list[int]
    recording: bool = False


@dataclass(frozen=True)
class Peak:
    """Bytes: resident memory on a CPU, and allocated memory on a GPU."""

    whole: int
    added: int  # above the loaded models and kernels
    device: str


def measure(settings: Settings, job: Job) -> Peak:
    warnings.filterwarnings("ignore", "almost no drafted token")  # The weights are random.
    with contextlib.redirect_stdout(io.StringIO()):
        models = Models.load(settings)
    _run(models, [WARM_UP_TOKENS], job.recording)
    device = models.target.device
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        _run(models, job.prompt_lengths, job.recording)
        peak = torch.cuda.max_memory_allocated(device)
    else:
        before = psutil.Process().memory_info().rss
        _run(models, job.prompt_lengths, job.recording)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * MAXRSS_UNIT
    return Peak(whole=peak, added=peak - before, device=describe_device(models.target))


def _run(models: Models, prompt_lengths: list[int], recording: bool) -> None:
    settings = models.settings
    generator = torch.Generator().manual_seed(0)
    prompts = [torch.randint(VOCAB_SIZE, (n,), generator=generator).tolist() for n in prompt_lengths]
    if not recording:
        models.engine(settings.tree.name).generate(prompts, settings.sampling)
        return
    with tempfile.TemporaryDirectory() as folder:
        requests = [Request("random", ids) for ids in prompts]
        record(settings.changed(recordings={"folder": folder}), requests, RECORDED_WIDTH, lambda: models)
