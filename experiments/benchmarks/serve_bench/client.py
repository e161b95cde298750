"""Putting a load on a server with `vllm bench serve`."""

import json
import re
import secrets
import sysconfig
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

from ddtree.errors import DDTreeError
from ddtree.experiments.harness.settings import Settings
from ddtree.experiments.record.turns import Workload
from ddtree.files import write_text
from ddtree.hub import locate, read_json
from ddtree.sampling import continuation_settings

from ..servers import POLL_SECONDS, VLLM, fetch, first_error, started

RUNNING_GAUGE = re.compile(r"^vllm:num_requests_running\{.*\} (\S+)$", re.MULTILINE)
CHARACTERS_PER_TOKEN = 8  # more than source code has in any vocabulary


@dataclass(frozen=True)
class ServerLoad:
    concurrency: int
    context: int | None  # the prompts are padded to about this many tokens; None leaves them as they are


def prompts_of(workload: Workload, load: ServerLoad) -> list[list[int]]:
    """Each prompt's tokens. Requests in flight get different padding, as agents have different contexts."""
    prompts = [request.ids for request in workload.first]
    if len(prompts) < load.concurrency:
        raise DDTreeError(
            f"concurrency {load.concurrency} needs as many prompts, and there are {len(prompts)}"
        )
    if load.context is None:
        return prompts
    # All padding has one length, so that a later request finds the whole of it in the prefix cache.
    tokens = load.context - max(map(len, prompts))
    if tokens < 1:
        raise DDTreeError(f"a prompt is longer than the {load.context} tokens of serve.contexts; use [null]")
    paddings = _source_code(workload.encoder.tokenizer, load.concurrency, tokens)
    padded = [
        replace(example, prompt=_after(paddings[index % len(paddings)], example.prompt))
        for index, example in enumerate(workload.examples)
    ]
    return [workload.encoder.requests(example)[-1].ids for example in padded]


def _source_code(tokenizer: Any, count: int, tokens: int) -> list[str]:
    """`count` texts of that many tokens, from Python's own library: an agent's context, with no download."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    code = "".join(file.read_text("utf-8") for file in files)
    starts = [index * len(code) // count for index in range(count)]
    texts = [(code[start:] + code)[: tokens * CHARACTERS_PER_TOKEN] for start in starts]
    return [tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)[:tokens]) for text in texts]


def _after(padding: str, prompt: Any) -> Any:
    """The prompt with `padding` before it, which in a chat is an earlier turn."""
    if isinstance(prompt, str):
        return f"{padding}\n\n{prompt}"
    if isinstance(prompt[0], int):
        raise DDTreeError("prompts of token ids can't be padded; set 'serve.contexts=[null]'")
    first = int(prompt[0]["role"] in ("system", "developer"))
    turn = [{"role": "user", "content": padding}, {"role": "assistant", "content": "I have read it."}]
    return [*prompt[:first], *turn, *prompt[first:]]


def measure(
    settings: Settings, url: str, prompts: Sequence[str], load: ServerLoad, folder: Path
) -> dict[str, Any]:
    """The result of `vllm bench serve`, with the median number of requests that the server was `running`."""
    sampling = continuation_settings(settings.sampling)
    body = {key: value for key, value in sampling.items() if value is not None}
    body["top_k"] = body["top_k"] or -1  # Both servers read this as no limit.
    # The prompts already hold their template, and a new salt keeps earlier runs out of the prefix cache.
    body |= {"add_special_tokens": False, "cache_salt": secrets.token_hex(8)}
    options = {
        "base-url": url,
        "tokenizer": locate(settings.target.checkpoint, ("*.json", "*.jinja", "*.txt", "*.model")),
        "dataset-name": "custom",
        "dataset-path": folder / "prompts.jsonl",
        "custom-output-len": body.pop("max_tokens"),
        "max-concurrency": load.concurrency,
        "num-prompts": len(prompts),
        "num-warmups": load.concurrency,
        "extra-body": json.dumps(body),
    }
    write_text(folder / "prompts.jsonl", "".join(json.dumps({"prompt": text}) + "\n" for text in prompts))
    if load.context:
        # An untimed run caches the padding, as an agent's last turn would have. Or prefill would drown the
        # decoding. It also warms the server up: vLLM's own warm-up has other salts, and could evict it.
        options["num-warmups"] = 0
        _bench(options | {"num-prompts": load.concurrency}, url, folder)
    return _bench(options, url, folder)


def _bench(options: dict[str, Any], url: str, folder: Path) -> dict[str, Any]:
    result = folder / "bench.json"
    log = folder / "bench.log"
    result.unlink(missing_ok=True)
    command = [*VLLM, "bench", "serve", "--skip-chat-template", "--disable-shuffle", "--disable-tqdm"]
    command += [f"--{key}={value}" for key, value in options.items()]
    # A client's own count of requests includes those that wait for cache or for room in the batch.
    readings = []
    with started([*command, "--save-result", f"--result-filename={result}"], log) as client:
        while client.poll() is None:
            if running := sum(map(float, RUNNING_GAUGE.findall(fetch(f"{url}/metrics") or ""))):
                readings.append(running)
            time.sleep(POLL_SECONDS)
    if not result.exists():
        raise DDTreeError(f"vllm bench serve ended with {first_error(log)}")
    measured = read_json(result)
    result.unlink()
    if measured["failed"]:
        raise DDTreeError(f"{measured['failed']} requests failed; see {log}")
    return measured | {"running": median(readings) if readings else None}
