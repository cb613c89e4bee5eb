"""Within a budget of points: which plan to train next, and for how long.

A plan that gets within the budget leads to a cheaper one, and one that will not to a dearer one.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass, field

from compress.workflows.search.allowance import Allowance
from compress.workflows.search.solver import Forecast
from compress.workflows.search.trial import STILL_LEARNING, Trial

TRAINED_PLANS = 5
WORTH_TRYING = 0.95  # the most that a plan may cost, of what the best so far does
WORTH_TRAINING = 0.9  # likewise, once a trained plan is within the budget
ENOUGH_EPOCHS = 0.5  # after which no other plan is then begun: over all plans, as a share of one model's most
AIMED_ROUND = 1  # by the end of which a plan should be within the budget. Any later one is for a near miss
FIRST_DAMAGE = 0.36  # of the first plan, which is quick to train and loses enough to show on a small val split
DAMAGE_EXPONENT = 0.75  # training makes up for more of a larger damage
HOPE = 1.15  # a plan is given up when it is heading for this many times the divergence that is allowed
AIM = 0.8  # the next plan is aimed at this share of it, since a near miss costs the last and longest round


@dataclass
class Climb:
    left: list[Forecast]  # the plans that may still be tried, the dearest first
    allowance: Allowance
    round_ends: list[int]  # in epochs
    round_gains: tuple[float, float]  # the share of the divergence that each later round is expected to leave
    damage: float = FIRST_DAMAGE  # that the next plan is aimed at
    finished: list[Trial] = field(default_factory=list)
    best: Trial | None = None  # the fastest within the budget

    def __post_init__(self) -> None:
        self.left = [each for each in self.left if each.share <= WORTH_TRYING]

    def next_plan(self) -> Forecast | None:
        spent = sum(each.epochs for each in self.finished)
        epochs_spent = len(self.round_ends) > 1 and spent >= ENOUGH_EPOCHS * self.round_ends[-1]
        if not self.left or len(self.finished) == TRAINED_PLANS or (self.best and epochs_spent):
            return None
        return next((each for each in reversed(self.left) if each.damage <= self.damage), self.left[0])

    def _divergence_after(self, round_number: int, trial: Trial) -> float:
        """As expected from the round that `trial` has had, which may be earlier or later."""
        shares = [math.prod(self.round_gains[:number]) for number in range(len(self.round_ends))]
        return trial.judgement.divergence * shares[round_number] / shares[bisect_left(self.round_ends, trial.epochs)]

    def _is_no_faster(self, trial: Trial) -> bool:
        return self.best is not None and trial.cost.share >= self.best.cost.share

    def _is_still_learning(self, trial: Trial) -> bool:
        if trial.epochs == self.round_ends[0]:
            return False
        return trial.judgement.divergence < STILL_LEARNING * self.allowance.seen[-2].divergence

    def needs_more(self, trial: Trial) -> bool:
        """Take note of a round. True if more training may bring the plan within the budget, or make that surer."""
        self.allowance.seen.append(trial.judgement)
        if self._is_no_faster(trial):
            return False
        if self.allowance.admits(trial.judgement):
            return self._is_still_learning(trial) and self.allowance.is_unresolved(trial.judgement)
        hope = HOPE if trial.epochs in self.round_ends[:-2] else 1  # the last round is most of the work
        return self._divergence_after(-1, trial) <= hope * self.allowance.divergence_allowed(trial.judgement)

    def finish(self, forecast: Forecast, trial: Trial) -> None:
        """Aim the next plan by how this one ended."""
        self.finished.append(trial)
        if self._is_no_faster(trial):  # the forecasts can no longer tell which plan is cheaper
            self.left = []
            return
        within = self.allowance.admits(trial.judgement)
        aim = self.allowance.divergence_allowed(trial.judgement) * AIM
        runs_to_the_end = self.round_gains[0] < STILL_LEARNING and self.allowance.is_unresolved(trial.judgement)
        last = len(self.round_ends) - 1
        reached = self._divergence_after(last if runs_to_the_end else min(AIMED_ROUND, last), trial)
        self.damage = forecast.damage * (aim / max(reached, 1e-9)) ** (1 / DAMAGE_EXPONENT)
        if not within:
            self.left = [each for each in self.left if WORTH_TRYING * each.share >= forecast.share]
            return
        self.best = trial
        self.left = [each for each in self.left if each.share <= WORTH_TRAINING * forecast.share]
        if self.left and self.left[0].damage > self.damage:  # even the mildest of them would miss
            self.left = []
