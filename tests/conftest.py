import functools
import os
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so before any import of one
    torch.set_num_threads(1)  # tiny tensors gain nothing from threads


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """checkpoint(family, wrapped=False) gives a tiny target's folder and its transformers model."""

    @functools.cache
    def make(family, wrapped=False):
        from tests.tiny import save_target

        folder = tmp_path_factory.mktemp(family)
        return folder, save_target(folder, family, wrapped)

    return make


@pytest.fixture
def shared():
    """The folder of real configs and public prompt sets, which is not part of the repository."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs the real configs and prompt sets in ../shared")
    return folder
