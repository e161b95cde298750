"""From a builder with a parameter to a paper's figure and table. Give it a finished sweep's folder."""

import sys
from functools import partial
from pathlib import Path

from entropy_tree import Entropy

import ddtree

folder = Path(sys.argv[1])
recording = ddtree.load_recording(folder)
mine = {f"Entropy {distrust}": partial(Entropy, distrust=distrust) for distrust in (0.2, 1.0)}
trees = {"ddtree": "ddtree", "chain": "chain", "adaptive": "adaptive", **mine}

table = ddtree.compare(recording, trees, budgets=[7, 15])  # Gains are over the first tree.
print(table[["tree", "budget", "source", "accept_length", "gain", "gain_low", "gain_high"]].to_string())
(folder / "my_table.tex").write_text(ddtree.to_latex(table))

results = {label: ddtree.replay(recording, tree, budget=15) for label, tree in trees.items()}
ddtree.plot_depth(results, depths=range(1, 11), width="column").savefig(folder / "my_figure.pdf")

print("Verdict:", ddtree.diagnose(recording, Entropy, budget=15).verdict.headline)
