"""`vllm serve` on loopback, driven by the `openai` client, with a target that has learnt one answer."""

import json
import re
import shutil
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlencode
from urllib.request import urlopen

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

import ddtree
from ddtree.analysis.replay import build_at
from ddtree.builders import TreeSpec
from ddtree.experiments.benchmarks.servers import VLLM, server, started
from ddtree.experiments.server_depth.metrics import ACCEPTED, parse
from ddtree.serving import series
from tests import tiny
from tests.serving.harness import BUDGET
from tests.serving.test_requests_grammars import save_tokenizer
from tests.serving.test_serve_bench import LIMITS, bench

openai = pytest.importorskip("openai")

CALL = ["<tool_call>", "\n<function=", "{name}", ">\n<parameter=", "{key}", ">\n", "{value}"]
CALL += ["\n</parameter>\n</function>\n", "</tool_call>"]
WORDS = [*CALL, "<think>", "</think>", "add", "city"]
CALLS = [("add", {"n": 7}), ("city", {"c": "X"})]
ANSWER = "<think>ok</think>" + "\n".join(
    "".join(CALL).format(name=name, key=key, value=value)
    for name, given in CALLS
    for key, value in given.items()
)
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": fields}}}
    for name, fields in (("add", {"n": {"type": "integer"}}), ("city", {"c": {"type": "string"}}))
]
QUESTION, DIGITS_PROMPT, DIGITS = "Go", "n</think>", 7


def memorise(model, text):
    optimizer = torch.optim.Adam(model.requires_grad_().parameters(), 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        model(text[None], labels=text[None]).loss.backward()
        optimizer.step()
    assert torch.equal(model.requires_grad_(False)(text[None]).logits[0, :-1].argmax(-1), text[1:])


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder, vocab = tmp_path_factory.mktemp("server"), 288
    model = tiny.save_target(folder / "target", "qwen3", vocab_size=vocab)
    tokenizer = save_tokenizer(folder / "target", WORDS)
    text = [*tokenizer.encode(f"{QUESTION}:{ANSWER}"), tiny.EOS]
    memorise(model, torch.tensor(text))
    model.save_pretrained(folder / "target")
    drafter = tiny.save_drafter(folder / "drafter", tiny.drafter_config(vocab_size=vocab))

    digits, number = torch.tensor(tokenizer.encode("0123456789")), tokenizer.encode(DIGITS_PROMPT)
    for _ in range(DIGITS):
        number.append(int(digits[model(torch.tensor([number])).logits[0, -1, digits].argmax()]))

    speculation = dict(method="ddtree", model=str(drafter), num_speculative_tokens=BUDGET)
    # `auto` would follow this machine's clock, and may choose trees too small to beat the chain.
    speculation["num_speculative_tokens_per_batch_size"] = [(1, 64, BUDGET)]
    speculation["speculator_options"] = dict(tree="ddtree", record=str(folder / "traffic"))
    command = [*VLLM, "serve", str(folder / "target"), "--served-model-name=tiny", *LIMITS]
    command += ["--attention-backend", "flash_attn", "--speculative-config", json.dumps(speculation)]
    command += ["--enable-auto-tool-choice", "--tool-call-parser=qwen3_coder", "--reasoning-parser=qwen3"]
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("VLLM_ENABLE_V1_MULTIPROCESSING")
        patch.setenv("PROBE_TEXTS", json.dumps([text, number]))
        with server(command, folder / "server.log", 900) as url:
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
            yield SimpleNamespace(**locals())


def complete(site, **keys):
    return site.client.completions.create(**dict(model="tiny", prompt=f"{QUESTION}:", temperature=0) | keys)


def chat(site, **keys):
    messages = [{"role": "user", "content": QUESTION}]
    return site.client.chat.completions.create(
        model="tiny", messages=messages, tools=TOOLS, temperature=0, **keys
    )


def test_concurrent_completions_streamed_and_not(site):
    with ThreadPoolExecutor() as pool:
        whole = pool.submit(complete, site, max_tokens=40, logprobs=1)
        chunks = [chunk.choices[0] for chunk in complete(site, max_tokens=40, logprobs=1, stream=True)]
    choice = whole.result().choices[0]
    assert choice.text == "".join(chunk.text for chunk in chunks) == ANSWER
    assert choice.finish_reason == chunks[-1].finish_reason == "stop"

    text, start = torch.tensor(site.text), len(QUESTION) + 1
    expected = site.model(text[None]).logits[0, :-1].log_softmax(-1).gather(1, text[1:, None])[start - 1 :, 0]
    streamed = [value for chunk in chunks for value in chunk.logprobs.token_logprobs]
    for values in (choice.logprobs.token_logprobs, streamed):
        assert values == pytest.approx(expected.tolist(), abs=1e-4)
    # Every third token is drafted in second place, so only a branch can reach depth 3.
    with urlopen(f"{site.url}/metrics") as page:
        assert parse(page.read().decode().splitlines(True))["tiny", ACCEPTED, "2"] > 0


def own_series(site):
    """The `ddtree:*` samples, by their name and the value of their first label."""
    with urlopen(f"{site.url}/metrics") as page:
        families = text_string_to_metric_families(page.read().decode())
    labels = {one.name: one.labels for one in series.SERIES}
    samples = (sample for family in families for sample in family.samples if sample.name in labels)
    return Counter({(s.name, *(s.labels[name] for name in labels[s.name][:1])): s.value for s in samples})


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return result


def test_the_series_agree_with_replay_of_the_servers_recording(site):
    before = own_series(site)
    complete(site, seed=25, max_tokens=40)  # The seed marks it in the recording.
    counted = own_series(site) - before
    (trace,) = wait_for(
        lambda: [one for one in ddtree.load_recording(site.folder / "traffic") if one.seed == 25]
    )

    depth = trace.lattice.tokens.shape[1]
    chains = build_at(trace, TreeSpec("chain", depth).builder(depth), trace.anchors).tokens[:, 1:]
    right = (chains == trace.future(trace.anchors, depth)).cumprod(1).sum(0).tolist()
    accepted = [int((trace.emitted > deep).sum()) for deep in range(1, depth + 1)]
    assert counted[series.ROUNDS.name,] == len(trace.anchors)
    assert [counted[series.CHAIN_ACCEPTED.name, str(deep + 1)] for deep in range(depth)] == right
    # The last round may have accepted tokens past the answer's end.
    served = [counted[series.ACCEPTED.name, str(deep + 1)] for deep in range(depth)]
    assert served == pytest.approx(accepted, abs=1) and sum(served) > sum(right) > 0
    assert sum(count for (name, *_), count in counted.items() if name == series.STEPS.name) >= len(
        trace.anchors
    )
    assert own_series(site)[series.INFO.name, "ddtree"] == 1


@pytest.mark.skipif(not shutil.which("prometheus"), reason="needs the program prometheus")
def test_each_query_of_the_dashboard_has_data_in_prometheus(site, tmp_path):
    scrape = dict(job_name="vllm", static_configs=[dict(targets=[site.url.removeprefix("http://")])])
    (tmp_path / "config.yml").write_text(
        json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [scrape]})
    )
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    command = ["prometheus", f"--config.file={tmp_path / 'config.yml'}", f"--storage.tsdb.path={tmp_path}"]

    def values(query):
        query = query.replace("$model", ".*").replace("$__rate_interval", "10m")
        with urlopen(f"http://{address}/api/v1/query?{urlencode({'query': query})}") as answer:
            return [
                row["value"][1] for row in json.load(answer)["data"]["result"] if row["value"][1] != "NaN"
            ]

    dashboard = json.loads((Path(__file__).parents[2] / "examples" / "grafana.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ())]
    complete(site, max_tokens=8)
    with started([*command, f"--web.listen-address={address}"], tmp_path / "log"):
        wait_for(lambda: "ready to receive" in (tmp_path / "log").read_text())
        wait_for(lambda: values(series.ROUNDS.name))
        complete(site, max_tokens=40)
        assert len(queries) > 4
        for query in queries:
            assert wait_for(lambda query=query: values(query)), query


def test_tool_calls_and_reasoning(site):
    message = chat(site).choices[0].message
    assert [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls] == CALLS
    assert message.reasoning == "ok"


def test_streamed_tool_calls_and_reasoning(site):
    deltas = [chunk.choices[0].delta for chunk in chat(site, stream=True)]
    parts = [part for delta in deltas for part in delta.tool_calls or ()]
    for index, (name, arguments) in enumerate(CALLS):
        own = [part.function for part in parts if part.index == index]
        assert "".join(f.name or "" for f in own) == name
        assert json.loads("".join(f.arguments or "" for f in own)) == arguments
    assert "".join(getattr(delta, "reasoning", None) or "" for delta in deltas) == "ok"


def test_a_grammar_of_digits(site):
    pattern = f"[0-9]{{{DIGITS}}}"
    answer = complete(site, prompt=DIGITS_PROMPT, extra_body={"structured_outputs": {"regex": pattern}})
    assert re.fullmatch(pattern, answer.choices[0].text)
    assert DIGITS_PROMPT + answer.choices[0].text == site.tokenizer.decode(site.number)


def test_a_thinking_budget_ends_the_reasoning(site):
    message = chat(site, max_tokens=5, extra_body={"thinking_token_budget": 1}).choices[0].message
    assert message.reasoning == "o"


def test_a_dropped_stream_leaves_the_server_sound(site):
    with complete(site, max_tokens=80, stream=True, extra_body={"ignore_eos": True}) as stream:
        next(stream)
    assert complete(site, max_tokens=4).choices[0].text == "<think>ok</think>"


def test_serve_bench_measures_a_running_server(site, tmp_path):
    (row,) = bench(tmp_path, f"target.path={site.folder / 'target'}", f"serve.url={site.url}/v1")["rows"]
    assert row["arm"] == "server" and row["tokens/s"]["value"] > 0 and row["accept length"]["value"] >= 1
