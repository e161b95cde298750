import json
import shlex

import pytest

from ddtree import DDTreeError
from ddtree.analysis.recommendation import flag, recommend
from ddtree.builders import make_builder
from ddtree.drafters import load_drafter
from ddtree.engine.cost import round_seconds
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
    monkeypatch.setattr("ddtree.engine.cost.perf_counter", lambda: clock[0])
    builders = [make_builder("ddtree", 4, 9, None), None, make_builder("chain", 4, 3, None)]
    found = round_seconds(target, drafter, builders, 2, 40, texts=texts, repeats=2)
    assert found == [[20036, 20033], [2036, 2033], [8036, 8033]]
    with pytest.raises(DDTreeError, match="context must be from 1 to 1023"):
        round_seconds(target, drafter, builders, context=1024)


def test_the_answer_moves_from_a_tree_to_the_chain_to_plain_decoding_as_load_grows():
    shapes = [("plain", 0, None), ("chain", 7, 8), ("ddtree", 16, 8), ("ddtree", 64, 8)]
    times = {1: [10, 11, 12, 20], 8: [10, 15, 25, 80], 32: [10, 40, 80, 300]}
    costs = [
        dict(concurrency=load, context=99, tree=tree, nodes=nodes, block_size=block, ms={"value": ms})
        for load, row in times.items()
        for (tree, nodes, block), ms in zip(shapes, row, strict=True)
    ]
    points = [
        dict(tree=tree, budget=budget, width=width, block_size=8, nodes=nodes, accept_length=length)
        for tree, budget, width, nodes, length in [
            ("chain", 16, None, 7, 3.0),
            ("ddtree", 16, 2, 16, 3.5),
            ("ddtree", 16, 4, 16, 4.2),
            ("ddtree", 64, 4, 64, 5.0),
        ]
    ]
    tree, chain, plain = recommend(points, costs, "it's/a drafter")
    assert (tree["tokens_per_s"], tree["speed_up"]) == pytest.approx((350, 3.5))
    name, value = shlex.split(flag(tree))
    assert name == "--speculative-config"
    assert json.loads(value) == {
        "method": "ddtree",
        "model": "it's/a drafter",
        "num_speculative_tokens": 16,
        "speculator_options": {"tree": "ddtree", "width": 4, "block_size": 8},
    }
    assert (chain["tree"], chain["speculative_config"]["num_speculative_tokens"]) == ("chain", 7)
    assert chain["tokens_per_s"] == pytest.approx(1600)
    assert plain["speculative_config"] is None and flag(plain).startswith("no speculation")
    assert "tree.budget=16 tree.width=4" in flag(recommend(points, costs, None)[0])

    assert "my.head" not in flag(recommend(points, costs, "d", "my.head")[0])
    for row in (*points, *costs):
        row["tree"] = row["tree"].replace("ddtree", "adaptive")
    assert '"head": "my.head"' in flag(recommend(points, costs, "d", "my.head")[0])
