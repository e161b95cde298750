"""The keys that every study has. A study with keys of its own subclasses `Settings` in its folder."""

from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from ddtree.builders import TreeSpec
from ddtree.errors import DDTreeError, whole_number
from ddtree.experiments.data import DataSettings
from ddtree.hub import pinned
from ddtree.sampling import SamplingParams
from ddtree.serving.flags import speculative_config
from ddtree.serving.offline.launch import installed_version
from ddtree.tree import MAX_BUDGET

from .schema import Count, OneOrMore, Section, first_fault

AnySettings = TypeVar("AnySettings", bound="Settings")
# Hydra reads a tag such as 2, or a commit of digits alone, as a number.
Revision = Annotated[str | None, BeforeValidator(lambda value: str(value) if type(value) is int else value)]
Name = Annotated[str, Field(min_length=1)]  # a hub id or a folder
Size = Annotated[int, Field(ge=1, le=MAX_BUDGET)]

# These work from recordings. The others need the target's own weights, or run no target at all.
VLLM_STUDIES = ("compare", "sweep", "fit", "ablation")
# Engine arguments that can't be given, with the reason.
REFUSED_ARGUMENTS = {
    "model": "set target.path",
    "revision": "set target.revision",
    "speculative_config": "set drafter.* and tree.*",
    "worker_cls": "recording needs its own worker",
    "worker_extension_cls": "timing needs its own extension",
    "logits_processors": "recordings are drawn by sampling.* alone",
    "watermark_config": "recordings are drawn by sampling.* alone",
    "enable_batch_sharded_sampling": "every rank draws every token",
    "kv_sharing_fast_prefill": "it skips the positions that the drafter reads",
}
ONE_ONLY = {
    "pipeline_parallel_size": "the drafter needs the embedding and the lm_head on one stage",
    "prefill_context_parallel_size": "the drafter needs a prompt's taps on one rank",
    "data_parallel_size": "sweep.shards shares prompts among processes",
}


def _sampling_params(values: Any) -> SamplingParams:
    """`SamplingParams` checks itself. pydantic would turn 1 into 1.0, which recordings tell apart."""
    if not isinstance(values, dict):
        raise ValueError("must be keys and values")
    if unknown := values.keys() - {field.name for field in fields(SamplingParams)}:
        raise ValueError(f"unknown key 'sampling.{min(unknown)}'; --cfg job lists the keys")
    params = SamplingParams(**values)
    if params.n != 1:
        raise ValueError("n must be 1 in a study; for more outputs, run it with several sampling.seed")
    return params


Sampling = Annotated[SamplingParams, PlainValidator(_sampling_params), PlainSerializer(asdict)]
SamplingChanges = Annotated[dict[str, Any], AfterValidator(lambda keys: _sampling_params(keys) and keys)]


class TargetSettings(Section):
    path: Name
    revision: Revision = None
    device: str | None
    dtype: str | None
    kernels: str
    cuda_graphs: bool
    backend: Literal["engine", "vllm", "auto"] = "engine"  # `Settings` replaces auto.
    vllm: dict[str, Any] = Field(default={})

    @property
    def checkpoint(self) -> str:
        """The path and the revision as one name, which is what loaders take."""
        return pinned(self.path, self.revision)

    @model_validator(mode="after")
    def _check_vllm(self) -> "TargetSettings":
        if self.vllm and self.backend == "engine":
            raise ValueError(f"target.vllm.{min(self.vllm)} needs target.backend=vllm")
        if self.dtype not in (None, "auto", self.vllm.get("dtype", self.dtype)):
            raise ValueError("target.dtype and target.vllm.dtype differ; set one of them")
        for name, value in self.vllm.items():
            if name in REFUSED_ARGUMENTS and value:
                raise ValueError(f"target.vllm.{name} can't be set: {REFUSED_ARGUMENTS[name]}")
            if name in ONE_ONLY and value != 1:
                raise ValueError(f"target.vllm.{name} must be 1: {ONE_ONLY[name]}; use tensor_parallel_size")
        whole_number("target.vllm.tensor_parallel_size", self.vllm.get("tensor_parallel_size", 1))
        return self


class DrafterSettings(Section):
    path: Name | None
    revision: Revision = None
    block_size: Size | None = None
    min_confidence: float = Field(ge=0, le=1)
    head: str | None = None
    shortlist: str | None = None

    @property
    def checkpoint(self) -> str | None:
        """The path and the revision as one name, which is what loaders take."""
        return None if self.path is None else pinned(self.path, self.revision)

    @field_validator("head", "shortlist")
    @classmethod
    def _check_file(cls, file: str | None, info: ValidationInfo) -> str | None:
        if file is None or (info.field_name, file) == ("head", "unfitted"):
            return file
        if not Path(file).expanduser().is_file():
            raise ValueError(f"there is no file {file}")
        return file


class TreeSettings(Section):
    name: str
    budget: Any = None  # `TreeSpec` checks these two, as it does for the API
    width: Any = None
    options: dict[str, Any] = Field(default={})

    @model_validator(mode="after")
    def _check(self) -> "TreeSettings":
        TreeSpec(self.name, self.budget, self.width, options=self.options).factory()
        return self


class RecordingsSettings(Section):
    folder: str
    batch_size: Count


class ServedChain(Section):
    """The key of a sweep that `diagnose` and `fit` take too."""

    served_chain: Size | None = None


class Settings(Section):
    # Users add keys of their own to interpolate from, and a preset may bring another study's.
    model_config = ConfigDict(extra="allow")

    study: str
    target: TargetSettings
    drafter: DrafterSettings
    tree: TreeSettings
    data: DataSettings
    sampling: Sampling
    baselines: Annotated[OneOrMore[str], BeforeValidator(lambda names: names or [])]
    batch_size: Size
    published: str | None
    recordings: RecordingsSettings
    split_by: OneOrMore[str] | None = None

    @classmethod
    def read(cls: type[AnySettings], values: Mapping[str, Any]) -> AnySettings:
        """From a resolved config. A bad value is refused in one line that names its key."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise DDTreeError(first_fault(error, values)) from None

    @property
    def tree_names(self) -> tuple[str, ...]:
        """All that the run may build, with "plain" if that is a baseline."""
        return self.tree.name, *self.baselines, *getattr(getattr(self, "sweep", None), "trees", ())

    @property
    def tree_spec(self) -> TreeSpec:
        return self.spec_of(self.tree.name, self.tree.budget, self.tree.width, self.drafter.block_size)

    def spec_of(self, tree: str, budget: Any = None, width: Any = None, block_size: Any = None) -> TreeSpec:
        """Any tree of the run. `tree.options` go to the configured one, at every size."""
        options = self.tree.options if tree == self.tree.name else {}
        return TreeSpec(tree, budget, width, block_size, options=options)

    def arm_spec(self, arm: str) -> TreeSpec:
        """The main job's tree or a baseline. A chain baseline takes the whole block, whatever the budget."""
        if arm == self.tree.name:
            return self.tree_spec
        return TreeSpec(arm, None if arm == "chain" else self.tree.budget, None, self.drafter.block_size)

    def changed(self: AnySettings, **groups: Mapping[str, Any]) -> AnySettings:
        """A copy with other values, as in `changed(sampling={"temperature": 1.0})`."""
        updates = {}
        for name, keys in groups.items():
            group = getattr(self, name)
            updates[name] = replace(group, **keys) if name == "sampling" else group.model_copy(update=keys)
        return self.model_copy(update=updates)

    def needed_drafter(self) -> str:
        """The drafter's checkpoint, for work that can't do without one."""
        if self.drafter.checkpoint is None:
            raise DDTreeError(f"{self.study} needs a drafter; set drafter.path")
        return self.drafter.checkpoint

    def plugin_config(self, budget: int | None, tree: str, **options: Any) -> dict[str, Any]:
        """The `--speculative-config` that serves the run's drafter with this tree."""
        self.needed_drafter()
        options = self.drafter.model_dump(include={"head", "block_size", "shortlist"}) | options
        options["options"] = self.spec_of(tree).options or None
        return speculative_config(self.drafter.path, self.drafter.revision, budget, tree=tree, **options)

    @model_validator(mode="after")
    def _choose_backend(self) -> "Settings":
        """`auto` becomes what it stands for, so that a run never resumes on the other."""
        target = self.target
        reason = self._obstacle_to_vllm()
        # Engine arguments ask for vLLM, so whatever stands in its way is then an error.
        if reason and (target.backend == "vllm" or target.vllm):
            raise ValueError(f"target.backend=vllm {reason}")
        if target.backend == "auto":
            takes_vllm = target.vllm or (not reason and installed_version())
            return self.changed(target={"backend": "vllm" if takes_vllm else "engine"})
        return self

    def _obstacle_to_vllm(self) -> str | None:
        """Why vLLM can't run this, as the end of a sentence."""
        if self.study not in VLLM_STUDIES:
            return f"is for the main job, sweep, fit and ablation, and not for {self.study}"
        if self.drafter.path in (None, "ngram"):
            return f"needs a block drafter, and drafter.path is {self.drafter.path or 'null'}"
        if self.target.device not in (None, "auto", "cuda"):
            return f"takes its GPUs from CUDA_VISIBLE_DEVICES, and target.device is {self.target.device}"
        return None

    @field_validator("baselines")
    @classmethod
    def _check_baselines(cls, baselines: list[str]) -> list[str]:
        for name in baselines:
            if name != "plain":
                TreeSpec(name).factory()
        return baselines
