"""The plots of a report."""

from collections.abc import Iterator, Mapping
from itertools import cycle
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from compress.measure import statistics
from compress.measure.statistics import Interval
from compress.report.analysis import NATIVE, Analysis, Timed, fastest
from compress.report.machines import Group
from compress.report.style import COLOURS, MARKERS, SETTINGS, Picture, chart, legend, looks, wrapped
from compress.report.tables import score_cell
from compress.store.results import METRICS, ORIGINAL, Entry

MOST_BARS = 12  # groups of them
MOST_CLASSES = 12
HOLLOW: dict[str, Any] = {"markerfacecolor": "white"}


def _arms(interval: Interval) -> list[list[float]]:
    return [[interval.value - interval.low], [interval.high - interval.value]]


def _keys(analysis: Analysis) -> dict[str, Line2D]:
    return {
        entry.name: Line2D([], [], ls="", **look)
        for entry, look in zip(analysis.models, looks(analysis.models), strict=True)
    }


def _fills(analysis: Analysis, precision: str) -> dict[str, Line2D]:
    if NATIVE not in analysis.runtimes(precision) or len(analysis.runtimes(precision)) < 2:
        return {}
    dot: dict[str, Any] = {"ls": "", "marker": "o", "color": "#555555"}
    return {"filled: native": Line2D([], [], **dot), "hollow: best other runtime": Line2D([], [], **dot | HOLLOW)}


def _plotted(analysis: Analysis, entry: Entry, precision: str) -> list[tuple[Timed, dict[str, Any]]]:
    """The model on native and on its best other runtime at this precision, each with its fill. Neither is broken."""
    lead = analysis.lead(entry, precision)
    other = fastest(timed for timed in analysis.peers(entry, precision) if timed.timing.precision == precision)
    fills = HOLLOW if _fills(analysis, precision) else {}
    native = [(lead, dict[str, Any]())] if lead and lead is not other else []
    return native + ([(other, fills)] if other else [])


def accuracy_against_latency(analysis: Analysis, precision: str) -> Axes:
    title = f"{analysis.subject}: accuracy against latency, {precision}"
    axes, points = (
        chart(
            title,
            "median latency (ms), with its 99% interval",
            f"{METRICS[analysis.metric]} (%), with its 95% interval",
        ),
        [],
    )
    for entry, look in zip(analysis.models, looks(analysis.models), strict=True):
        for timed, fill in _plotted(analysis, entry, precision):
            if score := analysis.artefact_score(timed):
                arms: dict[str, Any] = {"xerr": _arms(timed.latency), "yerr": _arms(statistics.interval(score))}
                axes.errorbar(timed.ms, score.value, elinewidth=0.6, markersize=7, **arms | look | fill)
                points.append((timed.ms, score.value))
    frontier = [(ms, score) for ms, score in sorted(points) if not any(a < ms and b >= score for a, b in points)]
    (line,) = axes.step(*np.reshape(frontier, (-1, 2)).T, where="post", color="#777777", ls="--", lw=1, zorder=1)
    axes.set_xlim(left=0)
    keys = _keys(analysis) | _fills(analysis, precision) | {"frontier": line}
    if analysis.reference and (level := analysis.model_score(analysis.reference)):
        keys[f"{analysis.reference.name} in PyTorch"] = axes.axhline(level.value, color="#777777", ls=":", lw=1)
    legend(axes, keys)
    return axes


def accuracy_against_macs(analysis: Analysis) -> Axes:
    axes = chart(
        f"{analysis.subject}: accuracy against MACs",
        "MACs (M)",
        f"{METRICS[analysis.metric]} (%), with its 95% interval",
    )
    for entry, look in zip(analysis.models, looks(analysis.models), strict=True):
        if entry.runs:
            score = statistics.score(entry.runs, analysis.metric)
            axes.errorbar(entry.macs / 1e6, score.value, _arms(score), elinewidth=0.6, markersize=7, **look)
    legend(axes, _keys(analysis))
    return axes


def macs_against_latency(analysis: Analysis, precision: str) -> Axes:
    axes = chart(f"{analysis.subject}: latency against MACs, {precision}", "MACs (M)", "median latency (ms)")
    for entry, look in zip(analysis.models, looks(analysis.models), strict=True):
        for timed, fill in _plotted(analysis, entry, precision):
            axes.errorbar(entry.macs / 1e6, timed.ms, _arms(timed.latency), elinewidth=0.6, markersize=7, **look | fill)
    keys = _keys(analysis) | _fills(analysis, precision)
    if lead := analysis.lead(analysis.baseline, precision):
        keys["if time followed MACs"] = axes.plot(
            [0, analysis.baseline.macs / 1e6], [0, lead.ms], ":", color="#777777"
        )[0]
    axes.set(xlim=(0, None), ylim=(0, None))
    legend(axes, keys)
    return axes


def latency_bars(group: Group, precision: str) -> Axes:
    rows = [
        (f"{wrapped(machine, 30)}\n{runtime}" if len(group.analyses) > 1 else runtime, group.analyses[machine], models)
        for runtime, each in group.settings
        if each == precision
        for machine, models in group.timings(runtime, precision).items()
    ]
    shown, names, keys = rows[:MOST_BARS], list(group.names.values()), {}
    title = f"{group.main.subject}: latency, {precision}" + f" (the first {len(shown)} of {len(rows)})" * (
        shown != rows
    )
    scored = f", and after each bar its {METRICS[group.main.metric]}" if group.main.scored else ""
    axes = chart(
        title, f"median latency (ms){scored}", "", max(4, 1 + len(shown) * min(1.2, max(0.8, 0.13 * len(names))))
    )
    entries = {name: entry for *_, models in rows for name, (entry, _) in models.items()}
    colours = {name: look["color"] for name, look in zip(entries, looks(list(entries.values())), strict=True)}
    for place, (_, analysis, models) in enumerate(shown):
        for name, (_, timed) in models.items():
            y, colour = place + 0.8 * ((names.index(name) + 0.5) / len(names) - 0.5), colours[name]
            keys[name] = axes.barh(
                y, timed.ms, 0.7 / len(names), xerr=_arms(timed.latency), color=colour, ecolor="#777777"
            )
            if (score := score_cell(analysis, timed)).value is not None:
                axes.bar_label(keys[name], [score.text], padding=3, fontsize=7)
    axes.set_yticks(range(len(shown)), [label for label, *_ in shown])
    axes.margins(x=0.15)
    axes.invert_yaxis()
    axes.yaxis.grid(False)
    legend(axes, keys)
    return axes


def time_per_layer(analysis: Analysis, precision: str) -> Axes | None:
    """Cumulative, because the models' kernels do not line up one to one."""
    axes, keys = (
        chart(f"{analysis.subject}: time per native kernel, {precision}", "MACs done (%)", "time so far (ms)"),
        {},
    )
    for entry, look in zip(analysis.models, looks(analysis.models), strict=True):
        timed = analysis.timed.get((entry.name, NATIVE, precision))
        if timed and timed.timing.layers and entry.macs:
            macs, ms = np.cumsum([(0, 0), *((layer.macs, layer.ms) for layer in timed.timing.layers)], axis=0).T
            keys[entry.name] = axes.plot(100 * macs / macs[-1], ms, lw=1, markersize=2.5, **look)[0]
    legend(axes, keys)
    return axes if keys else None


def training_curves(analysis: Analysis) -> Axes | None:
    axes, keys = (
        chart(f"{analysis.subject}: accuracy per epoch", "epoch", f"validation {METRICS[analysis.metric]} (%)"),
        {},
    )
    entries = [*analysis.models, *analysis.result.uncompressed]
    for entry, look in zip(entries, looks(entries), strict=True):
        if ORIGINAL in (entry.name, entry.weights):  # its epochs came before these
            continue
        curves = [[epoch["val"] for epoch in run.history if "val" in epoch] for run in entry.runs]
        if curve := [np.mean(scores) for scores in zip(*curves, strict=False)]:
            keys[entry.name] = axes.plot(np.arange(len(curve)) + 1, curve, lw=1.2, markersize=4, **look)[0]
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    legend(axes, keys)
    return axes if keys else None


def precision_against_recall(analysis: Analysis) -> Axes | None:
    classes = list(analysis.scored[0].runs[0].scores.get("curves", ()))[:MOST_CLASSES]
    if not classes:
        return None
    columns = 2 if len(classes) == 4 else min(3, len(classes))
    figure, keys = Figure((7, max(4, 2 * -(-len(classes) // columns))), layout="constrained"), {}
    figure.suptitle(wrapped(f"{analysis.subject}: precision against recall at IoU 0.5", 80))
    for place, name in enumerate(classes, start=1):
        axes = figure.add_subplot(-(-len(classes) // columns), columns, place, xlim=(0, 1), ylim=(0, 1.03))
        axes.set(title=wrapped(name), xlabel="recall", ylabel="precision")
        for entry, look in zip(analysis.models, looks(analysis.models), strict=True):
            if entry.runs:
                curve = entry.runs[0].scores["curves"][name]
                keys[entry.name] = axes.plot(
                    np.linspace(0, 1, len(curve)), curve, lw=1, markersize=3, markevery=20, **look
                )[0]
        axes.label_outer()
    legend(axes, keys)
    return axes


def _charts(group: Group) -> Iterator[tuple[str, Axes | None]]:
    analysis = group.main
    for precision in analysis.precisions:
        if analysis.scored:
            yield f"accuracy-latency-{precision}", accuracy_against_latency(analysis, precision)
        yield f"latency-{precision}", latency_bars(group, precision)
        yield f"macs-latency-{precision}", macs_against_latency(analysis, precision)
        yield f"layers-{precision}", time_per_layer(analysis, precision)
    if analysis.scored:
        yield "accuracy-macs", accuracy_against_macs(analysis)
        yield "training", training_curves(analysis)
        yield "precision-recall", precision_against_recall(analysis)


@mpl.rc_context(SETTINGS)
def pictures(group: Group, prefix: str) -> list[Picture]:
    return [Picture.of(prefix + name, axes.figure) for name, axes in _charts(group) if axes]


@mpl.rc_context(SETTINGS)
def frontier(models: Mapping[str, tuple[float, float]], chosen: str, metric: str, floor: float | None) -> Picture:
    """The models that a search trained, as pairs of a latency and a score. `floor` is where its budget ends."""
    axes, keys = chart("The models that the search passed", "median latency (ms)", f"{metric} on val"), dict[str, Any]()
    for (name, point), marker in zip(models.items(), cycle(MARKERS)):
        look = {"color": COLOURS[() if name.startswith(ORIGINAL) else ("plan",)], **({} if name == chosen else HOLLOW)}
        keys[f"{name} (chosen)" if name == chosen else name] = axes.plot(*point, marker, **look)[0]
    if floor is not None:
        keys["budget"] = axes.axhline(floor, color="#777777", ls="--", lw=1)
    axes.set_xlim(left=0)
    legend(axes, keys)
    return Picture.of("frontier", axes.figure)
