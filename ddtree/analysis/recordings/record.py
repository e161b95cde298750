"""Recording in two cached stages: the target's continuations, then a drafter's candidates along them."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from ddtree.drafters import Drafter
from ddtree.engine import Engine
from ddtree.errors import DDTreeError
from ddtree.files import check_format, sha256_of, write_json
from ddtree.hub import read_json
from ddtree.sampling import GREEDY_BELOW, SamplingParams, continuation_settings
from ddtree.target import Target

from .trace import TRACE_FORMAT, Recording, opened, write

ANCHORS_PER_PASS = 64  # their logits, at block 16 and 250,000 tokens, take 1 GB


def digest(content: Any) -> str:
    return sha256_of(content)[:20]


@dataclass(frozen=True)
class DrafterFacts:
    """What replay and diagnosis need to know of a drafter at one block size, without loading it."""

    description: str
    block_size: int
    trained_block_size: int
    depth: int
    window: int  # its shortest attention window; 0 if it has none
    replayable: bool
    reads_target: bool = True  # as block drafters do

    @classmethod
    def of(cls, drafter: Drafter, block_size: int | None = None) -> "DrafterFacts":
        size = block_size or drafter.block_size
        if (depth := drafter.depth(size)) < 1:
            raise DDTreeError(f"block_size {size} leaves this drafter no position to draft")
        windows = getattr(getattr(drafter, "config", None), "windows", ())
        window = min((w for w in windows if w), default=0)
        exact = hasattr(drafter, "lattices_at")
        return cls(drafter.describe(), size, drafter.block_size, depth, window, exact, bool(drafter.taps))


class Recorder:
    """Fills a folder that runs share. Models are loaded only when something is missing from it."""

    def __init__(
        self,
        folder: Path,
        target: Mapping[str, Any],
        drafter: Mapping[str, Any],
        params: SamplingParams,
        load: Callable[[], tuple[Target, Drafter]],
        batch_size: int = 32,
    ) -> None:
        """`target` and `drafter` identify the models that `load` returns, which should cache them."""
        self.params, self.load, self.batch_size = params, load, batch_size
        self.settings = {"target": dict(target), "sampling": continuation_settings(params)}
        self.folder = folder / digest(self.settings)
        self.drafter_settings = {"drafter": dict(drafter)}
        self.drafter_folder = self.folder / digest(self.drafter_settings)

    def facts(self, block_size: int | None = None) -> DrafterFacts:
        """None is the drafter's own block size."""
        file = self.drafter_folder / f"block-{block_size or 'default'}.json"
        if not file.exists():
            facts = asdict(DrafterFacts.of(self.load()[1], block_size))
            write_json(file, {"format": TRACE_FORMAT, **self.drafter_settings, "facts": facts})
        saved = read_json(file)
        check_format(file, saved.get("format"), TRACE_FORMAT)
        return DrafterFacts(**saved["facts"])

    def continue_prompts(self, prompts: Sequence[Sequence[int]]) -> list[Path]:
        """The file of each prompt's continuation, decoded plainly if it isn't there yet."""
        files = [self.folder / "texts" / f"{digest(list(ids))}.safetensors" for ids in prompts]
        missing = list({f: ids for f, ids in zip(files, prompts, strict=True) if not f.exists()}.items())
        if not missing:
            return files
        write_json(self.folder / "settings.json", {"format": TRACE_FORMAT, **self.settings})
        seed = self.params.seed
        params = [replace(self.params, seed=secrets.randbits(63) if seed is None else seed) for _ in missing]
        temperature = float(self.params.temperature) if self.params.temperature >= GREEDY_BELOW else 0.0
        outputs = Engine(self.load()[0], batch_size=self.batch_size).as_completed(
            [p for _, p in missing], params
        )
        for index, output in tqdm(outputs, "continuations", len(missing)):
            write(
                missing[index][0],
                {"tokens": torch.tensor(output.prompt_token_ids + output.token_ids, dtype=torch.int32)},
                prompt_length=len(output.prompt_token_ids),
                seed=params[index].seed,
                temperature=temperature,
            )
        return files

    def record(
        self, prompts: Sequence[Sequence[int]], sources: Sequence[str], widths: Mapping[int, int]
    ) -> dict[int, Recording]:
        """A recording for each block size in `widths`, with that many candidates per state."""
        if not all(self.facts(size).replayable for size in widths):
            raise DDTreeError(f"this drafter can't be replayed exactly: {self.facts().description}")
        texts = self.continue_prompts(prompts)
        files = {size: [self.drafter_folder / f"block-{size}" / t.name for t in texts] for size in widths}
        missing: dict[Path, dict[int, Path]] = {}
        for size, width in widths.items():
            for text, file in zip(texts, files[size], strict=True):
                if _recorded_width(file) < width:
                    missing.setdefault(text, {})[size] = file
        for text, wanted in tqdm(missing.items(), "candidates", disable=not missing):
            self._draft(text, wanted, widths)
        return {size: Recording(sources, texts, files[size], width) for size, width in widths.items()}

    @torch.inference_mode()
    def _draft(self, text: Path, files: Mapping[int, Path], widths: Mapping[int, int]) -> None:
        """One pass of the target serves every block size; each size is its own pass of the drafter."""
        target, drafter = self.load()
        with opened(text) as content:
            tokens = content.get_tensor("tokens")[:-1].long().to(target.device)
            first = int(content.metadata()["prompt_length"]) - 1
        taps = (
            target.read(tokens, drafter.taps)[1] if drafter.taps else torch.zeros_like(tokens[:, None][:, :0])
        )
        anchors = torch.arange(first, len(tokens), device=target.device).split(ANCHORS_PER_PASS)
        for size, file in files.items():
            parts = [_stored(drafter, tokens, taps, some, size, widths[size]) for some in anchors]
            write(file, {name: torch.cat([p[name] for p in parts]) for name in parts[0]}, width=widths[size])


def _stored(drafter: Any, *arguments: Any) -> dict[str, Tensor]:
    found = drafter.lattices_at(*arguments)
    return {"tokens": found.tokens.int().cpu(), "logq": found.logq.cpu(), "next": found.next.short().cpu()}


def _recorded_width(file: Path) -> int:
    if not file.exists():
        return 0
    with opened(file) as content:
        return int(content.metadata()["width"])
