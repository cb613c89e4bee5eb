"""A whole report: sections of tables and plots, written in every format."""

import io
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL import Image

from compress.console import say
from compress.files import write_bytes, write_text
from compress.report import as_json as facts
from compress.report import formats, headline, machines, plots, tables
from compress.report.machines import Group
from compress.report.style import Picture
from compress.report.table import Table
from compress.store import results
from compress.store.results import Result

MAX_LOSS = 1.0
MOST_PLOTTED = 3  # sections; plots take most of a report's time
MOST_PIXELS = 1 << 24
EXTRA_PICTURES = {"samples": "Sample detections", "frontier": "The search's frontier"}  # that a run's folder may hold


@dataclass
class Section:
    title: str
    answer: str
    conditions: str
    summary: list[Table]
    details: list[Table]
    pictures: list[Picture]
    data: list[dict[str, Any]]
    recommendation: dict[str, Any] | None

    @property
    def tables(self) -> list[Table]:
        return self.summary + self.details

    @property
    def digest(self) -> list[str | Table]:
        """What the terminal shows."""
        return [self.conditions, *self.summary, self.answer]


def _section(group: Group, prefix: str, max_loss: float, plotted: bool) -> Section:
    analysis = group.main
    summary = [*tables.summary(analysis), *(machines.across(group) if len(group.analyses) > 1 else ())]
    details = [machines.macs_as_a_guide(group), tables.latency(group.analyses), machines.described(group)]
    named = ([replace(t, name=prefix + t.name) for t in part if len(t.header) > 1] for part in (summary, details))
    return Section(
        analysis.subject,
        headline.answer(analysis, max_loss),
        tables.conditions(analysis),
        next(named),
        next(named),
        plots.pictures(group, prefix) if plotted else [],
        [facts.as_json(each) for each in group.analyses.values()],
        facts.recommendation(analysis, max_loss),
    )


def save_picture(picture: Picture, folder: Path) -> None:
    for suffix, content in (("png", picture.png), ("svg", picture.svg)):
        if content:
            write_bytes(folder / f"{picture.name}.{suffix}", content)


def _redrawn(file: Path) -> bytes | None:
    """A folder may be a stranger's, and a report is passed on. So only pixels are taken, and no link is followed."""
    if not file.is_file():
        return None
    unreadable = suppress(OSError, ValueError, SyntaxError, Image.DecompressionBombError)
    if not file.is_symlink():
        with unreadable, Image.open(file, formats=["PNG"]) as image:
            if image.width * image.height <= MOST_PIXELS:
                image.convert("RGB").save(content := io.BytesIO(), "PNG", icc_profile=None)
                return content.getvalue()
    say(f"{file} is left out: it is not a plain PNG file of a plot's size.")
    return None


def compose(paths: Sequence[Path], max_loss: float = MAX_LOSS) -> list[Section]:
    """From result files and run folders. Results that cannot be compared get a section each."""
    found: dict[Path, Result] = {path.resolve(): results.read(path) for path in paths}
    groups, folders, sections = machines.comparable(found.values()), {id(r): p for p, r in found.items()}, []
    if len(groups) > 1:
        plotted = f" The first {MOST_PLOTTED} have plots." * (len(groups) > MOST_PLOTTED)
        say(f"The results differ in model, data, size, threads or batch, so they form {len(groups)} sections.{plotted}")
    for place, group in enumerate(groups):
        prefix = f"{place + 1}-" * (len(groups) > 1)
        sections.append(_section(group, prefix, max_loss, place < MOST_PLOTTED))
        for name, title in EXTRA_PICTURES.items():
            pictures = (_redrawn(folders[id(result)] / f"{name}.png") for result in group.results)
            if png := next(filter(None, pictures), None):
                sections[-1].pictures.append(Picture(prefix + name, title, png))
    return sections


def as_json(sections: list[Section]) -> dict[str, Any]:
    return {
        "sections": [
            {"title": each.title, "answer": each.answer, "recommendation": each.recommendation, "results": each.data}
            for each in sections
        ]
    }


def write(sections: list[Section], folder: Path) -> None:
    for suffix in ("md", "html", "tex"):
        write_text(folder / f"report.{suffix}", formats.render(suffix, sections=sections))
    write_text(folder / "report.json", json.dumps(as_json(sections)) + "\n")
    for section in sections:
        for table in section.tables:
            write_text(folder / f"{table.name}.csv", formats.as_csv(table))
        for picture in section.pictures:
            save_picture(picture, folder)
