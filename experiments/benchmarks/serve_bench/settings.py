"""The keys of `serve_bench`."""

import shlex
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from ddtree.experiments.harness.schema import Count, Section
from ddtree.experiments.harness.settings import Settings

TableRow = Annotated[list[NonNegativeInt], Field(min_length=3, max_length=3)]


class ServeSection(Section):
    arms: list[str]
    table: list[TableRow] | None = None
    probabilistic: bool = False
    concurrency: list[Count]
    contexts: list[Count | None] = Field(default=[None])
    repeats: Count
    args: str | list[Any] | None
    speculation: dict[str, Any]
    url: str | None = None
    start_timeout: Count

    @property
    def words(self) -> list[str]:
        """`args`, as words of a command."""
        if isinstance(self.args, list):
            return [str(word) for word in self.args]
        return shlex.split(self.args or "")

    @field_validator("arms", "concurrency", "contexts")
    @classmethod
    def _check_list(cls, values: list[Any]) -> list[Any]:
        if not values or len(set(values)) < len(values):
            raise ValueError("must be a list without repeats")
        return values

    @field_validator("url")
    @classmethod
    def _base_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        address = urlsplit(url)
        if address.scheme not in ("http", "https") or "@" in address.netloc:
            raise ValueError("serve.url must be like http://127.0.0.1:8000; put a key in OPENAI_API_KEY")
        return url.rstrip("/").removesuffix("/v1")


class ServeBenchSettings(Settings):
    serve: ServeSection

    @model_validator(mode="after")
    def _refuse_what_a_server_would_ignore(self) -> "ServeBenchSettings":
        if self.data.row_settings:
            raise ValueError("serve_bench sends every request with sampling.*; drop data.row_settings")
        if self.data.answers == "logged":
            raise ValueError("serve_bench times a server's own answers; drop data.answers")
        if self.drafter.min_confidence:
            raise ValueError("the plugin uses no confidence head; drop drafter.min_confidence")
        return self
