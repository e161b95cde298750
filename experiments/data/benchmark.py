"""`python -m ddtree.experiments.data.benchmark`: reading time against a prompt file's size."""

import json
import tempfile
import time
from itertools import product
from pathlib import Path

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
    with tempfile.TemporaryDirectory() as folder:
        for (form, (start, row, end)), rows in product(FORMS.items(), ROWS):
            file = Path(folder, f"prompts.{form}")
            file.write_text(start + row * rows + end)
            began = time.process_time()
            load_examples(DataSettings(path=str(file)))
            print(f"{form}: {rows:,} rows in {time.process_time() - began:.2f} s of CPU")


if __name__ == "__main__":
    main()
