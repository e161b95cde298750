import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge, generate_latest

from ddtree.analysis.prices import H200
from ddtree.experiments.server_depth.metrics import by_model, parse
from ddtree.serving import series
from tests.analysis.real_curves import WORKING
from tests.cli import run


@pytest.fixture
def no_files(monkeypatch):
    """Figures take most of a run's time."""
    monkeypatch.setattr("ddtree.analysis.report.Report.write", lambda *_: None)


@pytest.fixture(autouse=True)
def short_forecasts(monkeypatch):
    monkeypatch.setattr("ddtree.analysis.forecast.TEXTS", 1)


def metrics(*engines, verified=()):
    """A page as vLLM writes it. Each engine is its rounds, then how many accepted each position."""
    registry, labels = CollectorRegistry(), ["model_name", "engine"]
    rounds = Counter("vllm:spec_decode_num_drafts", "", labels, registry=registry)
    by_place = Counter(
        "vllm:spec_decode_num_accepted_tokens_per_pos", "", [*labels, "position"], registry=registry
    )
    drafted = Counter(
        "vllm:spec_decode_num_verified_tokens_per_pos", "", [*labels, "position"], registry=registry
    )
    for position, count in enumerate(verified):
        drafted.labels("m", 0, position).inc(count)
    for engine, (count, *accepted) in enumerate(engines):
        rounds.labels("m", engine).inc(count)
        for position, hits in enumerate(accepted):
            by_place.labels("m", engine, position).inc(hits)
    return generate_latest(registry)


def depth(folder, *more):
    return run("+experiment=server_depth", f"hydra.run.dir={folder}", *more)


def test_a_window_of_a_running_server_is_drawn(tmp_path):
    pages = [metrics([9, 9, 9, 9, 0, 0], [0] * 6), metrics([69, 59, 39, 9, 0, 0], [40, 30, 10, 0, 0, 0])]

    class Server(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/metrics" else 404)
            self.end_headers()
            self.wfile.write(pages.pop(0))

    with HTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"server.metrics=http://127.0.0.1:{server.server_port}/v1"
        status = depth(tmp_path, address, "server.seconds=0.01")
        server.shutdown()
    assert status == 0
    arm = json.loads((tmp_path / "server.json").read_text())["arms"]["m"]
    assert arm == {"rounds": 100, "accept_length": pytest.approx(2.2), "survival": [0.8, 0.4, 0.0]}
    assert (tmp_path / "acceptance_vs_depth.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("page", "cause"),
    [
        (None, "can't read metrics"),
        (b"<html>", "started with --speculative-config"),
        (metrics([0, 0]), "no speculative round"),
        (metrics([1, 1]).replace(b"position", b"place"), "malformed"),
    ],
    ids=["missing", "not metrics", "idle", "malformed"],
)
def test_unusable_metrics_are_refused(tmp_path, page, cause):
    if page:
        (tmp_path / "saved").write_bytes(page)
    assert cause in depth(tmp_path, f"server.metrics={tmp_path / 'saved'}")


def chain(rounds, rates):
    return [rounds, *np.rint(rounds * np.cumprod(rates))]


@pytest.mark.parametrize(
    ("page", "more", "headline"),
    [
        (metrics(chain(4000, [0.85] * 6 + [0.55] * 9)), [], "drafter cliff at depth 7"),
        (metrics(chain(4000, [0.85] * 15)), [], "no cliff down to depth 15"),
        (metrics(chain(4000, [0.07] * 15)), [], "weak drafter"),
        (metrics(chain(20, [0.85] * 15)), [], "too few rounds"),
        (metrics(chain(4000, [0.9, 0.6, 0.5] + [0] * 60)), [], "not judged"),
        (metrics(chain(4000, [0.9, 0.6, 0.5])), ["server.tree=true"], "not judged"),
        # Half of the drafts end at depth 3, which is no fault of the drafter.
        (
            metrics(chain(4000, [0.8] * 3 + [0.4]), verified=[4000] * 3 + [2000]),
            [],
            "no cliff down to depth 3",
        ),
    ],
    ids=["step", "constant", "weak", "few", "large trees", "small trees", "short drafts"],
)
def test_the_verdict_is_what_the_counters_allow(
    tmp_path, capsys, page, more, headline, monkeypatch, no_files
):
    monkeypatch.setattr("ddtree.analysis.diagnosis.Verdict.trusts_the_curve", False)
    (tmp_path / "saved").write_bytes(page)
    assert depth(tmp_path, f"server.metrics={tmp_path / 'saved'}", *more) == 0
    assert f"Verdict: {headline}\n" in capsys.readouterr().out


def result_of(folder, *more):
    assert depth(folder, *more) == 0
    return json.loads((folder / "server.json").read_text())


def test_a_healthy_server_is_told_what_a_tree_gains_and_where(tmp_path, capsys, no_files):
    result = result_of(tmp_path, f"server.survival={WORKING['27B, MATH-500']}", "server.rounds=60000")
    verdict, forecast = result["verdicts"]["server"], result["forecasts"]["server"]
    assert verdict["name"] == "no cliff" and "from 6.38 to 8." in verdict["next_step"]
    assert "pays with 1, 2, 4" in verdict["next_step"]
    for row in [forecast["accept_gain"]["63"], *forecast["speed"]]:
        assert row["low"] <= row["value"] <= row["high"] <= 1.25 * row["low"]
    speeds = {(row["requests"], row["context"]): row["value"] for row in forecast["speed"]}
    assert speeds[1, 1024] > speeds[1, 131072] > 1 and speeds[1, 1024] > speeds[16, 1024]
    assert "Priced with an H200's steps" in " ".join(capsys.readouterr().out.split())


def test_with_dear_rows_the_advice_is_to_keep_the_chain(tmp_path, capsys, no_files):
    rows = ["concurrency,context,tree,nodes,ms", "1,99,plain,0,10", "1,99,chain,3,11", "1,99,ddtree,3,15"]
    (tmp_path / "mine.csv").write_text("\n".join(rows))
    result = result_of(
        tmp_path, "server.histogram=[200,200,100,500]", f"server.costs={tmp_path / 'mine.csv'}"
    )
    assert result["arms"]["server"]["survival"] == [0.8, 0.6, 0.5]
    assert result["verdicts"]["server"]["next_step"].startswith("Keep the chain")
    assert result["forecasts"]["server"]["speed"][0]["value"] == pytest.approx(11 / 15, abs=0.03)
    assert "mine.csv" in capsys.readouterr().out


def window(rounds, reached, verified=None):
    """A line as vLLM logs it."""
    drafted = rounds * len(reached)
    return (
        f"(APIServer pid=7) INFO 01-02 [metrics.py:134] SpecDecoding metrics: Mean acceptance length: 2.00, "
        f"Accepted: {sum(reached)} tokens, Drafted: {drafted} tokens, "
        f"Verified: {verified or drafted} tokens, "
        f"Per-position acceptance rate: {', '.join(f'{count / rounds:.3f}' for count in reached)}, "
        "Avg Draft acceptance rate: 50.0%"
    )


START = "INFO Initializing a V1 LLM engine (v0.36.0) with config: seed=0, served_model_name=org/m, x=1"


def test_a_log_counts_its_last_start_with_each_window_at_its_weight(tmp_path, no_files):
    lines = [START, window(900, [9] * 5), START, window(30, [0, 0, 0]), "\xff", window(270, [240, 180, 150])]
    (tmp_path / "log").write_bytes("\n".join(lines).encode("latin-1"))
    result = result_of(tmp_path, f"server.metrics={tmp_path / 'log'}")
    assert result["arms"]["org/m"] == {"rounds": 300, "accept_length": 2.9, "survival": [0.8, 0.6, 0.5]}
    assert result["forecasts"]["org/m"]["depth"] == 3


@pytest.mark.parametrize(
    "lines",
    [
        ["ddtree tree of 0 or 3 or 7 nodes, at most 7 deep", window(5000, [4500, 3900, 3300, 900, 0, 0, 0])],
        ["ddtree gave 3.52 tokens a round over the last", window(5000, [4500, 3900, 3300, 900, 0, 0, 0])],
        [window(5000, [4500, 3900, 3300, 900, 500, 300, 200], verified=20000)],
    ],
    ids=["trees", "the end of their log", "drafts that are cut short"],
)
def test_a_log_of_other_than_whole_chains_blames_no_drafter(tmp_path, lines, no_files):
    (tmp_path / "log").write_text("\n".join(lines))
    result = result_of(tmp_path, f"server.metrics={tmp_path / 'log'}")
    assert (result["verdicts"]["server"]["name"], result["forecasts"]) == ("not judged", {})


def test_a_line_that_ends_with_its_rates_keeps_the_last():
    line = window(1000, [800, 600, 500]).partition(", Avg")[0]
    assert by_model(parse([line]))["server"].reached == [800, 600, 500]


def test_the_few_digits_of_a_broken_drafters_rates_hide_neither_its_rounds_nor_its_fault(tmp_path, no_files):
    (tmp_path / "log").write_text(window(5000, [12, 0, 0]))
    result = result_of(tmp_path, f"server.metrics={tmp_path / 'log'}")
    assert result["arms"]["server"]["rounds"] == 5000
    assert result["verdicts"]["server"]["name"] == "suspected misconfiguration"


def test_a_forecast_from_part_of_the_curve_says_so(tmp_path, no_files):
    (tmp_path / "saved").write_bytes(metrics(chain(4000, [0.8] * 3 + [0.4]), verified=[4000] * 3 + [2000]))
    result = result_of(tmp_path, f"server.metrics={tmp_path / 'saved'}")
    assert result["forecasts"]["m"]["depth"] == 3
    assert "cut short after depth 3" in result["verdicts"]["m"]["evidence"][-1]


def plugin_page(rounds, accepted, chain_accepted, steps=None):
    registry = CollectorRegistry()
    values = {
        series.ROUNDS: {(): rounds},
        series.ACCEPTED: {(depth,): count for depth, count in enumerate(accepted, 1)},
        series.CHAIN_ACCEPTED: {(depth,): count for depth, count in enumerate(chain_accepted, 1)},
        series.STEPS: steps or {(0,): 5, (15,): rounds // 2},
        series.FALLBACKS: {("grammar",): 3},
        series.INFO: {("ddtree", 15, "none", "triton"): 1},
    }
    for each, counts in values.items():
        kind = Gauge if each is series.INFO else Counter
        metric = kind(each.name, each.meaning, series.ENGINE_LABELS + each.labels, registry=registry)
        for labels, count in counts.items():
            metric.labels("m", 0, *labels).inc(count)
    return metrics([rounds, *accepted]) + generate_latest(registry)


def test_a_server_of_small_trees_is_judged_by_its_chain_and_shows_its_gain(tmp_path, capsys, no_files):
    trees, first_choices = chain(4000, [0.95] * 4 + [0.4] * 11), chain(4000, [0.75] * 15)
    (tmp_path / "saved").write_bytes(plugin_page(4000, trees[1:], first_choices[1:]))
    result = result_of(tmp_path, f"server.metrics={tmp_path / 'saved'}")
    proof, gain = result["proofs"]["m"], sum(trees) / sum(first_choices)
    assert result["verdicts"]["m"]["name"] == "no cliff" and result["trees"] == ["m"]
    assert (proof["accept_gain"], proof["steps"]) == (pytest.approx(gain), {"0": 5, "15": 2000})
    assert proof["requests"] == 2 and 0.95 < proof["speed"] / (gain * 19.2 / 19.9) <= 1
    shown = capsys.readouterr().out
    assert "3 for grammar" in shown and "kernels triton" in shown


def test_a_quiet_nights_large_trees_are_not_priced_at_the_days_load(tmp_path, no_files):
    def speed(name, rounds, accepted, steps):
        (tmp_path / name).write_bytes(plugin_page(rounds, accepted, chain(rounds, [0.75] * 15)[1:], steps))
        return result_of(tmp_path / f"of {name}", f"server.metrics={tmp_path / name}")["proofs"]["m"]["speed"]

    night, day = np.array(chain(500, [0.83] * 15)[1:]), np.array(chain(32000, [0.8] * 3 + [0] * 12)[1:])
    apart = speed("day", 32000, day, {(3,): 500}), speed("night", 500, night, {(63,): 500})
    assert apart[0] < speed("both", 32500, night + day, {(3,): 500, (63,): 500}) < apart[1]
    # By day, the chain to beat shares its rows as the forecast's does.
    fixed = (1 + 0.75 + 0.75**2 + 0.75**3) / H200.chains.at(3, 64)
    assert apart[0] < 0.98 * (1 + day.sum() / 32000) / H200.trees.at(3, 64) / fixed


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ([], "set server.metrics"),
        (["server.survival=[0.8,0.5]"], "go together"),
        (["server.survival=[0.7,0.8]", "server.rounds=9"], "can't rise"),
        (["server.survival=[80,50]", "server.rounds=9"], "server.survival"),
        (["server.histogram=[1,2]", "server.metrics=x"], "give one of"),
        (["server.histogram=[1,2]", "server.costs=/gone"], "must be a CSV file"),
    ],
)
def test_figures_that_make_no_curve_are_refused(tmp_path, more, cause):
    assert cause in depth(tmp_path, *more)


def test_the_dashboard_shows_every_series_and_no_other():
    panels = json.loads((Path(__file__).parents[2] / "examples" / "grafana.json").read_text())["panels"]
    queries = " ".join(target["expr"] for panel in panels for target in panel["targets"])
    assert set(re.findall(r"ddtree:\w+", queries)) == {each.name for each in series.SERIES}
