import csv
import json
import runpy
import sys
from pathlib import Path

import ddtree
from ddtree.builders import TreeSpec
from tests.cli import read_jsonl, run, write_jsonl
from tests.experiments.data.common import load
from tests.tiny import drafter_config, save_drafter, save_target

EXAMPLES = Path(__file__).parents[2] / "examples"
PROMPTS = [[3, 4, 5], [5], [7, 3, 3]]
TREE = "entropy_tree.Entropy"


def test_the_example_gives_the_same_rounds_live_in_a_sweep_and_in_replay(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ddtree.analysis.report.Report.write", lambda *_: None)  # Figures take most of a run.
    save_target(tmp_path / "target", "llama", vocab_size=8)
    save_drafter(tmp_path / "drafter", drafter_config(vocab_size=8))
    write_jsonl(tmp_path / "p.jsonl", [{"prompt_token_ids": ids} for ids in PROMPTS])
    job = ["target.path=./target", "drafter.path=./drafter", "data.path=p.jsonl", "target.device=cpu"]
    job += ["sampling.max_tokens=24", "sampling.temperature=1.5", "sampling.ignore_eos=true"]
    job += [
        f"sweep.trees=[{TREE},adaptive]",
        "sweep.budgets=[30]",
        "sweep.widths=[null]",
        "sweep.block_sizes=[null]",
    ]
    job += [f"tree.name={TREE}", "tree.budget=30", "cost.concurrency=[]", "sweep.report=false"]
    assert run("+experiment=sweep", *job, "hydra.run.dir=out") == 0
    swept, _ = csv.DictReader(Path("out/sweep.csv").read_text().splitlines())

    engine = ddtree.Engine.from_pretrained("./target", "./drafter", TREE, 30, device="cpu")
    live = engine.generate(PROMPTS, ddtree.SamplingParams(24, 1.5, seed=0, ignore_eos=True))
    recording = ddtree.load_recording("out")
    replayed = ddtree.replay(recording, TREE, 30)
    assert replayed.accept_lengths == [output.accept_lengths for output in live]
    assert int(swept["rounds"]) == replayed.rounds < 72
    # The entropy decides some of these trees.
    trusting = ddtree.replay(recording, TreeSpec(TREE, 30, options={"distrust": 0}))
    assert trusting.accept_lengths != replayed.accept_lengths

    monkeypatch.setattr(sys, "argv", ["compare_trees.py", "out"])
    runpy.run_path(str(EXAMPLES / "compare_trees.py"))
    assert "Entropy 1.0" in capsys.readouterr().out
    pdf = Path("out/my_figure.pdf").read_bytes()
    assert b"/MediaBox [ 0 0 234 " in pdf and b"/Type3" not in pdf
    assert (
        f"Entropy 0.2 & 15 & {ddtree.replay(recording, TREE, 15).accept_length:.2f} &"
        in Path("out/my_table.tex").read_text()
    )

    # A multirun sweeps the parameter, and the legend names it.
    job = [each for each in job if not each.startswith("sweep.trees")] + [f"sweep.trees=[{TREE}]"]
    assert run("+experiment=sweep", *job, "tree.options.distrust=0.2,0", "hydra.sweep.dir=both", "-m") == 0
    runs = json.loads(Path("both/compare_runs.json").read_text())["runs"]
    assert [each["trees"][0]["acceptance"]["rounds"] for each in runs] == [replayed.rounds, trusting.rounds]
    assert runs[1]["settings"] == {"tree.options.distrust": "0"}
    assert run(*job[:7], *job[10:12], "tree.options.distrust=0", "baselines=[]", "hydra.run.dir=live") == 0
    assert [
        row["accept_lengths"] for row in read_jsonl(Path("live/generations.jsonl"))
    ] == trusting.accept_lengths
    assert "unexpected keyword argument 'doubt'" in run("+experiment=sweep", *job, "tree.options.doubt=1")
    assert "ddtree takes none" in run("tree=ddtree", "tree.options.doubt=1")


def test_a_model_writes_prompts_that_a_run_reads(tmp_path):
    save_target(tmp_path / "target", "llama", vocab_size=8)
    write_prompts = runpy.run_path(str(EXAMPLES / "write_prompts.py"))["write_prompts"]
    write_prompts(str(tmp_path / "target"), tmp_path / "own.jsonl", 30)
    prompts = [example.prompt for example in load(tmp_path / "own.jsonl")]
    assert 1 < len(set(map(str, prompts))) == len(prompts) < 30
