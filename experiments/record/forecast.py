"""How much disk and time a recording will take, going by its first texts."""

import shutil
import warnings
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm


@dataclass(frozen=True)
class Pace:
    """Measured on the first batch that was decoded, and on the first text's candidates."""

    tokens_per_text: float
    decoding_seconds_per_text: float
    drafting_seconds_per_token: float
    bytes_per_token: float

    def announce(self, to_decode: int, to_draft: int, folder: Path) -> None:
        """`to_decode` and `to_draft` count the texts that are still to come."""
        tokens = to_draft * self.tokens_per_text
        size = tokens * self.bytes_per_token
        seconds = to_decode * self.decoding_seconds_per_text + tokens * self.drafting_seconds_per_token
        print(
            f"record:  {to_draft:,} more texts will take about {_bytes(size)} and "
            f"{tqdm.format_interval(seconds)}, at {_bytes(self.bytes_per_token)} a token",
            flush=True,
        )
        if size > (free := shutil.disk_usage(folder).free):
            warnings.warn(
                f"the recordings may not fit in the {_bytes(free)} that are free; set recordings.folder to "
                "another disk, or record fewer prompts, tokens or block sizes",
                stacklevel=1,
            )


def _bytes(count: float) -> str:
    return str(tqdm.format_sizeof(count, "B"))
