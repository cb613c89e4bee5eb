"""Scores over the epochs, and precision over recall."""

import math
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from compress.report.machines import Group
from compress.report.style import MOST_PANELS, Look, Picture, looks, panels, shortened, styled, wrapped
from compress.store.results import ORIGINAL, Entry

MOST_MARKERS = 10  # on one curve
LEGEND_ROW = 0.14  # inches


def _line(look: Look, length: int) -> dict[str, Any]:
    every = math.ceil(length / MOST_MARKERS) or 1
    return {"color": look.colour, "marker": look.marker, "lw": 0.9, "ms": 3, "mew": 0, "markevery": every}


def _legend(figure: Figure, lines: Mapping[str, Line2D]) -> None:
    """Above the plot. The zero-width space keeps a name that starts with an underscore."""
    labels = [f"\N{ZERO WIDTH SPACE}{shortened(name, 20)}" for name in lines]
    entry_width = 0.35 + 0.058 * max(map(len, labels))  # inches
    columns = max(1, int(figure.get_figwidth() / entry_width))
    figure.set_figheight(figure.get_figheight() + LEGEND_ROW * math.ceil(len(labels) / columns))
    spacing = {"handlelength": 1.6, "handletextpad": 0.4, "columnspacing": 1, "labelspacing": 0.3, "borderpad": 0}
    figure.legend(lines.values(), labels, loc="outside upper center", ncols=columns, **spacing)


def _val_by_epoch(entry: Entry) -> dict[int, float]:
    """As means over the seeds. Some epochs may not have been scored."""
    by_epoch = enumerate(zip(*(run.history for run in entry.runs), strict=False), start=1)
    return {epoch: fmean(run["val"] for run in runs) for epoch, runs in by_epoch if all("val" in run for run in runs)}


@styled
def training(group: Group) -> Picture | None:
    analysis, look_of = group.main, looks(group)
    # The original's epochs came before these.
    trained = [entry for entry in analysis.scored if entry.weights != ORIGINAL]
    curves = {group.name_of(entry): curve for entry in trained if (curve := _val_by_epoch(entry))}
    if all(len(curve) < 2 for curve in curves.values()):
        return None
    figure, (axes,) = panels(1, 2)
    lines = {
        name: axes.plot(list(curve), list(curve.values()), clip_on=False, **_line(look_of[name], len(curve)))[0]
        for name, curve in curves.items()
    }
    low, high = axes.get_ylim()
    axes.set(xlabel="epoch", ylabel=f"val {analysis.metric_title} (%)", ylim=(max(0, low), min(100, high)))
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 5, 10]))
    _legend(figure, lines)
    return Picture.of("training", f"The score on val after each epoch, for {analysis.subject}.", figure)


@styled
def precision_against_recall(group: Group) -> Picture | None:
    analysis, look_of = group.main, looks(group)
    classes = list(analysis.scored[0].runs[0].scores.get("curves", ())) if analysis.scored else []
    if not classes:
        return None
    figure, grid = panels(min(len(classes), MOST_PANELS), 1.7, in_a_column=2, sharey=True)
    lines = {}
    for title, axes in zip(classes, grid, strict=False):
        axes.set(title=wrapped(title), xlabel="recall", xlim=(0, 1), ylim=(0, 1.03))
        axes.set_xticks([0, 0.5, 1], ["0", "0.5", "1"])
        if axes.get_subplotspec().is_first_col():  # type: ignore[union-attr]
            axes.set_ylabel("precision")
        for entry in analysis.scored:
            name, curve = group.name_of(entry), entry.runs[0].scores["curves"][title]
            (lines[name],) = axes.plot(np.linspace(0, 1, len(curve)), curve, **_line(look_of[name], len(curve)))
    _legend(figure, lines)
    left_out = f" Only the first {MOST_PANELS} of {len(classes)} classes are shown." * (len(classes) > MOST_PANELS)
    caption = f"Precision against recall at an IoU of 0.5, for {analysis.subject}.{left_out}"
    return Picture.of("precision-recall", caption, figure)
