"""Whether a model is within a budget of points, given a val split that may be too small to say so by itself.

A few hundred images measure a change in score to about a point. They measure the divergence from the original's outputs
far more closely. So the models that a search has seen, some badly damaged, show how the loss grows with the
divergence, and what that predicts for a model is averaged with its own score, each by its precision. On a large split
the score outweighs the prediction.
"""

from dataclasses import dataclass, field

import numpy as np

from compress.card import Record
from compress.measure import statistics
from compress.store.results import Score
from compress.tasks.base import Task

SPREAD = 0.25  # a loss's standard error grows with this power of the divergence
DOUBT = 0.7  # how far a model's loss may be from what its divergence predicts, as a share of that
MARGIN = 0.5  # standard errors that are added to an estimate
REFUTING_ERRORS = 2  # once a model has lost so many standard errors more than predicted, only scores count
ROUNDING = 1e-9
DIVERGENCES = np.geomspace(1e-5, 1, 500)


class Judgement(Record):
    """Of one model, on val."""

    score: float
    jackknife: list[float]  # empty for a score that is taken as exact
    divergence: float


@dataclass
class Allowance:
    original: Judgement
    max_loss: float
    seen: list[Judgement] = field(default_factory=list)
    growth: float = Task.loss_growth

    def _measured(self, judgement: Judgement) -> tuple[float, float]:
        """The loss on val, and its standard error."""
        before, after = (Score(value=0, jackknife=each.jackknife) for each in (self.original, judgement))
        return self.original.score - judgement.score, statistics.standard_error(before, after)

    def _rate(self) -> tuple[float, float]:
        """The loss over divergence ** growth, and its standard error. All models share the same images, so
        more of them make it no surer than the most damaged does alone."""
        harms = np.array([each.divergence**self.growth for each in self.seen])
        if not harms.any():
            return 0.0, np.inf
        losses, errors = np.array([self._measured(each) for each in self.seen]).T
        rate = max(0.0, float(losses @ harms / (harms @ harms)))
        is_refuted = (losses > (1 + DOUBT) * rate * harms + REFUTING_ERRORS * errors + ROUNDING).any()
        return rate, np.inf if is_refuted else float(errors[harms.argmax()] / harms.max())

    def _bound(self, loss: float, error: float, divergence: float, rate: float, rate_error: float) -> float:
        if not error or np.isinf(rate_error):
            return loss + MARGIN * error
        predicted, doubt = rate * divergence**self.growth, np.hypot(DOUBT * rate, rate_error) * divergence**self.growth
        trust = doubt**2 / (doubt**2 + error**2)  # in the score
        return float(trust * loss + (1 - trust) * predicted + MARGIN * error * trust**0.5)

    def bound(self, judgement: Judgement) -> float:
        """The loss that the model is taken to have."""
        return self._bound(*self._measured(judgement), judgement.divergence, *self._rate())

    def admits(self, judgement: Judgement) -> bool:
        return self.bound(judgement) <= self.max_loss + ROUNDING and not self.rules_out(judgement)

    def rules_out(self, judgement: Judgement) -> bool:
        """By its score alone, whatever else will be seen."""
        loss, error = self._measured(judgement)
        return loss - error > self.max_loss + ROUNDING

    def is_unresolved(self, judgement: Judgement) -> bool:
        """Whether the standard error of its loss on val is more than the whole budget."""
        return self._measured(judgement)[1] > self.max_loss

    def divergence_allowed(self, like: Judgement) -> float:
        """The most that would be admitted, of a model whose score is as lucky as this one's."""
        (loss, error), (rate, rate_error) = self._measured(like), self._rate()
        if not error or not like.divergence:  # no luck is involved, so the loss is in proportion
            return min(1.0, like.divergence * self.max_loss / loss) if loss > 0 else max(2 * like.divergence, 0.01)
        luck = loss - rate * like.divergence**self.growth
        # Luck and error both come from the answers that differ, which are fewer at a smaller divergence.
        spreads = (DIVERGENCES / like.divergence) ** SPREAD
        losses = rate * DIVERGENCES**self.growth + luck * spreads
        bounds = np.array(
            [self._bound(*each, rate, rate_error) for each in zip(losses, error * spreads, DIVERGENCES, strict=True)]
        )
        return float(DIVERGENCES[bounds <= self.max_loss].max(initial=0))
