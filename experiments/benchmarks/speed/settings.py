"""The keys of the speed benchmark."""

from typing import Annotated, Literal

from pydantic import Field, model_validator

from ddtree.experiments.harness.schema import Count, OneOrMore, Section
from ddtree.experiments.harness.settings import Settings

PromptAndOutputTokens = Annotated[list[Count], Field(min_length=2, max_length=2)]
Rival = Literal["chain", "ddtree", "transformers", "llama.cpp"]


class SpeedSection(Section):
    rivals: OneOrMore[Rival] | None = None
    repeats: Count
    pilot: str | list[str] | None = None
    llama_server: str
    profiles: list[PromptAndOutputTokens]

    def has(self, rival: str) -> bool:
        return self.rivals is None or rival in self.rivals


class SpeedSettings(Settings):
    speed: SpeedSection

    @model_validator(mode="after")
    def _check_speed(self) -> "SpeedSettings":
        if self.sampling.temperature or self.batch_size != 1 or self.drafter.path is None:
            raise ValueError("the speed benchmark needs a drafter, sampling.temperature=0 and batch_size=1")
        if self.data.row_settings or self.data.answers == "logged":
            raise ValueError("the speed benchmark takes neither data.row_settings nor data.answers=logged")
        return self
