"""The benchmarks that load by name from the Hugging Face hub."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

from ddtree.errors import DDTreeError
from ddtree.hub import hub_fault

MATH = "{}\nWork through it step by step, and give your final answer inside \\boxed{{}}."
CODE = "Complete this Python function so that it does what its docstring says:\n```python\n{}\n```"
ISSUE = "Here is an issue from a software project:\n{}\nExplain its cause and write a fix."


class DataSet(NamedTuple):
    hub_id: str
    config: str | None
    split: str
    field: str
    wording: str | None = None  # the field's text goes in its {}


SETS = {
    "gsm8k": DataSet("openai/gsm8k", "main", "test", "question", MATH),
    "math500": DataSet("HuggingFaceH4/MATH-500", None, "test", "problem", MATH),
    "aime24": DataSet("HuggingFaceH4/aime_2024", None, "train", "problem", MATH),
    "aime25": DataSet("MathArena/aime_2025", None, "train", "problem", MATH),
    "humaneval": DataSet("openai/openai_humaneval", None, "test", "prompt", CODE),
    "mbpp": DataSet("google-research-datasets/mbpp", "sanitized", "test", "prompt"),
    "mtbench": DataSet("HuggingFaceH4/mt_bench_prompts", None, "train", "prompt"),
    "alpaca": DataSet("tatsu-lab/alpaca", None, "train", "instruction"),
    "swebench": DataSet("princeton-nlp/SWE-bench_Lite", None, "test", "problem_statement", ISSUE),
}


def set_rows(name: str) -> Iterator[tuple[str, Any]]:
    """Each row of the set, with its field reworded, after its number."""
    from datasets import load_dataset  # slow to import

    chosen = SETS[name]
    try:
        rows = load_dataset(chosen.hub_id, chosen.config, split=chosen.split)
    except Exception as error:  # The clients' errors share no base class.
        # `datasets` reports a refusal as a missing file, and keeps the hub's error only as its context.
        link: BaseException | None = error
        while link is not None and not isinstance(link, HfHubHTTPError | LocalEntryNotFoundError):
            link = link.__context__
        arguments = ", ".join(repr(name) for name in (chosen.hub_id, chosen.config) if name)
        raise DDTreeError(
            f"can't load {chosen.hub_id}: {hub_fault(link or error)}. To go on without the hub, set "
            "data.path to your own prompts, or to the file that this writes on another machine: "
            f"datasets.load_dataset({arguments}, split={chosen.split!r}).to_json('prompts.jsonl')"
        ) from error
    for number, row in enumerate(rows, 1):
        if chosen.wording and row.get(chosen.field):
            row[chosen.field] = chosen.wording.format(row[chosen.field])
        yield f"row {number}", row
