"""A page of sections that opens offline, and its figures as files."""

import asyncio
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import plotly.graph_objects as go
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from plotly.offline import get_plotlyjs

from mechmask.errors import first_line
from mechmask.runs.results import PUBLISHED
from mechmask.storage.files import read_json, whole_file, write_json, write_text
from mechmask.terminal.progress import console
from mechmask.views.widgets import Widget

PNG_WIDTH = 1100
"""In pixels before scaling: about the width of a page's figures."""
_ATTENTION_HOVER = (
    "[`(${h.destIdx}, ${h.srcIdx})`,`Src: ${h.srcToken}`,`Dest: ${h.destToken} `,`Val: ${h.v}`]",
    "[`Query: ${h.destToken} (position ${h.destIdx})`,`Key: ${h.srcToken} (position ${h.srcIdx})`,"
    "`Attention: ${h.v.toFixed(3)}`]",
)
"""circuitsvis has no option for its hover, so this text in its bundle is replaced."""
_TEMPLATES = Environment(loader=PackageLoader("mechmask.views"), autoescape=True, undefined=StrictUndefined)


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Section:
    title: str = ""
    text: str = ""
    table: Table | None = None
    figure: go.Figure | None = None
    widgets: Sequence[Widget] = ()
    """They stand side by side."""
    file: str = ""
    """The name under which `Report.publish` also writes the figure."""
    folded: bool = False
    """A long table opens on a click."""


@dataclass(frozen=True, repr=False)
class Report:
    title: str
    summary: str = ""
    sections: Sequence[Section] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"{self.title}\n{self.summary}".strip()

    def html(self) -> str:
        """One document that makes no request. It carries each library that it needs, once."""
        bundles = []
        if any(section.figure is not None for section in self.sections):
            bundles.append(get_plotlyjs())
        if any(section.widgets for section in self.sections):
            bundles.append(_circuitsvis())
        template = _TEMPLATES.get_template("page.html")
        scripts = [Markup(bundle.replace("</script", "<\\/script")) for bundle in bundles]
        return template.render(report=self, bundles=scripts, figure_data=lambda figure: json.loads(figure.to_json()))

    def _repr_html_(self) -> str:
        """In a frame, so that the notebook's styles and module loader cannot reach it."""
        return f'<iframe srcdoc="{escape(self.html())}" style="width: 100%; height: 480px; border: 0"></iframe>'

    def save(self, path: str | Path) -> None:
        write_text(path, self.html())

    def publish(self, folder: Path, figures: bool = False) -> None:
        """Write `report.html` and, if asked, each named figure as HTML and PNG; then print what was found."""
        named = [section for section in self.sections if figures and section.file and section.figure is not None]
        _list_as_published(folder, ["report.html", *(f"{s.file}.{kind}" for s in named for kind in ("html", "png"))])
        self.save(folder / "report.html")
        for section in named:
            Report(section.title, section.text, [Section(figure=section.figure)]).save(folder / f"{section.file}.html")
        if named:
            _write_pngs({folder / f"{section.file}.png": section.figure for section in named})
        console.print(f"\n{self.summary}\n\nThe report is {folder / 'report.html'}")


def _list_as_published(folder: Path, names: list[str]) -> None:
    """So that a run which hides its data can take back the pages of one that showed it."""
    listing = folder / PUBLISHED
    if listing.parent.is_dir():
        write_json(listing, sorted({*names, *(read_json(listing, [str]) if listing.exists() else [])}))


def _circuitsvis() -> str:
    spec = find_spec("circuitsvis")  # found without importing it, which would load its CDN code
    assert spec and spec.origin
    bundle = (Path(spec.origin).parent / "dist" / "cdn" / "iife.js").read_text(encoding="utf-8")
    return bundle.partition("//# sourceMappingURL")[0].replace(*_ATTENTION_HOVER)


def _write_pngs(figures: dict[Path, go.Figure]) -> None:
    try:
        import kaleido

        async def export() -> None:
            async with kaleido.Kaleido(mathjax=False) as browser:  # MathJax would come from a CDN
                for path, figure in figures.items():
                    size = {"format": "png", "width": PNG_WIDTH, "height": figure.layout.height, "scale": 1.5}
                    with whole_file(path) as draft:
                        draft.write_bytes(await browser.calc_fig(figure, size))

        with ThreadPoolExecutor(1) as thread:  # a notebook's own thread already runs an event loop
            thread.submit(asyncio.run, export()).result()
    except Exception as error:  # the results are safe by now, and kaleido's failures are of many kinds
        console.print(
            f"The PNGs were not written ({first_line(error)}). They need Chrome or Chromium, and kaleido: "
            'pip install ".[png]". Then run the same command again.'
        )
