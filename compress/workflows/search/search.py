"""The search itself: predict from layers, confirm on the whole model, correct. Costs are shares of the baseline's."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from pydantic import Field, PositiveFloat, model_validator
from torch import nn

from compress.card import Record, example_for
from compress.console import say
from compress.errors import UserError
from compress.graph.counts import count
from compress.measure import statistics
from compress.measure.corpus import Corpus
from compress.measure.latency import Bench, time_models
from compress.methods.plan import Plan, Step, apply_plan
from compress.report import plots
from compress.report.analysis import Analysis
from compress.report.style import Picture
from compress.report.table import ratio
from compress.store.results import Result
from compress.workflows.search import solver
from compress.workflows.search.costs import Candidates, Costs

ROUNDS = 5
MARGIN = 0.01  # aimed for beyond the goal
CLOSE = 0.04  # a plan that beats the goal by less than this is taken as it is
SECONDS = 6.0  # for each whole model


class Goal(Record):
    speedup: float | None = Field(default=None, gt=1)
    max_ms: PositiveFloat | None = None
    max_macs: PositiveFloat | None = None  # a count, or a share if it is at most 1

    @model_validator(mode="after")
    def _one(self) -> Self:
        if len(self.model_dump(exclude_none=True)) != 1:
            raise ValueError("pass exactly one of --speedup, --max-ms and --max-macs")
        return self

    def judge(self, result: Result) -> tuple[bool, str]:
        """Whether the trained plan meets the goal when it is measured afresh, and a sentence that says so."""
        analysis, (before, after) = Analysis(result), result.models
        asked = next(timing for timing in result.timings if timing.model == after.name)
        timed = analysis.timed.get((after.name, asked.runtime, asked.precision))
        if self.max_macs:
            limit = self.max_macs * before.macs if self.max_macs <= 1 else self.max_macs
            met, found = after.macs <= limit, f"{after.macs:,} MACs, of at most {limit:,.0f}"
        elif timed is None or analysis.is_broken(timed):
            met, found = False, f"{asked.runtime} in {asked.precision} does not run it with its accuracy"
        elif self.max_ms:
            met, found = timed.ms <= self.max_ms, f"{timed.ms:.3g} ms, of at most {self.max_ms:g}"
        else:
            gain = analysis.method_gain(timed)
            met = gain is not None and gain.value >= (self.speedup or 1)
            found = f"a speed-up of {ratio(gain).text}, of at least {self.speedup:g}×"
        return met, f"Measured afresh, the plan {'meets' if met else 'misses'} the goal: {found}."


@dataclass(frozen=True)
class Trial:
    steps: list[Step]
    share: float
    at_most: float  # the far end of its interval
    baseline: float  # in ms or MACs


@dataclass
class Search:
    """Making one measures what steps save, which needs no trained weights, and refuses a goal that is out of reach."""

    model: nn.Module
    corpus: Corpus
    goal: Goal
    bench: Bench
    savings: Costs = field(init=False)
    share: float = field(init=False)  # that the goal allows

    def __post_init__(self) -> None:
        candidates, goal = Candidates(self.model), self.goal
        say(f"Measuring the candidates for {len(candidates.steps)} units")
        saved = candidates.macs_saved() if goal.max_macs else candidates.ms_saved(self.bench)
        if not saved:
            raise UserError(
                "No change to any one layer makes this model cheaper: the best reachable speed-up is 1.00×."
            )
        self.limit = limit = self._try(solver.fastest(saved))
        self.savings = {step: value / limit.baseline for step, value in saved.items()}
        budget = goal.max_ms or goal.max_macs or 0
        self.share = (
            1 / goal.speedup if goal.speedup else budget if budget <= 1 and goal.max_macs else budget / limit.baseline
        )
        if self.share >= 1:
            raise UserError(f"The model meets that goal as it is, at {self._amount(1)}. Ask for less.")
        if limit.at_most > self.share:
            raise UserError(
                f"That goal is out of reach: the best reachable is {1 / limit.at_most:.2f}×, "
                f"or {self._amount(limit.at_most)}. Relax it, or try a smaller --size or --precision int8."
            )

    def _amount(self, share: float) -> str:
        value = share * self.limit.baseline
        return f"{value:,.0f} MACs" if self.goal.max_macs else f"{value:.3g} ms"

    def _try(self, steps: list[Step]) -> Trial:
        example = example_for(self.model)
        models = {"baseline": self.model, "plan": apply_plan(self.model, Plan(steps=steps), example)}
        if self.goal.max_macs:
            before, after = (count(model, example).macs for model in models.values())
            return Trial(steps, after / before, after / before, before)
        old, new = time_models(models, self.bench.model_copy(update={"seconds": SECONDS}), self.corpus, brief=True)
        if old.skipped or new.skipped:
            raise UserError(old.skipped or new.skipped)
        gain = statistics.speedup(old.samples_ms, new.samples_ms)
        return Trial(steps, 1 / gain.value, 1 / gain.low, statistics.latency(old.samples_ms).value)

    def choose(self, trained: nn.Module, earlier: Plan | None = None) -> tuple[Plan, Picture]:
        """The least damaging plan that is seen to meet the goal, for the same model with trained weights.

        An `earlier` plan that still meets it is kept, so that its fine-tuning can continue.
        """
        say(f"Judging {len(self.savings)} candidates")
        damage = Candidates(trained).damage(list(self.savings), self.corpus)

        def total(costs: Costs, steps: list[Step]) -> float:
            return sum(costs[step] for step in steps)

        trials, need = [self.limit], 1 - self.share * (1 - MARGIN)
        if earlier and set(earlier.steps) <= set(damage) and (trial := self._try(earlier.steps)).share <= self.share:
            trials = [replace(trial, at_most=trial.share)]
        for _ in range(ROUNDS if trials[0] is self.limit else 0):
            steps = solver.least_damage(self.savings, damage, need)
            if any(set(steps) == set(trial.steps) for trial in trials):
                break
            trials.append(trial := self._try(steps))
            say(f"A plan for {len(steps)} units gives {1 / trial.share:.2f}× ({self._amount(trial.share)})")
            if self.share * (1 - CLOSE) <= trial.at_most <= self.share:
                break
            need = max(1e-3, total(self.savings, steps) + trial.at_most - self.share * (1 - MARGIN))
        best = min(
            (trial for trial in trials if trial.at_most <= self.share), key=lambda trial: total(damage, trial.steps)
        )
        reach = min(total(self.savings, self.limit.steps), 1.4 * total(self.savings, best.steps))
        options = [solver.least_damage(self.savings, damage, need) for need in np.linspace(0, reach, 21)[1:]]
        predicted = [(100 * (1 - total(self.savings, steps)), total(damage, steps)) for steps in ([], *options)]
        confirmed = [(100 * trial.share, total(damage, trial.steps)) for trial in (*trials[1:], best)]
        unit = f"{'MACs' if self.goal.max_macs else 'latency'} (% of the baseline's)"
        return Plan(steps=best.steps), plots.frontier(predicted, confirmed, unit)
