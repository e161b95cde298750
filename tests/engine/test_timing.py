import pytest

from ddtree import DDTreeError
from ddtree.builders import TreeSpec
from ddtree.drafters import load_drafter
from ddtree.engine.timing import round_seconds
from ddtree.target import load_target
from tests.tiny import save_drafter


@pytest.mark.parametrize("texts", [(), ([5, 6, 7], list(range(10, 60)))])
def test_each_builder_is_timed_at_its_size_batch_and_context(checkpoint, tmp_path, monkeypatch, texts):
    target = load_target(checkpoint("qwen3_5")[0], "cpu")
    drafter, verify, clock = load_drafter(save_drafter(tmp_path), target), target.verify, [0]

    def charged(tree, cache, context, *rest):
        clock[0] += 1000 * tree.tokens.numel() + int(context[0])
        return verify(tree, cache, context, *rest)

    monkeypatch.setattr(target, "verify", charged)
    monkeypatch.setattr("ddtree.engine.timing.perf_counter", lambda: clock[0])
    builders = [TreeSpec("ddtree", 9).builder(4), None, TreeSpec("chain", 3).builder(4)]
    found = round_seconds(target, drafter, builders, 2, 40, texts=texts, repeats=2)
    assert found == [[20036, 20033], [2036, 2033], [8036, 8033]]
    with pytest.raises(DDTreeError, match="context must be from 1 to 1023"):
        round_seconds(target, drafter, builders, context=1024)
