"""The keys of the speed benchmark."""

from typing import Annotated

from pydantic import Field, model_validator

from ddtree.experiments.harness.schema import Count, Section
from ddtree.experiments.harness.settings import Settings

PromptAndOutputTokens = Annotated[list[Count], Field(min_length=2, max_length=2)]


class SpeedSection(Section):
    repeats: Count = 3
    pilot: str | list[str] | None = None
    llama_server: str = "llama-server"
    profiles: list[PromptAndOutputTokens] = Field(default=[[200, 64], [2000, 640]])


class SpeedSettings(Settings):
    speed: SpeedSection = SpeedSection()

    @model_validator(mode="after")
    def _check_speed(self) -> "SpeedSettings":
        if self.sampling.temperature or self.batch_size != 1 or self.drafter.path is None:
            raise ValueError("the speed benchmark needs a drafter, sampling.temperature=0 and batch_size=1")
        if self.data.row_settings or self.data.answers == "logged":
            raise ValueError("the speed benchmark takes neither data.row_settings nor data.answers=logged")
        return self
