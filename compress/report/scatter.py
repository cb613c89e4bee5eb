"""Scores against a cost, with each point labelled where it stands."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator
from matplotlib.transforms import Affine2D, Transform

from compress.report import placing
from compress.report.style import GREY, SMALL, Look, fix_layout
from compress.report.summary import runtime_title

HEIGHT = 2.5  # inches
MARKER_SIZE = 5.5
MARKER_SCALES = {"*": 1.7, "P": 1.2, "X": 1.2, "D": 0.88, "s": 0.92, "^": 1.15, "v": 1.15}  # so that all weigh the same
RIM = 3.5  # by which a marker outgrows one that would hide it
BACKING = {"facecolor": "white", "pad": 0.3, "lw": 0, "alpha": 0.85}  # of a text that a line may run through
PADDING = np.array([2.0, 1.5])  # around a label
STEPS_IN_A_DECADE = ((1,), (1, 3), (1, 2, 5), (1, 2, 3, 5), (1, 1.5, 2, 3, 5, 7))
ROOM = 0.17  # beside the outermost points, as a share of the distance between them
LEAST_RATIO = 1.5  # of the costs, that the room is worked out from
CHARACTER = 0.024  # its width in a tick's label, as a share of the axis
FAR_BELOW = 5.0  # the fewest points of score at which the axis is broken
LEAST_RANGE = 1.0  # of the scores, so that a trifle does not fill the plot
HEADROOM = 0.28  # of that range, for a label above the best point
STRIP = 0.13  # the share of the axis that lies below a break


@dataclass(frozen=True)
class Point:
    label: str
    x: float
    score: float
    look: Look
    margin: float = 0  # of the score, either way
    hollow: bool = False
    bold: bool = False

    @property
    def bar(self) -> tuple[float, float]:
        if not self.margin:  # the score of a user's own function need not be a percentage
            return self.score, self.score
        return max(0, self.score - self.margin), min(100, self.score + self.margin)


@dataclass(frozen=True)
class Scale:
    """The axis of scores. Points below `floor` lie in a strip under a break, so that they do not squash the others."""

    floor: float
    top: float
    is_broken: bool
    is_percentage: bool

    @classmethod
    def of(cls, points: Sequence[Point], levels: Sequence[float]) -> "Scale":
        """It shows the `levels`, and at least half of the points."""

        def extent(shown: Sequence[Point]) -> tuple[float, float]:
            ends = [*levels, *(end for point in shown for end in point.bar)]
            return min(ends), max(ends)

        shown = ranked = sorted(points, key=lambda point: -point.score)
        for count in range(len(ranked) // 2 + 1, len(ranked)):
            low, high = extent(ranked[:count])
            if low - ranked[count].score > max(FAR_BELOW, high - low):
                shown = ranked[:count]
                break
        low, high = extent(shown)
        span = max(high - low, LEAST_RANGE)
        floor = (low + high) / 2 - 0.58 * span
        top = max(floor + 1.16 * span, max(point.score for point in shown) + HEADROOM * span)
        return cls(floor, top, len(shown) < len(ranked), all(0 <= round(point.score, 2) <= 100 for point in points))

    @property
    def bottom(self) -> float:
        return self.floor - self.is_broken * (self.top - self.floor) * STRIP / (1 - STRIP)

    def shown(self, point: Point) -> Point:
        if point.score >= self.floor:
            return point
        label = f"{point.label}: {point.score:.1f}"
        return replace(point, label=label, score=(self.bottom + self.floor) / 2, margin=0)

    def apply(self, axes: Axes) -> None:
        low, high = (max(0, self.floor), min(100, self.top)) if self.is_percentage else (self.floor, self.top)
        ticks = MaxNLocator(7, steps=[1, 2, 5, 10]).tick_values(low, high)
        clear_of_break = low + self.is_broken * 0.04 * (high - low)
        axes.set_yticks([tick for tick in ticks if clear_of_break <= round(tick, 6) <= high])
        axes.set_ylim(self.bottom, self.top)
        axes.spines.left.set_bounds(self.bottom if self.is_broken else low, high)
        if self.is_broken:
            axes.axhspan(self.bottom, self.floor, color="#f2f2f2", lw=0, zorder=0)
            slash = [(-1, -0.45), (1, 0.45)]
            heights = STRIP + np.array([-0.01, 0.01])
            axes.plot(
                [0, 0], heights, ls="", marker=slash, color="black", mew=0.6, clip_on=False, transform=axes.transAxes
            )


def _ticks(low: float, high: float) -> list[float]:
    """The fullest set of round numbers whose labels stay apart on a logarithmic axis."""
    locators = [
        *(LogLocator(subs=steps, numticks=99) for steps in STEPS_IN_A_DECADE),
        *(MaxNLocator(count, steps=[1, 2, 5, 10]) for count in (3, 5, 8, 11)),
    ]
    sets = ([tick for tick in locator.tick_values(low, high) if low <= tick <= high] for locator in locators)

    def fits(ticks: list[float]) -> bool:
        return all(math.log(b / a, high / low) > CHARACTER * (len(f"{b:,g}") + 2) for a, b in pairwise(ticks))

    return max(filter(fits, sets), key=len, default=[])


def cost_axis(axes: Axes, costs: Sequence[float], room_on_right: float = ROOM) -> None:
    """Logarithmic, so that a speed-up is the same length anywhere."""
    ratio = max(max(costs) / min(costs), LEAST_RATIO)
    low, high = min(costs) / ratio**ROOM, max(costs) * ratio**room_on_right
    axes.set(xscale="log", xlim=(low, high))
    axes.set_xticks(ticks := _ticks(low, high), [f"{tick:,g}" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())


def on_runtime(runtime: str) -> str:
    """The lower lines of a label. They are narrow, since a wide label seems to belong to a neighbour too."""
    return "\n" + textwrap.fill(f"on {runtime_title(runtime)}", 12)


def level(axes: Axes, score: float) -> None:
    axes.axhline(score, color=GREY, lw=0.6, ls=(0, (4, 2)), zorder=1)


def note(axes: Axes, text: str, score: float, colour: str) -> None:
    """At the right edge, just below a score, or above one that is near the bottom."""
    bottom, top = axes.get_ylim()
    is_below = score - bottom > 0.09 * (top - bottom)
    offset, side, backing = ((-1, -2), "top", BACKING) if is_below else ((-1, 1), "bottom", None)
    look: dict[str, Any] = {"ha": "right", "va": side, "size": SMALL, "color": colour, "bbox": backing}
    axes.annotate(text, (1, score), offset, axes.get_yaxis_transform(), "offset points", **look)


def speedup_arrow(axes: Axes, before: Point, after: Point) -> None:
    """Above the plot, where it covers nothing, with a guide down to each point."""
    above, height = axes.get_xaxis_transform(), 1.02
    arrow = {"arrowstyle": "-|>", "color": "black", "lw": 0.8, "shrinkA": 0, "shrinkB": 0, "mutation_scale": 7}
    axes.annotate("", (after.x, height), (before.x, height), above, arrowprops=arrow, annotation_clip=False)
    middle, text = (math.sqrt(before.x * after.x), height), f"{before.x / after.x:.2f}× as fast"
    axes.annotate(
        text, middle, (0, 3), above, "offset points", ha="center", va="bottom", weight="bold", annotation_clip=False
    )
    bottom, top = axes.get_ylim()
    for point in (before, after):
        ends = [max(point.score, bottom), bottom + height * (top - bottom)]
        axes.plot([point.x] * 2, ends, color=GREY, lw=0.5, ls=(0, (1, 2)), clip_on=False, zorder=1)
    axes.set_title(axes.get_title(), pad=20)


def _in_points(axes: Axes) -> Transform:
    """From the plot's own coordinates."""
    return axes.transData + Affine2D().scale(72 / axes.figure.dpi)


def _lines_as_dots(axes: Axes) -> np.ndarray:
    dots = [np.empty((0, 2))]
    for line in axes.lines:
        corners = line.get_transform().transform(line.get_path().vertices) * 72 / axes.figure.dpi
        dots += [np.linspace(a, b, 2 + int(np.linalg.norm(b - a) / 3)) for a, b in pairwise(corners)]
    return np.concatenate(dots)


def _marker_sizes(points: Sequence[Point], centres: np.ndarray) -> np.ndarray:
    """No marker is moved. One that would be hidden grows until its rim shows."""
    sizes = np.full(len(points), MARKER_SIZE)
    for own in range(len(points)):
        distances = np.linalg.norm(centres[:own] - centres[own], axis=1)
        sizes[own] = np.max(sizes[:own] + RIM - distances, initial=MARKER_SIZE, where=distances < RIM)
    return sizes


def _mark(axes: Axes, point: Point, size: float) -> None:
    colour, marker = point.look
    face, edge, width = ("white", colour, 0.9) if point.hollow else (colour, "white", 0.4)
    scaled = size * MARKER_SCALES.get(marker, 1) + (0 if point.hollow else width)
    axes.plot(point.x, point.score, marker, ms=scaled, mfc=face, mec=edge, mew=width, zorder=4 + 1 / size)


def _label(axes: Axes, points: Sequence[Point]) -> None:
    to_points, per_pixel = _in_points(axes), 72 / axes.figure.dpi
    to_data = to_points.inverted()
    notes = np.reshape([text.get_window_extent().extents for text in axes.texts], (-1, 4)) * per_pixel
    frame = np.array(axes.bbox.extents) * per_pixel + [1, 1, 0, 0]  # clear of the spines
    texts = [
        axes.text(
            point.x,
            point.score,
            point.label,
            color=tuple(0.8 * np.array(to_rgb(point.look.colour))),  # thin strokes need a darker ink
            size=SMALL,
            weight="bold" if point.bold else "normal",
            ha="center",
            va="center",
            linespacing=1.05,
            gid="label",
        )
        for point in points
    ]
    centres = to_points.transform([(point.x, point.score) for point in points])
    marker_sizes = _marker_sizes(points, centres)
    radii = marker_sizes / 2 * [max(1, MARKER_SCALES.get(point.look.marker, 1) * 0.85) for point in points] + 0.5
    sizes = np.array([text.get_window_extent().size for text in texts]) * per_pixel + PADDING
    places = placing.place(sizes, placing.Plot(frame, centres, radii, _lines_as_dots(axes), notes))
    for point, text, size, place in zip(points, texts, marker_sizes, places, strict=True):
        _mark(axes, point, size)
        x, y = to_data.transform(place.box.reshape(2, 2).mean(axis=0))
        left, _, right, _ = place.box - to_points.transform((point.x, point.score))[0]
        text.set(position=(x, y), multialignment="left" if left > -RIM else "right" if right < RIM else "center")
        if place.covers_a_line:
            text.set_bbox(BACKING)
        if place.leader is not None:
            axes.plot(*to_data.transform(place.leader).T, color=point.look.colour, lw=0.45, zorder=2)


def draw(figure: Figure, points: Mapping[Axes, Sequence[Point]], scale: Scale) -> None:
    """This comes last, since it fixes the layout and steers the labels round whatever is drawn."""
    shown = {axes: [scale.shown(point) for point in own] for axes, own in points.items()}
    for axes, own in shown.items():
        for point in own:
            if point.margin:
                axes.plot([point.x] * 2, point.bar, color=point.look.colour, lw=1.3, alpha=0.4, solid_capstyle="butt")
    fix_layout(figure)
    for axes, own in shown.items():
        _label(axes, own)
