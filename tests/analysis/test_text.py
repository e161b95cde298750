import csv
import html
import io
import re

import matplotlib
import networkx as nx
import torch

from ddtree.analysis.report import Chapter, Report, Table
from ddtree.analysis.report.tree import round_tree
from ddtree.analysis.sweep.example import ExampleNode, ExampleRound
from ddtree.tree import Tree

AWKWARD = ["<script>x", "$a_$", r"\$\frac", "${x}", "=1+1", "a|b&%#", "[1]*", "*a", "{{ 7*7 }}"]
TABLE = Table([{"text": text, "share": {"value": 0.5, "low": 0.25, "high": 1}} for text in AWKWARD])


def test_text_stays_text_in_tables():
    rows = list(csv.DictReader(io.StringIO(TABLE.csv())))
    assert [row["text"] for row in rows] == [text.replace("=", "'=") for text in AWKWARD]
    assert rows[0] == {"text": AWKWARD[0], "share": "0.5", "share low": "0.25", "share high": "1"}
    assert Table([{"=A1": -1}]).csv() == "'=A1\n-1\n"

    cells = [re.split(r"(?<!\\)\|", line)[1].strip() for line in TABLE.markdown().splitlines()[2:]]
    assert [re.sub(r"\\(.)", r"\1", cell) for cell in cells] == AWKWARD
    assert not re.search(r"[<$*\[]", re.sub(r"\\.", "", "".join(cells)))

    latex = TABLE.latex()
    for escaped in (r"\$a\_\$", r"\textbackslash{}frac", r"\$\{x\}", r"a\textbar{}b\&\%\#", "{}[1]", "{}*a"):
        assert escaped in latex
    assert r"0.50 & {\scriptsize [0.25, 1.00]}" in latex and r"{tabular}{lr@{\,}l}" in latex


def test_text_stays_text_in_the_page_and_its_figures(tmp_path):
    nodes = [ExampleNode(n, (n - 1) // 2, text, 0.5) for n, text in enumerate(AWKWARD)]
    figure = round_tree(ExampleRound(True, False, "", 7, nodes, [0, 2, 5], "\n你"))
    section = Chapter("s", AWKWARD[0], AWKWARD, figure, TABLE, AWKWARD)
    Report(AWKWARD[0], [section]).write(tmp_path)
    page = (tmp_path / "report.html").read_text()
    for tag in ("p", "pre"):
        assert [html.unescape(text) for text in re.findall(f"<{tag}>([^<]*)</{tag}>", page)] == AWKWARD
    assert "<script" not in page and re.findall(r'(?:src|href)="(.{5})', page) == ["data:"]

    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(drawn := io.StringIO(), format="svg")
    labels = {html.unescape(text) for text in re.findall(r">([^<]+)</text>", drawn.getvalue())}
    assert labels >= {text.replace(" ", "␣") for text in AWKWARD} | {r"\n\u4f60"}


def test_a_tree_becomes_a_graph_without_its_padding():
    rows = [[0] * 5, [7, 8, 9, 5, 0]], [[-1] * 5, [-1, 0, 0, 2, -1]], [[0] * 5, [0, 1, 1, 2, 0]]
    graph = Tree(*map(torch.tensor, rows), torch.zeros(2, 5), 2).to_networkx(1)
    assert nx.is_arborescence(graph) and set(graph.edges) == {(0, 1), (0, 2), (2, 3)}
    assert graph.nodes[3] == {"token": 5, "depth": 2, "score": 0.0}
