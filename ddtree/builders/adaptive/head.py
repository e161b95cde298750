"""What `+experiment=fit` learns for one drafter and target, and its file."""

import copy
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from pydantic import BaseModel, ValidationError
from torch import Tensor

from ddtree.errors import DDTreeError
from ddtree.files import damaged, private_files, read_checked_tensors, write_tensors
from ddtree.hub import SHIPPED, locate
from ddtree.kernels.adaptive.grow_inputs import NODE_FEATURES

from .adapter import Adapter
from .noise import ENGINE_NOISE
from .proposals import Proposals, Sources, log_chances
from .scorer import Scorer, features
from .table import NGramTable

# A safetensors file. Under that suffix, servers would load it as more of the drafter's weights.
HEAD_FILE = "adaptive.head"
GENERAL_FILE = "general.head"
HEAD_FORMAT = 3
EARLIER_FEATURES = 12  # The scorers of formats 1 and 2 read only so many of a node's.
ANY_VOCABULARY = 2**19  # bounds the token ids where the target is not at hand
FIT_AGAIN = "fit the head again"


class _StoredSettings(BaseModel):
    vocab_size: int
    context: bool
    noise: bool
    from_traffic: bool | None = None


@dataclass(frozen=True)
class AdaptiveHead:
    sources: Sources
    scorer: Scorer = field(default_factory=lambda: general_scorer())
    adapter: Adapter | None = None
    from_traffic: bool | None = False  # whether it learnt from people's text; None if its file doesn't say
    fitted_on: frozenset[int] = field(default=frozenset(), repr=False)  # a server's requests, by identity

    def after(self, earlier: "AdaptiveHead | None") -> "AdaptiveHead":
        """With the marks of a head whose table it has taken in."""
        if earlier is None:
            return self
        from_traffic = self.from_traffic or earlier.from_traffic
        return replace(self, from_traffic=from_traffic, fitted_on=self.fitted_on | earlier.fitted_on)

    @classmethod
    def unfitted(cls, vocab_size: int | None = None) -> "AdaptiveHead":
        """The general scorer alone. It needs only a bound on the token ids."""
        return cls(Sources(vocab_size or ANY_VOCABULARY, noise=ENGINE_NOISE))

    def log_chances(self, proposals: Proposals) -> Tensor:
        """[B, W, R]; -inf where there is no proposal."""
        return log_chances(self.scorer(*features(proposals)), proposals.valid)[..., :-1]

    def to(self, device: torch.device) -> "AdaptiveHead":
        table = self.sources.table and self.sources.table.to(device)
        scorer = copy.deepcopy(self.scorer).to(device)
        adapter = self.adapter and copy.deepcopy(self.adapter).to(device)
        return replace(self, sources=replace(self.sources, table=table), scorer=scorer, adapter=adapter)

    def save(self, file: Path) -> None:
        """A head from traffic is private, and is refused beside a checkpoint, which people pass on whole."""
        if (
            self.from_traffic
            and (file.parent / "config.json").exists()
            and any(file.parent.glob("*.safetensors"))
        ):
            raise DDTreeError(
                f"a head from traffic is never saved beside a drafter, and {file.parent} holds one"
            )
        sources = self.sources
        tensors = {f"scorer.{name}": tensor for name, tensor in self.scorer.state_dict().items()}
        if sources.table:
            tensors |= {f"table.{name}": tensor for name, tensor in sources.table.pack().items()}
        if self.adapter:
            tensors |= {f"adapter.{name}": tensor for name, tensor in self.adapter.pack().items()}
        if self.fitted_on:
            tensors["fitted_on"] = torch.tensor(sorted(self.fitted_on))
        settings = _StoredSettings(
            vocab_size=sources.vocab_size,
            context=sources.context,
            noise=bool(sources.noise),
            from_traffic=self.from_traffic,
        )
        with private_files() if self.from_traffic else nullcontext():
            write_tensors(file, tensors, HEAD_FORMAT, settings=settings.model_dump_json())

    @classmethod
    def load(cls, file: Path, vocab_size: int | None = None) -> "AdaptiveHead":
        """With `vocab_size`, a head for another vocabulary is refused."""
        try:
            tensors, notes = read_checked_tensors(file, HEAD_FORMAT)
        except OSError as error:
            raise DDTreeError(f"can't read the head {file}: {error}") from error
        if "settings" not in notes:
            raise DDTreeError(f"{file} is not a head; +experiment=fit makes one")
        try:
            settings = _StoredSettings.model_validate_json(notes["settings"])
        except ValidationError:
            raise damaged(file, "its settings can't be read", FIT_AGAIN) from None
        if vocab_size not in (None, settings.vocab_size):
            raise DDTreeError(f"{file} is for a vocabulary of {settings.vocab_size}, not {vocab_size}")

        table = adapter = None
        try:
            weights = _part(tensors, "scorer.")
            if weights and weights["node.weight"].shape[1] == EARLIER_FEATURES:
                weights["node.weight"] = F.pad(weights["node.weight"], (0, NODE_FEATURES - EARLIER_FEATURES))
            scorer = Scorer.of(weights) if weights else general_scorer()
            if packed := _part(tensors, "table."):
                table = NGramTable.unpack(packed)
            if packed := _part(tensors, "adapter."):
                adapter = Adapter.unpack(packed, settings.vocab_size)
        except KeyError as error:
            raise damaged(file, f"it lacks the tensor {error}", FIT_AGAIN) from error
        except (LookupError, ValueError, RuntimeError) as error:
            raise damaged(file, " ".join(str(error).split()), FIT_AGAIN) from error
        if table and not table.is_sound(settings.vocab_size):  # The compiled searches check no index.
            raise damaged(file, "its table's rows or tokens are out of range", FIT_AGAIN)
        if adapter and not adapter.is_sound():
            raise damaged(file, "its adapter lacks vectors, or has weights that aren't finite", FIT_AGAIN)
        noise = ENGINE_NOISE if settings.noise else None
        sources = Sources(settings.vocab_size, table, settings.context, noise)
        fitted_on = frozenset(tensors["fitted_on"].tolist() if "fitted_on" in tensors else ())
        return cls(sources, scorer, adapter, settings.from_traffic, fitted_on)


def general_scorer() -> Scorer:
    """The shipped one, for any drafter and vocabulary. `+experiment=general_scorer` fits it."""
    return AdaptiveHead.load(SHIPPED / GENERAL_FILE).scorer


def _part(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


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
