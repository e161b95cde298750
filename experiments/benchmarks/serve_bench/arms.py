"""The keys of `serve_bench`, and from each arm's name to the command that serves it."""

import json
import re
import shlex
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from ddtree.builders import TREES
from ddtree.errors import DDTreeError
from ddtree.experiments.harness.schema import Count, Section
from ddtree.experiments.harness.settings import Settings
from ddtree.serving.flags import chain_config

from ..servers import VLLM

TableRow = Annotated[list[NonNegativeInt], Field(min_length=3, max_length=3)]
ARM = re.compile(
    r"(?P<method>\w+)-(?P<tokens>[1-9]\d*)(?P<sizes>-table|-ragged)?(?P<sampled>-probabilistic)?"
)
RESERVED_FLAGS = {"--host", "--port", "--speculative-config"}
WITHOUT_DRAFTER = ("mtp", "ngram", "ngram_gpu", "suffix")
SPARE_TOKENS = 128  # past the longest text, so that the length limit cuts no draft


class ServeSection(Section):
    arms: list[str]
    table: list[TableRow] | None = None
    probabilistic: bool = False
    concurrency: list[Count]
    contexts: list[Count | None] = Field(default=[None])
    repeats: Count
    args: str | list[Any] | None
    speculation: dict[str, Any]
    url: str | None = None
    start_timeout: Count

    @property
    def words(self) -> list[str]:
        """`args`, as words of a command."""
        if isinstance(self.args, list):
            return [str(word) for word in self.args]
        return shlex.split(self.args or "")

    @field_validator("arms", "concurrency", "contexts")
    @classmethod
    def _check_list(cls, values: list[Any]) -> list[Any]:
        if not values or len(set(values)) < len(values):
            raise ValueError("must be a list without repeats")
        return values

    @field_validator("url")
    @classmethod
    def _base_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        address = urlsplit(url)
        if address.scheme not in ("http", "https") or "@" in address.netloc:
            raise ValueError("serve.url must be like http://127.0.0.1:8000; put a key in OPENAI_API_KEY")
        return url.rstrip("/").removesuffix("/v1")


class ServeBenchSettings(Settings):
    serve: ServeSection

    @model_validator(mode="after")
    def _refuse_what_a_server_would_ignore(self) -> "ServeBenchSettings":
        if self.data.row_settings:
            raise ValueError("serve_bench sends every request with sampling.*; drop data.row_settings")
        if self.data.answers == "logged":
            raise ValueError("serve_bench times a server's own answers; drop data.answers")
        if self.drafter.min_confidence:
            raise ValueError("the plugin uses no confidence head; drop drafter.min_confidence")
        return self


def is_stock_chain(arm: str) -> bool:
    """Whether it is one of vLLM's own ways to verify this drafter's chain."""
    named = ARM.fullmatch(arm)
    return named is not None and named["method"] not in (*TREES, *WITHOUT_DRAFTER)


def all_arms(settings: ServeBenchSettings) -> list[str]:
    """`serve.arms` and, when sampling, each stock chain again with drafts that are sampled too."""
    arms = settings.serve.arms
    if not (settings.serve.probabilistic and settings.sampling.temperature):
        return arms
    twins = [f"{arm.removesuffix('-probabilistic')}-probabilistic" for arm in arms if is_stock_chain(arm)]
    return list(dict.fromkeys(arms + twins))


def serve_command(settings: ServeBenchSettings, arm: str, longest_prompt: int) -> list[str]:
    """`vllm serve` for one arm, without the address."""
    serve = settings.serve
    given = {word.partition("=")[0].replace("_", "-") for word in serve.words}
    if taken := given & RESERVED_FLAGS:
        raise DDTreeError(f"serve.args may not hold {min(taken)}, which the benchmark sets")
    # With vLLM's own limits, a hybrid's speculative states outgrow an 80 GB card.
    limits = {
        "--max-num-seqs": max(serve.concurrency),
        "--max-model-len": longest_prompt + settings.sampling.max_tokens + SPARE_TOKENS,
    }
    command = [*VLLM, "serve", settings.target.path]
    command += [f"{flag}={value}" for flag, value in limits.items() if flag not in given] + serve.words
    if settings.target.revision:
        command += ["--revision", settings.target.revision]
    if arm == "plain":
        return command
    return [*command, "--speculative-config", json.dumps(_speculation(settings, arm) | serve.speculation)]


def _speculation(settings: ServeBenchSettings, arm: str) -> dict[str, Any]:
    tree = settings.tree
    if arm == "ddtree":
        return settings.plugin_config(tree.budget, tree=tree.name, width=tree.width)
    named = ARM.fullmatch(arm)
    if not named or (named["method"] in TREES and (named["sizes"] or named["sampled"])):
        raise DDTreeError(
            f"unknown arm {arm!r}: use plain, ddtree, TREE-BUDGET such as ddtree-15, or METHOD-TOKENS "
            "such as dflash-15, which may end in -table or -ragged"
        )
    method, tokens = named["method"], int(named["tokens"])
    if method in TREES:
        return settings.plugin_config(tokens, tree=method, size="fixed")
    if named["sizes"] == "-table" and not settings.serve.table:
        raise DDTreeError(f"the arm {arm} needs serve.table")
    if is_stock_chain(arm):
        settings.needed_drafter()
    return chain_config(
        settings.drafter.path if is_stock_chain(arm) else None,
        settings.drafter.revision,
        tokens,
        method,
        table=settings.serve.table if named["sizes"] == "-table" else None,
        is_ragged=named["sizes"] == "-ragged",
        is_probabilistic=bool(named["sampled"]),
    )
