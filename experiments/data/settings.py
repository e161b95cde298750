"""The `data.*` keys."""

import io
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictStr, field_validator

Count = Annotated[int, Field(strict=True, ge=1, lt=2**63)]


class DataSettings(BaseModel):
    """Values keep the form that they were given in, so that a dump equals the settings that a run saved."""

    # Hydra reads a file called 2024 as a number.
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    path: str | list[str] | None = None
    sets: str | list[str] | None = []
    limit: Count | None = None  # rows per file or set
    shuffle: Annotated[int, Field(strict=True, ge=0)] | None = None  # a seed
    turns: Count | None = 1  # per row; None is all of them
    field: StrictStr | None = None
    encoding: StrictStr | None = None
    chat: StrictBool = True
    chat_template_kwargs: dict[str, Any] = {"enable_thinking": None}
    row_settings: StrictBool = False
    answers: Literal["generated", "logged"] = "generated"

    def for_file(self, path: str) -> "DataSettings":
        """The settings that read every row of one file, in order, and no turn that would need decoding."""
        turns = self.turns if self.answers == "logged" else 1
        return self.model_copy(update={"path": path, "limit": None, "shuffle": None, "turns": turns})

    @property
    def files(self) -> list[Path]:
        return [Path(name).expanduser() for name in _as_list(self.path)]

    @property
    def set_names(self) -> list[str]:
        return list(dict.fromkeys(_as_list(self.sets)))

    @property
    def enable_thinking(self) -> bool | None:
        return self.chat_template_kwargs.get("enable_thinking")

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str | None) -> str | None:
        try:
            io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
        except LookupError:
            raise ValueError("must be a name such as cp1251") from None
        return encoding

    @field_validator("chat_template_kwargs")
    @classmethod
    def _check_thinking(cls, kwargs: dict[str, Any]) -> dict[str, Any]:
        # Hydra reads `no` and `off` as text, which a template takes as true.
        if not isinstance(kwargs.get("enable_thinking"), bool | None):
            raise ValueError("must have true, false or null for enable_thinking")
        return kwargs


def _as_list(names: str | list[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else names or []
