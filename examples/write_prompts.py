"""Let a chat model write prompts of its own, to fit a head on when you have too few.

    python examples/write_prompts.py HuggingFaceTB/SmolLM2-135M-Instruct prompts.jsonl 1400

Given its template up to where the user speaks, a model continues with a question like those that it was
tuned on (Magpie: Xu and others, arXiv 2406.08464).
"""

import json
import sys
from pathlib import Path

from ddtree import Engine, SamplingParams

MARK = "THE USER SPEAKS"


def write_prompts(model: str, file: Path, tries: int) -> None:
    engine = Engine.from_pretrained(model, batch_size=64)
    chat = engine.tokenizer.apply_chat_template([{"role": "user", "content": MARK}], tokenize=False)
    opening = engine.tokenizer.encode(chat.partition(MARK)[0], add_special_tokens=False)
    # Left to itself, a model starts most questions with the same few words, so the first is drawn evenly.
    evenly = [SamplingParams(max_tokens=1, temperature=100, top_k=32, seed=seed) for seed in range(tries)]
    begun = engine.generate([opening] * tries, evenly)
    firsts = [out.token_ids for out in begun if out.finish_reason != "stop"]
    seeds = range(len(firsts))
    params = [SamplingParams(max_tokens=64, temperature=0.95, top_k=32, seed=seed) for seed in seeds]
    outputs = engine.generate([opening + first for first in firsts], params, use_tqdm=True)
    # A question that was cut off is dropped, and so is a repeat.
    questions = dict.fromkeys(
        engine.tokenizer.decode(first + out.token_ids, skip_special_tokens=True).strip()
        for first, out in zip(firsts, outputs, strict=True)
        if out.finish_reason == "stop"
    )
    file.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in questions if text), "utf-8")


if __name__ == "__main__":
    write_prompts(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
