"""The look that all plots share, and how they are saved."""

import base64
import io
import textwrap
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from compress.console import printable
from compress.store.results import Entry

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = {
    (): "#000000",
    ("ghost",): "#56B4E9",
    ("ghost-pe",): "#0072B2",
    ("ghost-pc",): "#009E73",
    ("micro",): "#E69F00",
    ("l1",): "#D55E00",
    ("width",): "#999999",
    ("plan",): "#CC79A7",
}
SPARE = ("#882255", "#999933", "#332288", "#117733")  # Tol's, for other networks and combinations of methods
MARKERS = "osD^vP*X<>hp"
SETTINGS: Any = {
    "text.parse_math": False,
    "svg.hashsalt": "compress",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "axes.titlesize": 11,
    "font.size": 9.5,
}


def looks(entries: Sequence[Entry]) -> list[dict[str, Any]]:
    """A colour for each method, and a marker for each model."""
    spare, others = cycle(SPARE), dict[object, str]()
    found = []
    for entry, marker in zip(entries, cycle(MARKERS)):
        known = entry.methods in COLOURS and (entry.methods or entry is entries[0])
        if not known and (key := entry.methods or entry.name) not in others:
            others[key] = next(spare)
        found.append({"color": COLOURS[entry.methods] if known else others[key], "marker": marker})
    return found


def wrapped(text: str, width: int = 24) -> str:
    return textwrap.fill(printable(text), width, max_lines=3, placeholder="…")


def chart(title: str, x: str, y: str, height: float = 4.0) -> Axes:
    axes = Figure((7, height), layout="constrained").subplots()
    axes.set(xlabel=x, ylabel=y)
    axes.figure.suptitle(wrapped(title, 80))
    return axes


def legend(axes: Axes, entries: dict[str, Any]) -> None:
    """Beside the plot, where it covers nothing. Passing the labels keeps those that start with an underscore."""
    labels = [f"\N{ZERO WIDTH SPACE}{wrapped(label)}" for label in entries]
    axes.figure.legend(list(entries.values()), labels, loc="outside right center")


@dataclass(frozen=True)
class Picture:
    name: str
    title: str
    png: bytes
    svg: bytes | None = None

    @classmethod
    def of(cls, name: str, figure: Any, vector: bool = True) -> "Picture":
        def saved(kind: str, **options: Any) -> bytes:
            buffer = io.BytesIO()
            with warnings.catch_warnings(action="ignore"):  # about glyphs that the font lacks
                figure.savefig(buffer, format=kind, **options)
            return buffer.getvalue()

        png = saved("png", dpi=120)
        figure.set_layout_engine("none")  # it is laid out by now
        return cls(name, figure.get_suptitle(), png, saved("svg", metadata={"Date": None}) if vector else None)

    @property
    def uri(self) -> str:
        return f"data:image/{'svg+xml' if self.svg else 'png'};base64,{base64.b64encode(self.svg or self.png).decode()}"
