"""The arms of `serve_bench`: from each one's name to the command that serves it."""

import json
import re
from typing import Any

from ddtree.builders import TREES
from ddtree.errors import DDTreeError
from ddtree.serving.flags import chain_config, speculative_config

from ..servers import VLLM
from .settings import ServeBenchSettings

ARM = re.compile(
    r"(?P<method>\w+)-(?P<tokens>[1-9]\d*)(?P<sizes>-table|-ragged)?(?P<sampled>-probabilistic)?"
)
RESERVED_FLAGS = {"--host", "--port", "--speculative-config"}
WITHOUT_DRAFTER = ("mtp", "ngram", "ngram_gpu", "suffix")
SPARE_TOKENS = 128  # past the longest text, so that the length limit cuts no draft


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
        return _tree_config(
            settings, tree.budget, tree=tree.name, width=tree.width, options=tree.options or None
        )
    named = ARM.fullmatch(arm)
    if not named or (named["method"] in TREES and (named["sizes"] or named["sampled"])):
        raise DDTreeError(
            f"unknown arm {arm!r}: use plain, ddtree, TREE-BUDGET such as ddtree-15, or METHOD-TOKENS "
            "such as dflash-15, which may end in -table or -ragged"
        )
    method, tokens = named["method"], int(named["tokens"])
    if method in TREES:
        return _tree_config(settings, tokens, tree=method, size="fixed")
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


def _tree_config(settings: ServeBenchSettings, budget: int | None, **options: Any) -> dict[str, Any]:
    settings.needed_drafter()
    drafter = settings.drafter
    options |= {"head": drafter.head, "block_size": drafter.block_size, "shortlist": drafter.shortlist}
    return speculative_config(drafter.path, drafter.revision, budget, **options)
