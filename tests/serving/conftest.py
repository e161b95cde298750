import tempfile
from importlib.util import find_spec

import pytest

from tests.serving import cpu

if find_spec("vllm"):  # before any test imports it
    METADATA = tempfile.TemporaryDirectory()
    cpu.install(METADATA.name)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    from tests.serving.harness import Models

    return Models(tmp_path_factory.mktemp("models"))
