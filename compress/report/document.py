"""A whole report: sections of tables and plots, written in every format."""

import io
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL import Image

from compress.console import say
from compress.files import write_bytes, write_text
from compress.report import as_json as facts
from compress.report import bars, cpu_tables, curves, formats, frontier, headline, machines, summary, tables, trade_offs
from compress.report.machines import Group
from compress.report.style import COLUMN, PAGE, Picture
from compress.report.table import Table
from compress.store import results
from compress.store.results import Result

MAX_LOSS = 1.0
MOST_PLOTTED = 3  # sections; plots take most of a report's time
MOST_PIXELS = 1 << 24
# That a run's folder may hold, each with its caption and width.
EXTRA_PICTURES = {
    "samples": ("Detections in held-out images, beside the maps that they were read from.", PAGE),
    "frontier": (frontier.CAPTION, COLUMN),
}


@dataclass
class Section:
    title: str
    answer: str
    conditions: str
    tables: list[Table]  # the summary first
    pictures: list[Picture]
    data: list[dict[str, Any]]
    recommendation: dict[str, Any] | None

    @property
    def digest(self) -> list[str | Table]:
        """What the terminal shows."""
        return [self.conditions, self.tables[0], self.answer]


def _pictures(group: Group, max_loss: float) -> Iterator[Picture | None]:
    rows = summary.rows(group)
    for precision in dict.fromkeys(row.precision for row in rows):
        compared = [row for row in rows if row.precision == precision]
        if len(compared) > 1 or len(group.names) == 1:  # a search times only its original in fp32
            yield trade_offs.accuracy_against_latency(group, compared, max_loss)
            yield bars.latency(group, compared)
            yield bars.kernels(group, compared)
    yield trade_offs.accuracy_against_macs(group)
    yield curves.training(group)
    yield curves.precision_against_recall(group)


def _section(group: Group, max_loss: float, plotted: bool) -> Section:
    analysis = group.main
    several = len(group.analyses) > 1
    where = f", on {group.main_title}" * several
    details = [replace(table, title=table.title + where) for table in tables.in_detail(analysis)]
    details += cpu_tables.in_detail(group)
    return Section(
        analysis.subject,
        headline.answer(analysis, max_loss),
        tables.conditions(analysis, machine="each CPU" if several else None),
        [summary.table(group), *(table for table in details if len(table.header) > table.keys)],
        list(filter(None, _pictures(group, max_loss))) if plotted else [],
        [facts.as_json(each) for each in group.analyses.values()],
        facts.recommendation(analysis, max_loss),
    )


def save_picture(picture: Picture, folder: Path) -> None:
    for suffix, content in picture.files.items():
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


def _extra_pictures(folders: Sequence[Path]) -> Iterator[Picture]:
    for name, (caption, width) in EXTRA_PICTURES.items():
        found = (_redrawn(folder / f"{name}.png") for folder in folders)
        if png := next(filter(None, found), None):
            yield Picture(name, caption, width, {"png": png})


def compose(paths: Sequence[Path], max_loss: float = MAX_LOSS) -> list[Section]:
    """From result files and run folders. Results that cannot be compared get a section each."""
    found: dict[Path, Result] = {path.resolve(): results.read(path) for path in paths}
    path_of = {id(result): path for path, result in found.items()}
    groups, sections = machines.comparable(found.values()), []
    if len(groups) > 1:
        plotted = f" The first {MOST_PLOTTED} have plots." * (len(groups) > MOST_PLOTTED)
        say(f"The results differ in model, data, size, threads or batch, so they form {len(groups)} sections.{plotted}")
    for place, group in enumerate(groups):
        section = _section(group, max_loss, place < MOST_PLOTTED)
        section.pictures += _extra_pictures([path_of[id(result)] for result in group.results])
        if len(groups) > 1:
            parts: list[Table | Picture] = [*section.tables, *section.pictures]
            for part in parts:
                part.name = f"{place + 1}-{part.name}"
        sections.append(section)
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
