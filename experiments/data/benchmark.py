"""`python -m ddtree.experiments.data.benchmark`: reading time against a prompt file's size."""

import json
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

from tabulate import tabulate

from .load import load_examples
from .settings import DataSettings

ROWS = (10_000, 100_000)
PROMPT = "How many rolls are left, if 14 trays hold 12 each? " * 8
FORMS = {  # what comes before, in and after the rows
    "jsonl": ("", json.dumps({"prompt": PROMPT}) + "\n", ""),
    "json": ("[", json.dumps({"prompt": PROMPT}) + ",", '"last"]'),
    "csv": ("id,prompt\n", f'1,"{PROMPT}"\n', ""),
}


def main() -> None:
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        for form, (start, row, end) in FORMS.items():
            file = Path(folder, f"prompts.{form}")
            read = partial(load_examples, DataSettings(path=str(file)))
            seconds = []
            for rows in ROWS:
                file.write_text(start + row * rows + end)
                timer = timeit.Timer(read, "import gc; gc.enable()", time.process_time)
                seconds.append(min(timer.repeat(2, 1)))
            lines.append([form, *seconds, seconds[1] / seconds[0]])
    print(tabulate(lines, ["form", *(f"CPU s, {rows:,} rows" for rows in ROWS), "ratio"], floatfmt=".2f"))


if __name__ == "__main__":
    main()
