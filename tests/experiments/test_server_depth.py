import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from prometheus_client import CollectorRegistry, Counter, generate_latest

from tests.cli import run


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
def test_the_verdict_is_what_the_counters_allow(tmp_path, capsys, page, more, headline, monkeypatch):
    monkeypatch.setattr("ddtree.analysis.report.Report.write", lambda *_: None)
    (tmp_path / "saved").write_bytes(page)
    assert depth(tmp_path, f"server.metrics={tmp_path / 'saved'}", *more) == 0
    assert f"Verdict: {headline}\n" in capsys.readouterr().out
