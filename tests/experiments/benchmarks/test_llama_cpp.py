"""The speed benchmark's llama.cpp peer."""

import json
import shutil
import sys

import psutil
import pytest
import torch
import transformers

from ddtree import DDTreeError
from ddtree.experiments.benchmarks.speed.peers import fits_gguf, llama_cpp, write_gguf
from ddtree.target import load_target
from tests.tiny import VOCAB

gguf = pytest.importorskip("gguf")

PROMPTS = [[5, 6, 7, 8], [40, 9], [5, 6, 7, 30, 31, 32]]
# Answers as llama-server does: 503 while it loads, then the prompt backwards. Its output is the log.
STAND_IN = """
import json, os, sys
from http.server import BaseHTTPRequestHandler, HTTPServer

options, health = dict(zip(sys.argv[1::2], sys.argv[2::2])), [503, 200]
print(json.dumps(options | {"pid": os.getpid()}), flush=True)

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response_only(health.pop(0) if self.path == "/health" else 404)
        self.end_headers()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        print(json.dumps(body), flush=True)
        self.send_response_only(200 if self.path == "/completion" and not health else 503)
        self.end_headers()
        self.wfile.write(json.dumps({"tokens": body["prompt"][::-1][: body["n_predict"]]}).encode())

HTTPServer((options["--host"], int(options["--port"])), Handler).serve_forever()
"""


def program(folder, source):
    file = folder / "llama-server"
    file.write_text(f"#!{sys.executable}\n{source}")
    file.chmod(0o755)
    return str(file)


@pytest.fixture(scope="module")
def exported(checkpoint, tmp_path_factory):
    """A tiny Llama with a BPE tokenizer: its GGUF file, and the transformers model."""
    source, model = checkpoint("llama")
    folder = shutil.copytree(source, tmp_path_factory.mktemp("gguf") / "target")
    tokens = [*map(chr, range(33, 33 + VOCAB - 2)), "ab", "<|endoftext|>"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[("a", "b")]).save_pretrained(folder)
    target = load_target(folder, "cpu")
    assert fits_gguf(folder, target) and not fits_gguf(source, target)
    write_gguf(folder, target, folder / "model.gguf")
    return folder / "model.gguf", model


def test_the_peer_waits_for_its_server_asks_for_uncached_greedy_tokens_and_stops_it(tmp_path):
    with llama_cpp(program(tmp_path, STAND_IN), tmp_path / "model.gguf", 50, 3) as generate:
        assert generate([5, 6, 7, 8]) == [8, 7, 6]
    options, body = map(json.loads, (tmp_path / "model.log").read_text().splitlines())
    assert (options["--host"], options["-c"], options["-t"]) == (
        "127.0.0.1",
        "50",
        str(torch.get_num_threads()),
    )
    assert (body["samplers"], body["top_k"], body["cache_prompt"]) == (["top_k"], 1, False)
    assert not psutil.pid_exists(options["pid"])


@pytest.mark.parametrize("source", ["exit(1)", "import time; time.sleep(60)"], ids=["dies", "hangs"])
def test_a_server_that_does_not_start_is_reported(tmp_path, monkeypatch, source):
    monkeypatch.setattr("ddtree.experiments.benchmarks.speed.peers.START_SECONDS", 0.3)
    server = llama_cpp(program(tmp_path, source), tmp_path / "model.gguf", 50, 3)
    with pytest.raises(DDTreeError, match=r"the server (ended|was not ready).*; see .*model\.log"), server:
        pass


def test_the_export_holds_the_weights_with_rotary_pairs_side_by_side(exported):
    file, model = exported
    tensors = {tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader(file).tensors}
    assert len(tensors) == len(model.state_dict())
    attention = model.model.layers[1].self_attn
    assert torch.equal(tensors["blk.1.attn_v.weight"], attention.v_proj.weight)
    assert torch.equal(tensors["blk.1.attn_q.weight"][16:20], attention.q_proj.weight[[16, 24, 17, 25]])
    assert torch.equal(tensors["blk.1.attn_k.weight"][:4], attention.k_proj.weight[[0, 8, 1, 9]])


@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp's llama-server on the path")
def test_the_real_server_gives_transformers_tokens(exported):
    file, model = exported
    with llama_cpp("llama-server", file, 64, 12) as generate:
        for prompt in PROMPTS:
            expected = model.generate(torch.tensor([prompt]), max_new_tokens=12)[0, len(prompt) :]
            assert generate(prompt) == expected.tolist()
