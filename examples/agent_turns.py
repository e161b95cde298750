"""What trees gain on agents' own text, with a small language model as the drafter.

    python examples/agent_turns.py MODEL TEMPLATE.jinja COUNT CONVERSATIONS.jsonl.gz...

The conversations are in OpenAI's form, and the template is a Qwen's. Each file gives COUNT stretches
of reasoning, of replies and of tool calls. Like a real drafter, the model sees only a window of the text.
"""

import gzip
import json
import random
import sys
from dataclasses import replace
from pathlib import Path

import torch
from tqdm import tqdm

import ddtree
from ddtree.prompts import render

STRETCH = 192  # tokens that are scored
WINDOW = 2048  # tokens that the drafter sees, with the stretch's
BLOCK_SIZE = 16
CANDIDATES = 64


def parts_of(text):
    """The start and end of each kind of writing in the last turn of a rendered conversation."""
    turn = text.rindex("<|im_start|>assistant")
    reasoning = text.index("<think>", turn) + len("<think>\n")
    reply = text.index("</think>", turn) + len("</think>\n\n")
    end = text.rindex("<|im_end|>")
    calls = text.find("<tool_call>", reply)
    calls = end if calls < 0 else calls
    return {
        "reasoning": (reasoning, reply - len("\n</think>\n\n")),
        "replies": (reply, calls),
        "tool_calls": (calls, end),
    }


def stretches(file, tokenizer, template, count):
    """The kind, the conversation so far and the next tokens. Every stretch is as likely as any other."""
    options = {"chat_template": template, "add_generation_prompt": False}
    by_kind = {}
    with gzip.open(file, "rt") as lines:
        for row in map(json.loads, lines):
            for index, message in enumerate(row["messages"]):
                if message["role"] == "assistant":
                    text = render(row["messages"][: index + 1], tokenizer, tools=row.get("tools"), **options)
                    for kind, (start, end) in parts_of(text).items():
                        tokens = tokenizer.encode(text[start:end], add_special_tokens=False)
                        before = text[:start]
                        firsts = range(0, len(tokens), STRETCH)
                        by_kind.setdefault(kind, []).extend((before, tokens, first) for first in firsts)
    for kind, candidates in by_kind.items():
        random.Random(0).shuffle(candidates)
        for before, tokens, first in candidates[:count]:
            prompt = tokenizer.encode(before, add_special_tokens=False) + tokens[:first]
            yield kind, prompt, tokens[first : first + STRETCH]


@torch.inference_mode()
def drafts(drafter, prompt, answer):
    tokens = torch.tensor(prompt + answer[:-1])
    anchors = torch.arange(len(prompt) - 1, len(tokens))
    return drafter.lattices_at(tokens, None, anchors, BLOCK_SIZE, CANDIDATES)


def main(model, template, count, *files):
    engine = ddtree.Engine.from_pretrained(model, drafter=model, device="cpu")
    template = Path(template).read_text("utf-8")
    chosen = [each for file in files for each in stretches(file, engine.tokenizer, template, int(count))]
    whole, windowed = [], []
    for kind, prompt, answer in tqdm(chosen):
        seen = prompt[STRETCH - WINDOW :]
        lattice = drafts(engine.drafter, seen, answer)
        trace = ddtree.Trace(kind, torch.tensor(seen + answer), len(seen), 0, 0.0, lattice)
        windowed.append(trace)
        whole.append(replace(trace, tokens=torch.tensor(prompt + answer), prompt_length=len(prompt)))
    for title, traces in (("the whole conversation", whole), ("only the drafter's window", windowed)):
        table = ddtree.compare(traces, ["ddtree", "adaptive"], [7, 15, 63])
        columns = ["tree", "budget", "source", "prompts", "accept_length", "gain", "gain_low", "gain_high"]
        print(f"\nWhere the tree searches {title}:\n{table[columns].to_string(index=False)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
