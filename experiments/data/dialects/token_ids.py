"""Token ids. In training data they hold the answers too, where a mask says so."""

from itertools import groupby

from ..envelopes import Entry
from ..faults import Fault
from ..row import read_cell
from .conversation import Reading

MASKS = ("loss_mask", "assistant_masks", "completion_mask", "labels")
KEYS = dict.fromkeys((*MASKS, "attention_mask"))
NO_LABEL = -100


def read(entry: Entry) -> Reading:
    ids = entry.prompt
    for name in entry.filled(MASKS):
        mask = read_cell(entry.get(name))
        fits = isinstance(mask, list) and len(mask) == len(ids)
        if name == "labels" and not (fits and mask[0] == NO_LABEL):
            continue  # They are a class's or another text's, or mark no prompt.
        is_written = [label != NO_LABEL for label in mask] if name == "labels" else mask
        if not fits or is_written[0] or any(flag not in (0, 1) for flag in is_written):
            raise Fault(f"`{name}` must hold a 0 or a 1 for each of the {len(ids)} tokens, and start with 0")
        runs = (list(run) for flag, run in groupby(range(len(ids)), is_written.__getitem__) if flag)
        return Reading("token ids", [ids], keys=KEYS, answers=[range(run[0], run[-1] + 1) for run in runs])
    return Reading("token ids", [ids], keys=KEYS)
