import pytest

from ddtree.target import load_target


@pytest.fixture(scope="session")
def target(checkpoint):
    return load_target(checkpoint("qwen3_5")[0], "cpu")
