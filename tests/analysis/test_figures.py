import json
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from matplotlib.backends.backend_pdf import RendererPdf
from matplotlib.figure import Figure

from ddtree import DDTreeError, compare, plot_depth, replay, to_latex
from ddtree.analysis.report.style import TREE_LOOKS
from ddtree.experiments.harness.studies import reports
from tests.analysis.constructed import constructed
from tests.analysis.test_text import TABLE
from tests.cli import run

STORED = Path(__file__).parents[2] / "paper_figures"


def figures(name):
    report = reports()[Path(name).name](json.loads((STORED / name).read_text()))
    return {chapter.name: chapter.figure for chapter in report.chapters if chapter.figure}


@pytest.mark.parametrize("name", ["smollm2_135m/sweep.json", "adaptive_135m/ablation.json"])
def test_each_tree_has_one_look_in_every_figure(name):
    seen = set()
    for key, figure in figures(name).items():
        for line in (line for panel in figure.axes for line in panel.lines):
            if (tree := re.split("[,:]", line.get_label())[0]) in TREE_LOOKS:
                assert (line.get_color(), line.get_marker()) == TREE_LOOKS[tree]
                seen.add((key, tree))
    assert {tree for key, tree in seen if key.endswith("vs_depth")} == {"chain", "ddtree", "adaptive"}


def test_a_sweep_is_drawn_at_each_width_and_block_size_and_at_its_own_budgets():
    drawn = figures("smollm2_135m/sweep.json")
    points = json.loads((STORED / "smollm2_135m/sweep.json").read_text())["points"]
    for axis in ("width", "block_size"):
        panels = drawn[f"depth_by_{axis}"].axes
        assert len(panels) == 2 * len({point[axis] for point in points})
        assert len({panel.get_xlim() for panel in panels}) == 1
        held = {"tree": "ddtree", "budget": 15} | ({"block_size": 16} if axis == "width" else {"width": None})
        shares = [point["survival"][:3] for point in points if held.items() <= point.items()]
        assert [list(panel.lines[1].get_ydata()[:3]) for panel in panels[::2]] == shares
    budgets = sorted({point["budget"] for point in points})
    for line in drawn["budget"].axes[0].lines:
        assert list(line.get_xdata()) == budgets and list(line.get_ydata()) == sorted(line.get_ydata())


@pytest.fixture(scope="module")
def results():
    traces = [constructed(lambda *_: 0.7, 0.7, seed, length=100) for seed in range(4)]
    return {f"mine {budget}": replay(traces, "ddtree", budget) for budget in range(3, 15)}


def test_any_number_of_curves_differ_in_grey_on_shared_depths_with_the_marks(results):
    reach, given = plot_depth(results, cliff=4).axes
    assert len({line.get_marker() for line in reach.lines[:12]}) == 12 and not reach.collections
    assert reach.get_xlim() == given.get_xlim()
    marks = [(line.get_label(), line.get_xdata()[0]) for line in given.lines[12:]]
    assert marks == [("the cliff", 3.5), ("the block's end", 15.5)]
    result = results["mine 3"]
    assert list(reach.lines[0].get_ydata()) == pytest.approx(result.survival, abs=1e-4)
    assert given.lines[0].get_ydata()[1] == pytest.approx(result.survival[1] / result.survival[0], abs=1e-4)


def test_the_plot_takes_axes_panels_depths_and_bands(results):
    figure = Figure()
    panel = figure.add_subplot()
    assert plot_depth(results, axes=panel, panels="given", depths=range(2, 4), bands=True) is figure
    assert len(panel.collections) == 12 and "given" in panel.get_ylabel() and panel.get_legend()
    assert [round(end) for end in np.add(panel.get_xlim(), (0, -0.5))] == [2, 3]
    assert len(plot_depth(results, panels=["reach"]).axes) == 1
    for options in ({"panels": "left"}, {"axes": panel, "panels": ["reach", "given"]}, {"width": "wide"}):
        with pytest.raises(DDTreeError):
            plot_depth(results, **options)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs the program pdflatex")
def test_tables_compile_in_latex(tmp_path):
    traces = [
        replace(constructed(lambda *_: 0.7, 0.7, seed, length=30), source="a_%"[seed % 3])
        for seed in range(7)
    ]
    table = to_latex(compare(traces, {"[a]": "chain", "*b^<$": "ddtree"}, [3, 7]))
    tables = table + TABLE.latex() + (STORED / "smollm2_135m/tables/main.tex").read_text()
    page = rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{tables}\end{{document}}"
    (tmp_path / "page.tex").write_text(page)
    done = subprocess.run(
        ["pdflatex", "-interaction=batchmode", "page.tex"], cwd=tmp_path, capture_output=True
    )
    assert done.returncode == 0, (tmp_path / "page.log").read_text()[-1500:]


def test_a_figure_is_drawn_for_a_column_in_truetype_with_no_title(tmp_path, monkeypatch):
    (tmp_path / "run").mkdir()
    file = Path(shutil.copy(STORED.parent / "tests/release/v0.2.0/run/summary.json", tmp_path / "run"))
    texts = set()
    redraw = "+experiment=paper_figures", f"paper.folder={tmp_path}", f"hydra.run.dir={tmp_path / 'log'}"
    original = RendererPdf.draw_text
    monkeypatch.setattr(
        RendererPdf, "draw_text", lambda *args, **kwargs: texts.add(args[4]) or original(*args, **kwargs)
    )
    assert run(*redraw, "paper.width=column", "paper.titles=false") == 0
    pdf = (tmp_path / "run/acceptance_vs_depth.pdf").read_bytes()
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf
    assert float(re.search(rb"/MediaBox \[ 0 0 (\S+)", pdf)[1]) == 3.25 * 72
    assert "depth" in texts and not any("prompts" in text for text in texts)

    file.write_text(file.read_text().replace('"survival"', '"lost"'))
    assert f"{file} is damaged (arms.plain.survival" in run(*redraw)
