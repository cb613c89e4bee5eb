"""The look that all plots share, and how they are saved. They are drawn at the size that a paper prints them."""

import base64
import io
import math
import re
import textwrap
import warnings
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import wraps
from typing import Any, NamedTuple

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from compress.console import printable
from compress.report.machines import Group

COLUMN, PAGE = 3.25, 6.75  # inches, in a two-column paper
DPI = 240
MOST_PANELS = 12
SMALL = 7  # points, for the text inside a plot
GREY, PALE = "#666666", "#dddddd"
SETTINGS: Any = {
    "text.parse_math": False,
    "text.usetex": False,  # whatever the user's own settings say, names are not given to TeX
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "savefig.bbox": None,
    "svg.hashsalt": "compress",
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "font.size": 7.5,
    "axes.titlesize": 7.5,
    "axes.titleweight": "bold",
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": SMALL,
    **{f"{axis}tick.labelsize": SMALL for axis in "xy"},
    **{f"{axis}tick.major.width": 0.6 for axis in "xy"},
    **{f"{axis}tick.major.size": 2.5 for axis in "xy"},
}


class Look(NamedTuple):
    colour: str
    marker: str


# Okabe and Ito's palette, which colour-blind readers can tell apart.
PLAIN = Look("#000000", "o")
LOOKS: dict[tuple[str, ...], Look] = {
    ("ghost",): Look("#56B4E9", "s"),
    ("ghost-pe",): Look("#0072B2", "D"),
    ("ghost-pc",): Look("#009E73", "^"),
    ("micro",): Look("#E69F00", "v"),
    ("l1",): Look("#D55E00", "P"),
    ("width",): Look("#888888", "X"),
    ("plan",): Look("#CC79A7", "*"),
}
# For other networks and combinations of methods. The colours are Tol's.
SPARE_COLOURS = ("#882255", "#999933", "#332288", "#44AA99", "#CC6677", "#117733", "#AA4499")
SPARE_MARKERS = "<>phd"


def looks(group: Group) -> dict[str, Look]:
    """By model. A method has the same marker in every report, and the same colour unless two models share it."""
    found: dict[str, Look] = {}
    for analysis in (group.main, *group.analyses.values()):
        for entry in analysis.models:
            checksum = zlib.crc32(repr(entry.methods or entry.name).encode())
            spare = Look(SPARE_COLOURS[checksum % len(SPARE_COLOURS)], SPARE_MARKERS[checksum % len(SPARE_MARKERS)])
            is_plain = not entry.methods and entry is analysis.baseline_of(entry.name)
            own = PLAIN if is_plain else LOOKS.get(entry.methods, spare)
            taken = {look.colour for look in found.values()}
            colour = next((each for each in (own.colour, *SPARE_COLOURS) if each not in taken), own.colour)
            found.setdefault(group.name_of(entry), own._replace(colour=colour))
    return found


def styled[**P, T](draw: Callable[P, T]) -> Callable[P, T]:
    @wraps(draw)
    def in_style(*arguments: P.args, **options: P.kwargs) -> T:
        with mpl.rc_context(SETTINGS), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            return draw(*arguments, **options)

    return in_style


def shortened(text: str, length: int) -> str:
    """Names tend to differ at their ends, so it is the middle that goes."""
    text, head = printable(text), (length - 1) // 2
    return text if len(text) <= length else f"{text[:head]}…{text[head + 1 - length :]}"


def wrapped(text: str, width: int = 18) -> str:
    """A long combination of methods breaks between them."""
    text = shortened(text, 2 * width - 4)
    parts = re.split(r"(?<=.)(?=\+)", text, maxsplit=1) if len(text) > 2 * width // 3 else [text]
    return "\n".join(textwrap.fill(part, width) for part in parts)


def panels(count: int, height: float, *, in_a_column: int = 1, **shared: Any) -> tuple[Figure, list[Axes]]:
    """A column wide if they fit in one side by side, and otherwise a page. `height` is of each row."""
    rows = math.ceil(count / (2 * in_a_column + 1))
    figure = Figure((COLUMN if count <= in_a_column else PAGE, rows * height), layout="constrained")
    grid = list(figure.subplots(rows, math.ceil(count / rows), squeeze=False, **shared).flat)
    for spare in grid[count:]:
        spare.remove()
    return figure, grid[:count]


def cpu_panels(group: Group, machines: list[str], height: float, **shared: Any) -> tuple[Figure, dict[str, Axes]]:
    """One for each machine, under its title if the report has several."""
    several = len(group.analyses) > 1
    figure, grid = panels(min(len(machines), MOST_PANELS), height + 0.15 * several, **shared)
    by_machine = dict(zip(machines, grid, strict=False))
    for machine, axes in by_machine.items():
        axes.set_title(printable(group.titles[machine]) if several else "")
    return figure, by_machine


def fix_layout(figure: Figure) -> None:
    """From here on, the panels keep their places and sizes, so that text can be fitted to them."""
    figure.draw_without_rendering()
    figure.set_layout_engine(None)


def where(group: Group, machines: list[str]) -> str:
    """A caption's sentence on the CPUs of its figure."""
    if len(group.analyses) == 1:
        return f"Timed on {machines[0]}."
    left_out = f"Only the first {MOST_PANELS} of {len(machines)} CPUs are shown." * (len(machines) > MOST_PANELS)
    return f"{group.key} {left_out}".strip()


@dataclass
class Picture:
    name: str  # the stem of its files
    caption: str
    width: float  # in inches
    files: Mapping[str, bytes]  # by suffix

    @classmethod
    def of(cls, name: str, caption: str, figure: Figure, vector: bool = True) -> "Picture":
        def saved(suffix: str, **options: Any) -> bytes:
            figure.savefig(buffer := io.BytesIO(), format=suffix, **options)
            return buffer.getvalue()

        files = {"png": saved("png", dpi=DPI)}
        figure.set_layout_engine(None)  # it is laid out by now
        if vector:
            files["svg"] = saved("svg", metadata={"Date": None})
            files["pdf"] = saved("pdf", metadata={"CreationDate": None})
        return cls(name, caption.strip(), figure.get_figwidth(), files)

    @property
    def is_wide(self) -> bool:
        return self.width > COLUMN

    @property
    def uri(self) -> str:
        kind, content = ("svg+xml", self.files["svg"]) if "svg" in self.files else ("png", self.files["png"])
        return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
