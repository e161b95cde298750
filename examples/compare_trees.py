"""Compare the tree in entropy_tree.py with the built-in ones, on a sweep's recording and with no model.

python -m ddtree.run +experiment=sweep hydra.run.dir=outputs/my_sweep
python examples/compare_trees.py outputs/my_sweep
"""

import argparse

import ddtree

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("sweep", help="the folder of a finished sweep")
parser.add_argument("--budget", type=int, default=15)
arguments = parser.parse_args()

recording = ddtree.load_recording(arguments.sweep)
baseline = ddtree.replay(recording, "ddtree", arguments.budget)
print(f"{'tree':<22}{'rounds':<8}{'accept length':<22}over ddtree")
for tree in ("chain", "ddtree", "adaptive", "entropy_tree.Entropy"):
    result = ddtree.replay(recording, tree, arguments.budget)
    print(f"{tree:<22}{result.rounds:<8}{result.accept_length_interval!s:<22}{result.gain_over(baseline)}")

verdict = ddtree.diagnose(recording, "entropy_tree.Entropy", arguments.budget).verdict
print(f"\nVerdict on entropy_tree.Entropy: {verdict.headline}", *verdict.evidence, sep="\n")
