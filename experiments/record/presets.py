"""The check before the download, with the nearest preset that would run."""

from pathlib import Path

from omegaconf import OmegaConf

from ddtree.engine.preflight import TooLarge, check_pair
from ddtree.errors import Misfit
from ddtree.experiments.harness.settings import Settings
from ddtree.space import memory
from ddtree.target.load import resolve_device, resolve_dtype

from .vllm_backend import check_vllm_models

PRESETS = Path(__file__).parents[2] / "conf" / "experiment"
# Billions of parameters, target and drafter together, rounded up. Largest first, and first among equals.
SIZES = {
    "qwen3_coder_next": 80.5,
    "qwen36_35b_a3b": 35.1,
    "qwen36_35b_dspark": 35.8,
    "gemma4_31b": 32.3,
    "qwen36_27b": 28.7,
    "qwen36_27b_fp8": 28.7,
    "qwen35_27b_awq": 29.1,
    "qwen38_27b": 28.9,
    "gpt_oss_20b": 21.8,
    "qwen3_8b": 9.3,
    "qwen35_2b": 2.5,
    "smollm2_360m": 0.5,
}
HEADROOM = 1.1  # for caches and activations
IN_VLLM = (
    "For the main job, sweep, fit and ablation, target.backend=vllm keeps quantised weights as they are, "
    "and target.vllm.tensor_parallel_size=N shares them among N GPUs"
)


def check_models(settings: Settings) -> str:
    """Refuse a pair that can't run here, from its configs alone. Returns a line on memory."""
    target = settings.target
    if target.backend == "vllm":
        return check_vllm_models(settings)
    try:
        return check_pair(
            target.checkpoint,
            settings.drafter.checkpoint,
            target.device,
            target.dtype,
            settings.batch_size,
            settings.sampling.max_tokens,
        )
    except TooLarge as error:
        raise TooLarge(f"{error}. {IN_VLLM}. {_nearest(settings)}") from None
    except Misfit as error:
        raise Misfit(f"{error}. {_nearest(settings)}") from None


def _nearest(settings: Settings) -> str:
    """One for the same target if it fits, else the largest that does."""
    target = settings.target
    device = resolve_device(target.device)
    room = memory(device) / resolve_dtype(target.dtype, device).itemsize / 1e9
    fitting = [name for name, size in SIZES.items() if size * HEADROOM < room]
    if not fitting:
        return "No preset fits here; the default pair, with no +experiment, is the smallest"
    same = [name for name in fitting if OmegaConf.load(PRESETS / f"{name}.yaml").target.path == target.path]
    return f"The nearest preset that would run is +experiment={(same or fitting)[0]}"
