"""How long each model takes, and in which kernels."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.font_manager import FontProperties
from matplotlib.markers import CARETRIGHT
from matplotlib.textpath import text_to_path

from compress.report.analysis import Timed
from compress.report.machines import Group
from compress.report.style import (
    GREY,
    PALE,
    SMALL,
    Picture,
    cpu_panels,
    fix_layout,
    looks,
    shortened,
    styled,
    where,
    wrapped,
)
from compress.report.summary import Row, runtime_title
from compress.report.table import number
from compress.store.results import Layer

ROW_HEIGHT = 0.3  # inches
LONGEST_WHISKER = 1.5  # as a multiple of its bar
SHADES = (1, 0.6, 0.35)  # of the costliest kernels, which are the ones that are named
KERNEL_BAR = 0.34  # its share of a row
KERNEL_TEXT = 6.5  # points


def _width(text: str, size: float) -> float:
    """In points."""
    return text_to_path.get_text_width_height_descent(text, FontProperties(size=size), ismath=False)[0]


def _room(axes: Axes) -> float:
    """The width of a panel in points, once the figure is laid out."""
    return axes.bbox.width * 72 / axes.figure.dpi


def _set_up(axes: Axes, rows: Sequence[Row], label: str) -> None:
    axes.set_yticks(range(len(rows)), [wrapped(row.name, 16) for row in rows], linespacing=1)
    axes.set(ylim=(len(rows) - 0.45, -0.55), xlabel=label)
    axes.tick_params(axis="y", length=0)
    axes.locator_params(axis="x", nbins=5, steps=[1, 2, 5, 10])


def _latency_bar(axes: Axes, y: float, timed: Timed, colour: str, hollow: bool) -> float:
    """Returns where it ends. A very wide interval is cut short by an arrowhead, and does not set the scale."""
    axes.barh(y, timed.ms, 0.3, facecolor="white" if hollow else colour, edgecolor=colour, lw=0.7)
    end = min(timed.latency.high, LONGEST_WHISKER * timed.ms)
    arrowhead = CARETRIGHT if end < timed.latency.high else ""
    axes.plot([timed.latency.low, end], [y, y], color=GREY, lw=0.6, marker=arrowhead, markevery=[1], ms=3)
    return end


def _write_beside(axes: Axes, texts: Sequence[tuple[float, float, str]]) -> None:
    """Each text starts at its x and y. The axis is made long enough to hold them all."""
    room = _room(axes)
    axes.set_xlim(0, max(x * room / max(room - _width(text, SMALL) - 4, room / 5) for x, _, text in texts))
    for x, y, text in texts:
        axes.annotate(text, (x, y), (2.5, 0), textcoords="offset points", va="center_baseline", size=SMALL)


@styled
def latency(group: Group, rows: Sequence[Row]) -> Picture | None:
    """`rows` are of one precision."""
    precision, look_of = rows[0].precision, looks(group)
    timed_on = {machine for row in rows for machine, speed in row.speeds.items() if speed.lead}
    if not (machines := [machine for machine in group.analyses if machine in timed_on]):
        return None
    figure, grid = cpu_panels(group, machines, 0.45 + ROW_HEIGHT * len(rows), sharey=True)
    texts: dict[Axes, list[tuple[float, float, str]]] = {axes: [] for axes in grid.values()}
    for machine, axes in grid.items():
        _set_up(axes, rows, f"latency in {precision} (ms)")
        for place, row in enumerate(rows):
            if (speed := row.speeds.get(machine)) is None:
                continue
            pair = list(filter(None, (speed.native if speed.native is speed.lead else None, speed.other)))
            for y, timed in zip(place + 0.4 * (np.arange(len(pair)) - (len(pair) - 1) / 2), pair, strict=True):
                end = _latency_bar(axes, y, timed, look_of[row.name].colour, hollow=timed is speed.other)
                _, runtime, own = timed.key
                text = f"{number(timed.ms).text} {runtime_title(runtime)}" + f", {own}" * (own != precision)
                texts[axes].append((end, y, text))
    fix_layout(figure)
    for axes, own_texts in texts.items():
        _write_beside(axes, own_texts)
    caption = (
        f"Latency of {group.main.baseline.source} in {precision}, with 99% intervals. A hollow bar is the fastest "
        f"runtime other than native. {where(group, machines)}"
    )
    return Picture.of(f"latency-{precision}", caption, figure)


def kernel_name(kernel: Layer) -> str:
    """The module that holds all of its layers, or else the first of them."""
    levels = zip(*(layer.split(".") for layer in kernel.layers), strict=False)
    shared = ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))
    if shared or len(kernel.layers) < 2:
        return shared or kernel.operators
    return f"{kernel.layers[0] or kernel.operators}+"


def _costliest(kernels: Sequence[Layer], room: float) -> list[str]:
    """As many of their names and shares as fit in `room` points."""
    total = sum(kernel.ms for kernel in kernels)
    names = [f"{shortened(kernel_name(kernel), 32)} {kernel.ms / total:.0%}" for kernel in kernels[: len(SHADES)]]
    while len(names) > 1 and _width(", ".join(names), KERNEL_TEXT) > room:
        names.pop()
    return names


def _kernel_bar(axes: Axes, y: float, timed: Timed, colour: str) -> None:
    """Kernels are timed one by one and in another process, so only their shares are used, of the table's latency."""
    ranked = sorted(timed.timing.layers, key=lambda kernel: -kernel.ms)
    names = _costliest(ranked, _room(axes) - 2)
    widths = timed.ms * np.array([kernel.ms for kernel in ranked[: len(names)]]) / sum(each.ms for each in ranked)
    colours = [*(to_rgba(colour, shade) for shade in SHADES[: len(names)]), to_rgba(PALE)]
    edges = [0, *widths.cumsum(), timed.ms]
    axes.barh(y, np.diff(edges), KERNEL_BAR, edges[:-1], align="edge", color=colours, edgecolor="white", lw=0.4)
    axes.annotate(", ".join(names), (0, y), (2, 2), textcoords="offset points", size=KERNEL_TEXT)


@styled
def kernels(group: Group, rows: Sequence[Row]) -> Picture | None:
    """`rows` are of one precision."""
    profiles: dict[str, dict[int, Timed]] = {}  # by machine and row
    for place, row in enumerate(rows):
        for machine, speed in row.speeds.items():
            if speed.native and sum(kernel.ms for kernel in speed.native.timing.layers) > 0:
                profiles.setdefault(machine, {})[place] = speed.native
    if not (machines := [machine for machine in group.analyses if machine in profiles]):
        return None
    precision, look_of = rows[0].precision, looks(group)
    figure, grid = cpu_panels(group, machines, 0.45 + ROW_HEIGHT * len(rows), sharey=True)
    for axes in grid.values():
        _set_up(axes, rows, f"latency on native in {precision} (ms)")
    fix_layout(figure)
    for machine, axes in grid.items():
        for place, timed in profiles[machine].items():
            _kernel_bar(axes, place, timed, look_of[rows[place].name].colour)
        ends = [(timed.ms, place + KERNEL_BAR / 2, number(timed.ms).text) for place, timed in profiles[machine].items()]
        _write_beside(axes, ends)
    caption = (
        f"Where native spends its time in {precision}. Each bar is a model's latency, and its coloured parts are the "
        f"costliest fused kernels, named above it. A + marks one that takes in later modules. {where(group, machines)}"
    )
    return Picture.of(f"layers-{precision}", caption, figure)
