"""The answers and recordings that adaptive heads are fitted on."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from ddtree.analysis.recordings import Recording
from ddtree.builders.adaptive import Head
from ddtree.builders.adaptive.builder import LATTICE_WIDTH
from ddtree.builders.adaptive.proposals import Sources
from ddtree.builders.adaptive.table import FOLLOWERS, Table
from ddtree.errors import DDTreeError
from ddtree.files import sha256_of
from ddtree.kernels.noise_ref import gumbel_noise
from ddtree.target import Target

from .answers import Answer, load_shard, mix_prompts, regenerate
from .recordings import record
from .scorer import fit_scorer
from .setup import Models, Request, plain, revisions
from .store import open_run


@dataclass(frozen=True)
class Material:
    """What heads are fitted on."""

    cfg: DictConfig
    vocab_size: int
    table: Table
    recordings: list[Recording]

    @classmethod
    def gather(cls, cfg: DictConfig, folder: Path, models: Callable[[], Models]) -> "Material":
        fit = cfg.fit
        if not fit.sources or cfg.drafter.path is None:
            raise DDTreeError("set drafter.path, and name the prompts: 'fit.sources=[{path:FILE,weight:1}]'")
        prompts, target = mix_prompts(fit, models().tokenizer, cfg.data), models().target
        open_run(folder, {**plain(cfg), "prompts": sha256_of(prompts)}, revisions(cfg, with_head=False))
        # A scorer that had seen the table's own texts would trust it too much.
        split = len(prompts) - sum(sampling.prompts for sampling in fit.held_out)
        if split < 1:
            raise DDTreeError(f"fit.held_out leaves none of the {len(prompts)} prompts for the table")
        answers = _answers(cfg, target, prompts[:split], folder)
        texts = [
            (a.tokens, a.top_tokens[:, :FOLLOWERS], a.top_logp[:, :FOLLOWERS].float().exp()) for a in answers
        ]
        table = Table.unpack(
            Table.count(texts, target.vocab_size, fit.contexts).pack()
        )  # as it will be loaded

        recordings = []
        for held in fit.held_out:
            sampled = copy.deepcopy(cfg)
            sampled.sampling = OmegaConf.merge(cfg.sampling, held.sampling, {"max_tokens": fit.max_tokens})
            requests = [Request("fit", ids) for ids in prompts[split : split + held.prompts]]
            recordings.append(record(sampled, requests, LATTICE_WIDTH, models))
            split += held.prompts
        return cls(cfg, target.vocab_size, table, recordings)

    def fit(self, table: bool = True, context: bool = True, noise: bool = True) -> Head:
        sources = Sources(
            self.vocab_size, self.table if table else None, context, gumbel_noise if noise else None
        )
        traces = (trace for recording in self.recordings for trace in recording)
        return Head(sources, fit_scorer(traces, sources, self.cfg.fit.steps, self.cfg.fit.seed))


def _answers(cfg: DictConfig, target: Target, prompts: list[list[int]], folder: Path) -> list[Answer]:
    if cfg.fit.answers is None:
        return regenerate(
            target, prompts, cfg.fit.max_tokens, (), cfg.recordings.batch_size, folder / "answers"
        )
    shards = sorted(Path(cfg.fit.answers).expanduser().glob("*.safetensors"))
    answers = [answer for shard in shards for answer in load_shard(shard)][: len(prompts)]
    if [answer.tokens[: answer.first_anchor + 1].tolist() for answer in answers] != prompts:
        raise DDTreeError(
            f"{cfg.fit.answers} does not hold answers to the first {len(prompts)} of these prompts"
        )
    return answers
