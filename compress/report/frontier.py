"""The plot of a search."""

from collections.abc import Sequence
from dataclasses import dataclass

from compress.measure.statistics import NEGLIGIBLE
from compress.report import scatter
from compress.report.scatter import Point, Scale
from compress.report.style import LOOKS, PLAIN, Look, Picture, panels, styled
from compress.report.table import counted
from compress.store.results import METRICS

CAPTION = (
    "The models that the search trained, by their score on val. The star is its choice, the steps join the models "
    "that none beats on both counts, and a green band is its budget. The original is in fp32 unless its label says "
    "otherwise."
)
CHOSEN = Look("#D55E00", LOOKS["plan",].marker)
PASSED = Look("#0072B2", "o")


@dataclass(frozen=True)
class Candidate:
    name: str
    runtime: str
    precision: str
    ms: float
    score: float
    is_original: bool


def _point(candidate: Candidate, chosen: Candidate) -> Point:
    label, is_chosen = candidate.name, candidate == chosen
    if candidate.is_original and candidate.precision == "fp32":
        label += scatter.on_runtime(candidate.runtime)
    elif candidate.is_original or is_chosen:
        label += f"\nin {candidate.precision}"
    look = CHOSEN if is_chosen else PLAIN if candidate.is_original else PASSED
    return Point(label, candidate.ms, candidate.score, look, hollow=candidate.runtime != chosen.runtime, bold=is_chosen)


@styled
def plot(candidates: Sequence[Candidate], start: Candidate, metric: str, budget: float | None) -> Picture:
    """The first is the choice. `start` is the original that its gain and the `budget` of points are counted from."""
    chosen = candidates[0]
    points = [_point(candidate, chosen) for candidate in dict.fromkeys(candidates)]
    floor = start.score - (budget or 0)
    scale = Scale.of(points, [start.score, chosen.score, floor])
    figure, (axes,) = panels(1, scatter.HEIGHT)
    scale.apply(axes)
    scatter.cost_axis(axes, [point.x for point in points], room_on_right=0.3)  # for the originals' labels
    axes.set(xlabel="latency (ms, log scale)", ylabel=f"val {metric}" + " (%)" * (metric in METRICS.values()))
    scatter.level(axes, start.score)
    if budget:
        axes.axhspan(floor, start.score, color="#009E73", alpha=0.12, lw=0, zorder=0)
        scatter.note(axes, f"budget: {counted(budget, 'point')}", floor, "#00684c")

    ranked = sorted((point.x, point.score) for point in points if point.score >= scale.floor)
    best = [(ms, score) for place, (ms, score) in enumerate(ranked) if all(score > s for _, s in ranked[:place])]
    axes.step(*zip(*best, strict=True), where="post", color=PASSED.colour, alpha=0.35, lw=0.9, zorder=1)
    if start.ms / chosen.ms > 1 + NEGLIGIBLE:
        scatter.speedup_arrow(axes, _point(start, chosen), points[0])
    scatter.draw(figure, {axes: points}, scale)
    return Picture.of("frontier", CAPTION, figure)
