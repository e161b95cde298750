import json

from tests.cli import run


def test_the_served_tree_is_estimated_exactly_and_its_replay_is_the_main_jobs(pair, tmp_path):
    trees = ["check.trees=[chain,ddtree]", "check.budgets=[3]", "check.served=[{name:ddtree,budget:3}]"]
    assert run("+experiment=estimate_check", *pair, *trees, "hydra.run.dir=check") == 0
    assert run(*pair, "tree=ddtree", "tree.budget=3", "baselines=[]", "hydra.run.dir=live") == 0
    chain, served = json.loads((tmp_path / "check/estimate_check.json").read_text())["rows"]
    live = json.loads((tmp_path / "live/summary.json").read_text())["arms"]["ddtree"]
    assert (served["exact"], served["by_served"]) == (live["accept_length"], {"ddtree 3": 0})
    assert chain["setting"] == "chain 3"
