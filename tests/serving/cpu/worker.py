"""vLLM's GPU worker without the steps that measure or warm up a GPU."""

from . import stand_ins  # isort: skip  first, since it replaces what other modules import

import json
import logging
import os
import sys
from contextlib import nullcontext

from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu.warmup import warmup_kernels
from vllm.v1.worker.worker_base import CompilationTimes

from ddtree.kernels import backend
from ddtree.serving.offline.worker import RecordingWorker
from ddtree.serving.runner import TreeWorker

from ..probe import Probe
from .graphs import Recorder

stand_ins.install()
backend.numba_kernels = lambda: backend.TORCH  # They read lengths on the host, which a replay can't do.


class OnHost:
    def init_device(self):
        self.device = self.device_config.device
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        set_random_seed(self.model_config.seed)
        self._init_workspace_and_model_runner()

    def _maybe_get_memory_pool_context(self, tag):
        return nullcontext()

    def determine_available_memory(self):
        return self.cache_config.kv_cache_memory_bytes

    def compile_or_warm_up_model(self):
        if not self.model_config.enforce_eager:
            if "skips_warm_up" not in self.vllm_config.additional_config:  # It takes a minute here.
                warmup_kernels(self.model_runner, self.execute_model, self.sample_tokens)
            with Recorder():
                self.model_runner.capture_model()
        return CompilationTimes(language_model=0.0, encoder=0.0)


class PlainWorker(OnHost, gpu_worker.Worker):
    pass


class HostRecordingWorker(RecordingWorker, PlainWorker):
    def determine_available_memory(self):
        self.model_runner.profile_run()
        return super().determine_available_memory()


class HostTreeWorker(TreeWorker, PlainWorker):
    """For a real vocabulary, all of which the probe would have the drafter rank."""


class ProbedWorker(HostTreeWorker):
    def load_model(self, **kwargs):
        super().load_model(**kwargs)
        self.probe = Probe(self.model_runner)
        # A test can't call into a server's worker.
        self.probe.expect(json.loads(os.environ.get("PROBE_TEXTS", "[]")))

    def determine_available_memory(self):
        self.model_runner.profile_run()
        return super().determine_available_memory()


class FailsInTiming(ProbedWorker):
    """With no graphs there is no warm-up, so the first step is a timed one."""

    def execute_model(self, *args):
        if self.rank == 1:
            # vLLM's handler may write to a stream that an earlier test captured.
            logging.getLogger("vllm.ddtree").addHandler(logging.StreamHandler(sys.__stderr__))
            raise MemoryError("on this rank alone")
        return super().execute_model(*args)
