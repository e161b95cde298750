import functools
import gc
import os
from importlib.util import find_spec

import pytest
import torch

from tests.interpreter import speed_up

gc.set_threshold(100_000)  # Each full collection walks all of torch and transformers.

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so before any import of one
    torch.set_num_threads(1)  # tiny tensors gain nothing from threads
    if find_spec("triton"):
        speed_up()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """checkpoint(family, wrapped=False) gives a tiny target's folder and its transformers model."""

    @functools.cache
    def make(family, wrapped=False):
        from tests.tiny import save_target

        folder = tmp_path_factory.mktemp(family)
        return folder, save_target(folder, family, wrapped)

    return make
