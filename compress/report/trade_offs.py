"""What each model's accuracy costs, in time and in MACs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import mode

from matplotlib.axes import Axes

from compress.report import headline, scatter
from compress.report.analysis import NATIVE, Analysis, Timed, gain
from compress.report.machines import Group
from compress.report.scatter import Point, Scale
from compress.report.style import GREY, Look, Picture, cpu_panels, looks, panels, styled, where, wrapped
from compress.report.summary import Accuracy, Row, Speed, accuracy_of, runtime_title
from compress.report.table import counted, listed


def _point(label: str, x: float, accuracy: Accuracy, look: Look) -> Point:
    margin = accuracy.change.high - accuracy.change.value if accuracy.change else 0
    return Point(label, x, accuracy.score, look, margin)


def _levels(analysis: Analysis) -> list[float]:
    return [analysis.scores(analysis.reference)[analysis.metric]] if analysis.reference else []


def _set_up(axes: Axes, analysis: Analysis, points: Sequence[Point], scale: Scale, cost: str) -> None:
    scale.apply(axes)
    scatter.cost_axis(axes, [point.x for point in points])
    axes.set_xlabel(cost)
    if axes.get_subplotspec().is_first_col():  # type: ignore[union-attr]
        axes.set_ylabel(f"{analysis.split} {analysis.metric_title} (%)")
    for score in _levels(analysis):
        scatter.level(axes, score)
        if analysis.reference and analysis.reference.name not in analysis.by_name:  # no point stands on the line
            scatter.note(axes, wrapped(analysis.reference.name), score, GREY)


def _on_scores(analysis: Analysis, points: Sequence[Point], scale: Scale) -> Iterator[str]:
    """A caption's sentences on the line, the bars and the strip."""
    if analysis.reference:
        yield f"The dashed line is {analysis.reference.name} in PyTorch."
    if any(point.margin for point in points):
        yield "Bars are paired 95% intervals of the difference from it."
    if scale.is_broken:
        yield "The grey strip is off the scale."


def _on_runtimes(filled: set[str]) -> str:
    return f"Filled markers are on {listed(map(runtime_title, sorted(filled)))}." if filled else ""


def _runtime_line(timed: Timed, precision: str) -> str:
    other = "" if timed.timing.precision == precision else f", {timed.timing.precision}"
    return scatter.on_runtime(timed.timing.runtime) + other


def _latency_points(group: Group, rows: Sequence[Row], machine: str) -> dict[tuple[str, str, str], Point]:
    """By artefact: every model on its lead runtime, and the baseline on its best other one too."""
    analysis, main, look_of = group.analyses[machine], group.main, looks(group)
    drawn = [(row, speed) for row in rows if (speed := row.speeds.get(machine))]
    usual = mode([speed.lead.timing.runtime for _, speed in drawn if speed.lead] or [NATIVE])
    points: dict[tuple[str, str, str], Point] = {}
    for row, speed in drawn:
        if speed.lead is None or row.accuracy is None:
            continue
        is_baseline = speed.lead.timing.model == analysis.baseline.name
        for timed in filter(None, (speed.lead, speed.other if is_baseline else None)):
            is_usual = timed is speed.lead and timed.timing.runtime == usual
            label = wrapped(row.name) + (_runtime_line(timed, row.precision) if is_baseline or not is_usual else "")
            own = accuracy_of(main, row.entry, main.timed.get(timed.key)) if timed is not speed.lead else None
            point = _point(label, timed.ms, own or row.accuracy, look_of[row.name])
            points.setdefault(timed.key, replace(point, hollow=not is_usual))
    return points


def _chosen(analysis: Analysis, rows: Sequence[Row], max_loss: float) -> tuple[Row, str]:
    """The headline's choice if it could only choose among these, or else the first. With it, what a caption says."""
    leads = [(row, analysis.lead(row.entry, row.precision)) for row in rows if row.accuracy]
    best = headline.fastest_within(analysis, max_loss, [lead for _, lead in leads if lead])
    limit = f"within {counted(max_loss, 'point')}" + " on val" * analysis.has_val
    if best is None:
        return rows[0], f"No model is shown to be {limit}, so the arrow ends at {rows[0].name}."
    chosen = next(row for row, lead in leads if lead is best)
    doubt = ", though not on test" * (headline.is_confirmed(analysis, best, max_loss) is False)
    return chosen, f"The arrow ends at {chosen.name}, the fastest {limit}{doubt}."


def _arrow(analysis: Analysis, chosen: Speed | None, precision: str) -> list[Timed]:
    """The two ends of the total gain, or without peers of the method's, if that is beyond doubt."""
    before = analysis.best_other(analysis.baseline, precision) or analysis.lead(analysis.baseline, precision)
    after = chosen.lead if chosen else None
    speedup = gain(before, after)
    return [before, after] if before and after and speedup and speedup.verdict == "faster" else []


@styled
def accuracy_against_latency(group: Group, rows: Sequence[Row], max_loss: float) -> Picture | None:
    """`rows` are of one precision."""
    main, precision = group.main, rows[0].precision
    points = {machine: found for machine in group.analyses if (found := _latency_points(group, rows, machine))}
    if not points:
        return None
    everywhere = [point for found in points.values() for point in found.values()]
    scale = Scale.of(everywhere, _levels(main))
    chosen, on_arrow = _chosen(main, rows, max_loss)
    figure, grid = cpu_panels(group, list(points), scatter.HEIGHT, sharey=True)
    has_arrow = False
    for machine, axes in grid.items():
        own = points[machine]
        _set_up(axes, main, list(own.values()), scale, f"latency in {precision} (ms, log scale)")
        ends = [timed.key for timed in _arrow(group.analyses[machine], chosen.speeds.get(machine), precision)]
        if ends and own.keys() >= set(ends):
            own[ends[1]], has_arrow = replace(own[ends[1]], bold=True), True
            scatter.speedup_arrow(axes, *(scale.shown(own[end]) for end in ends))
    scatter.draw(figure, {axes: list(points[machine].values()) for machine, axes in grid.items()}, scale)

    sentences = [
        f"{main.quality.capitalize()} against latency in {precision}, for {main.subject}.",
        _on_runtimes({key[1] for own in points.values() for key, point in own.items() if not point.hollow}),
        on_arrow * has_arrow,
        *_on_scores(main, everywhere, scale),
        where(group, list(points)),
        group.source_of_scores,
    ]
    return Picture.of(f"accuracy-latency-{precision}", " ".join(filter(None, sentences)), figure)


@styled
def accuracy_against_macs(group: Group) -> Picture | None:
    analysis, look_of = group.main, looks(group)
    points = [
        _point(wrapped(group.name_of(entry)), entry.macs / 1e6, accuracy, look_of[group.name_of(entry)])
        for entry in analysis.scored
        if entry.macs and (accuracy := accuracy_of(analysis, entry))
    ]
    if len(points) < 2:
        return None
    figure, (axes,) = panels(1, scatter.HEIGHT - 0.2)
    scale = Scale.of(points, _levels(analysis))
    _set_up(axes, analysis, points, scale, "MACs (millions, log scale)")
    scatter.draw(figure, {axes: points}, scale)
    caption = f"{analysis.quality.capitalize()} against MACs, for {analysis.subject}."
    return Picture.of("accuracy-macs", " ".join([caption, *_on_scores(analysis, points, scale)]), figure)
