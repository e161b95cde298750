"""What `+experiment=fit` learns for one drafter and target, and its file."""

import copy
import json
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from ddtree.errors import DDTreeError
from ddtree.hub import locate

from .noise import ENGINE_NOISE
from .proposals import Proposals, Sources, log_chances
from .scorer import Scorer, features, rule_of_thumb
from .table import NGramTable

# A safetensors file. Under that suffix, servers would load it as more of the drafter's weights.
HEAD_FILE = "adaptive.head"
HEAD_FORMAT = 1


@dataclass(frozen=True)
class AdaptiveHead:
    sources: Sources
    scorer: Scorer | None = None

    @classmethod
    def unfitted(cls, vocab_size: int = 2**18) -> "AdaptiveHead":
        """It needs only a bound on the token ids."""
        return cls(Sources(vocab_size, noise=ENGINE_NOISE))

    def log_chances(self, proposals: Proposals) -> Tensor:
        """[B, W, R]; -inf where there is no proposal."""
        logits = rule_of_thumb(proposals) if self.scorer is None else self.scorer(*features(proposals))
        return log_chances(logits, proposals.valid)[..., :-1]

    def to(self, device: torch.device) -> "AdaptiveHead":
        table = self.sources.table and self.sources.table.to(device)
        return AdaptiveHead(
            replace(self.sources, table=table), self.scorer and copy.deepcopy(self.scorer).to(device)
        )

    def save(self, file: Path) -> None:
        sources = self.sources
        parts = {"scorer": self.scorer.state_dict() if self.scorer else {}}
        parts["table"] = sources.table.pack() if sources.table else {}
        tensors = {f"{part}.{name}": t.cpu() for part, named in parts.items() for name, t in named.items()}
        settings = {
            "vocab_size": sources.vocab_size,
            "context": sources.context,
            "noise": bool(sources.noise),
        }
        save_file(tensors, file, metadata={"format": str(HEAD_FORMAT), "settings": json.dumps(settings)})

    @classmethod
    def load(cls, file: Path, vocab_size: int | None = None) -> "AdaptiveHead":
        try:
            with safe_open(file, "pt") as opened:
                metadata = opened.metadata() or {}
            tensors = load_file(file)
        except (OSError, SafetensorError) as error:
            raise DDTreeError(f"can't read the head {file}: {error}") from error
        if metadata.get("format") != str(HEAD_FORMAT):
            raise DDTreeError(
                f"{file} has format {metadata.get('format')}; this ddtree reads heads of format 1"
            )
        if "settings" not in metadata:
            raise DDTreeError(f"{file} is not a head; +experiment=fit makes one")
        settings = json.loads(metadata["settings"])
        vocab_size = vocab_size or settings["vocab_size"]
        if settings["vocab_size"] != vocab_size:
            raise DDTreeError(f"{file} is for a vocabulary of {settings['vocab_size']}, not {vocab_size}")
        weights, packed = (
            {name.removeprefix(part): t for name, t in tensors.items() if name.startswith(part)}
            for part in ("scorer.", "table.")
        )
        try:
            scorer = Scorer().requires_grad_(False) if weights else None
            if scorer:
                scorer.load_state_dict(weights)
            table = NGramTable.unpack(packed) if packed else None
        except (KeyError, RuntimeError) as error:
            raise DDTreeError(f"the head {file} is damaged: {' '.join(str(error).split())}") from error
        if table and not table.is_sound(vocab_size):  # the compiled search checks no index
            raise DDTreeError(f"the head {file} is damaged: its table's rows or tokens are out of range")
        noise = ENGINE_NOISE if settings["noise"] else None
        return cls(Sources(vocab_size, table, settings["context"], noise), scorer)


def head_file(drafter: str | Path | None, head: str | Path | None) -> Path | None:
    """`head` is a file, "unfitted", or None for the one beside the drafter, if there is one."""
    if head is not None:
        return None if head == "unfitted" else Path(head).expanduser()
    if drafter is None or drafter == "ngram":
        return None
    beside = locate(drafter, (HEAD_FILE, "config.json")) / HEAD_FILE
    return beside if beside.exists() else None


def find_head(drafter: str | Path, head: str | Path | None, vocab_size: int) -> AdaptiveHead:
    file = head_file(drafter, head)
    return AdaptiveHead.load(file, vocab_size) if file else AdaptiveHead.unfitted(vocab_size)
