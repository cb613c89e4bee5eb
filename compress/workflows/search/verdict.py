"""The one sentence that a search ends with. It says what the fresh measurement shows, and no more."""

from dataclasses import asdict, dataclass
from typing import Any

from compress.measure.statistics import Speedup
from compress.report import headline
from compress.report.analysis import Analysis, Timed, fastest, gain
from compress.report.table import number, points, ratio
from compress.store.results import METRICS
from compress.workflows.search.goal import Goal

CHOSEN = "plan"  # its name in the result


@dataclass(frozen=True)
class Verdict:
    met: bool | None  # None for a budget of points that no test split could confirm
    sentence: str
    overall_gain: Speedup | None = None  # against the original in fp32, on the fastest runtime other than native
    peers: tuple[Timed, ...] = ()  # those, the fastest first

    def overall_facts(self) -> dict[str, Any] | None:
        if self.overall_gain is None:
            return None
        against = {"runtime": self.peers[0].timing.runtime, "precision": "fp32", "median_ms": self.peers[0].ms}
        named = {"against": against, "runtimes": [peer.timing.runtime for peer in self.peers]}
        return asdict(self.overall_gain) | {"verdict": self.overall_gain.verdict} | named


def _speed_goal(goal: Goal, analysis: Analysis, timed: Timed) -> tuple[bool, str]:
    before, after = analysis.models
    if goal.max_macs:
        limit = goal.share_of(before.macs) * before.macs
        met, found = after.macs <= limit, f"{after.macs:,} MACs, of at most {limit:,.0f}"
    elif analysis.is_broken(timed):
        met, found = False, f"{timed.timing.runtime} in {timed.timing.precision} does not keep its accuracy"
    elif goal.max_ms:
        met, found = timed.ms <= goal.max_ms, f"at most {goal.max_ms:g} ms"
    else:
        speedup = analysis.method_gain(timed)
        met = speedup is not None and speedup.value >= (goal.speedup or 1)
        found = f"a speed-up of {ratio(speedup).text}, of at least {goal.speedup:g}×"
    return met, f"{'meets' if met else 'misses'} the goal: {found}"


def _budget(max_loss: float, analysis: Analysis, timed: Timed) -> tuple[bool | None, str]:
    budget = f"the budget of {max_loss:g} point{'s' * (max_loss != 1)}"
    met = headline.is_confirmed(analysis, timed, max_loss)
    if met is None:
        return None, f"is unconfirmed: no test split was kept apart to check {budget} on"
    if not met:
        return False, f"misses {budget}, though val put it within"
    worst = -headline.comparisons(analysis, timed)[0].change.low
    return True, f"is within {budget}" + (f", though the interval allows a loss of {worst:.1f}" * (worst > max_loss))


def verdict_on(goal: Goal, analysis: Analysis, runtime: str, precision: str) -> Verdict:
    if (timed := analysis.timed.get((CHOSEN, runtime, precision))) is None:
        reason = next(timing.skipped for timing in analysis.result.timings if timing.model == CHOSEN)
        return Verdict(False, f"The model could not be measured afresh: {reason}")
    others = analysis.peers(analysis.baseline, "fp32")
    peer = fastest(others)
    overall = gain(peer, timed)
    changed = analysis.models[1].methods != analysis.baseline.methods
    height, width = analysis.models[1].size
    sentence = f"{'The model found' if changed else 'No change was found to help, and the original'} takes "
    sentence += f"{number(timed.ms).text} ms at {height}×{width} on {runtime} in {precision}"
    if peer:
        sentence += f", against {number(peer.ms).text} ms for the original in fp32 on {peer.timing.runtime}"
        sentence += f" (overall gain: {ratio(overall).text})"
    for each in headline.comparisons(analysis, timed)[:1]:
        scores = f"{each.score:.1f} against {each.reference_score:.1f}, a change of {points(each.change).text}"
        sentence += f"; its {METRICS[analysis.metric]} on {analysis.split} is {scores}"
    met, outcome = (
        _speed_goal(goal, analysis, timed) if goal.max_loss is None else _budget(goal.max_loss, analysis, timed)
    )
    return Verdict(met, f"{sentence}, and it {outcome}.", overall, tuple(sorted(others, key=lambda each: each.ms)))
