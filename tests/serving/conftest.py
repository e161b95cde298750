import logging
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


@pytest.fixture
def logged(monkeypatch):
    """The lines that the plugin logs in this process."""
    lines = []
    handle = logging.Logger.handle

    def watched(logger, record):  # vLLM takes a handler of ours off again when its first engine starts.
        if logger.name.startswith("vllm.ddtree"):
            lines.append(record.getMessage())
        handle(logger, record)

    monkeypatch.setattr(logging.Logger, "handle", watched)
    logging.getLogger("vllm.ddtree").setLevel(logging.INFO)
    return lines
