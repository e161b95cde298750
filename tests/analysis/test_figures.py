import json
import re
import shutil
from pathlib import Path

import pytest
from matplotlib.backends.backend_pdf import RendererPdf

from ddtree.analysis.report.style import TREE_LOOKS
from ddtree.experiments.harness.studies import reports
from tests.cli import run

STORED = Path(__file__).parents[2] / "paper_figures"


def figures(name):
    report = reports()[Path(name).name](json.loads((STORED / name).read_text()))
    return {section.name: section.figure for section in report.sections if section.figure}


@pytest.mark.parametrize("name", ["smollm2_135m/sweep.json", "adaptive_135m/ablation.json"])
def test_each_tree_has_one_look_and_depth_axes_end_with_the_data(name):
    seen = set()
    for key, figure in figures(name).items():
        for panel in figure.axes:
            for line in panel.lines:
                if (tree := line.get_label().partition(",")[0]) in TREE_LOOKS:
                    assert (line.get_color(), line.get_marker()) == TREE_LOOKS[tree]
                    seen.add((key, tree))
            if panel.get_xlabel().startswith("depth"):
                assert (
                    0
                    < panel.get_xlim()[1] - max(max(line.get_xdata(), default=0) for line in panel.lines)
                    < 1
                )
    assert {tree for key, tree in seen if key.endswith("vs_depth")} == {"chain", "ddtree", "adaptive"}


def test_a_figure_is_drawn_for_a_column_in_truetype_with_no_title(tmp_path, monkeypatch):
    (tmp_path / "run").mkdir()
    file = Path(shutil.copy(STORED / "default_run/summary.json", tmp_path / "run"))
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
    assert "depth" in texts and not any("SmolLM2" in text or "Rounds that" in text for text in texts)

    file.write_text(file.read_text().replace('"survival"', '"lost"'))
    assert f"{file} is damaged (arms.plain.survival" in run(*redraw)
