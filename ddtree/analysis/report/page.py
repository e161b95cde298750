"""A report's parts, and the files that it becomes."""

import base64
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import jinja2
from matplotlib.figure import Figure
from pydantic import TypeAdapter

from ddtree.files import write_text

from .style import save
from .tables import Table

Result = TypeVar("Result")

RESULT_FORMAT = 1  # of the JSON files that reports are made from
FOLDED_ROWS = 20  # a longer table starts closed

PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{{ report.title }}</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff; max-width: 64rem;
       margin: 1.2rem auto; padding: 0 1rem; }
h1 { font-size: 1.4rem; margin: 0; overflow-wrap: anywhere; }
h2 { font-size: 1.2rem; margin: 1.6rem 0 .6rem; border-bottom: 1px solid #ccc; }
p { margin: .5rem 0; overflow-wrap: anywhere; }
img { max-width: 100%; display: block; margin: 1rem 0; }
pre { font-size: .8rem; background: #f3f3f3; padding: .6rem; white-space: pre-wrap; overflow-wrap: anywhere; }
.table { overflow-x: auto; }
table { border-collapse: collapse; font-size: .8rem; font-variant-numeric: tabular-nums; }
th, td { padding: .15rem .6rem; text-align: left; border-bottom: 1px solid #ddd; }
td { white-space: pre; }
summary { cursor: pointer; color: #555; font-size: .9rem; }
</style>
</head>
<body>
<h1>{{ report.title }}</h1>
{% for chapter in report.chapters %}
<h2>{{ chapter.title }}</h2>
{% for line in chapter.text %}
<p>{{ line }}</p>
{% endfor %}
{% for line in chapter.code %}
<pre>{{ line }}</pre>
{% endfor %}
{% if chapter.figure %}
<img alt="{{ chapter.title }}" width="{{ (chapter.figure.get_figwidth() * 140) | int }}"
     src="data:image/png;base64,{{ images[chapter.name] }}">
{% endif %}
{% if chapter.table %}
<details{{ ' open' if chapter.table.rows | length <= folded else '' }}>
<summary>tables/{{ chapter.name }}.csv</summary>
<div class="table"><table>
<tr>{% for name in chapter.table.columns %}<th>{{ name }}</th>{% endfor %}</tr>
{% for row in chapter.table.cells() %}
<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}
</table></div>
</details>
{% endif %}
{% endfor %}
</body>
</html>
"""


@dataclass(frozen=True)
class Chapter:
    name: str  # of its figure's and its table's files
    title: str
    text: Sequence[str] = ()
    figure: Figure | None = None
    table: Table | None = None
    code: Sequence[str] = ()


@dataclass(frozen=True)
class Report:
    title: str
    chapters: Sequence[Chapter]

    def text(self) -> str:
        """All but the figures, for a terminal."""
        lines = []
        wrapper = textwrap.TextWrapper(108, "  ", "    ", break_on_hyphens=False)
        for chapter in self.chapters:
            lines += ["", chapter.title, *map(wrapper.fill, chapter.text)]
            lines += ["", chapter.table.text()] if chapter.table else []
            lines += chapter.code
        return "\n".join(lines).strip()

    def write(self, folder: Path, page: bool = True) -> None:
        """Figures as PNG and PDF, tables in three formats and, with `page`, a self-contained report.html."""
        folder.mkdir(parents=True, exist_ok=True)
        images = {}
        for chapter in self.chapters:
            if chapter.figure:
                save(chapter.figure, folder / chapter.name)
                png = (folder / f"{chapter.name}.png").read_bytes()
                images[chapter.name] = base64.b64encode(png).decode()
            if table := chapter.table:
                for suffix, text in (("csv", table.csv()), ("md", table.markdown()), ("tex", table.latex())):
                    write_text(folder / "tables" / f"{chapter.name}.{suffix}", text)
        if page:
            template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(PAGE)
            write_text(
                folder / "report.html", template.render(report=self, images=images, folded=FOLDED_ROWS)
            )


def from_stored(
    kind: type[Result], report: Callable[[Result], Report]
) -> Callable[[Mapping[str, Any]], Report]:
    """`report`, for the content of a result's file."""
    return lambda content: report(TypeAdapter(kind).validate_python(content))


def thinking_mode(enable_thinking: bool | None) -> str:
    return {True: "on", False: "off", None: "the chat template's default"}[enable_thinking]
