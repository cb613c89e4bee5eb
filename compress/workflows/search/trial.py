"""A model that the search has judged and timed, and the rounds in which it is trained."""

import math

from compress.card import Record
from compress.methods.plan import Step
from compress.workflows.search.allowance import Judgement
from compress.workflows.search.meter import Cost

# Each round has its own schedule, so that any round ends in a finished model.
ROUND_ENDS = (1 / 15, 1 / 3, 1)  # as shares of the most epochs
PAYS = 0.95  # a round that leaves more than this is the last
STILL_LEARNING = 2 / 3  # a round that leaves less of the divergence than this shows that the next will pay well


def end_of_round(planned: int, done: int, divergences: list[float]) -> int:
    """A round is half as long if the one before it found the model learning slowly."""
    is_slow = len(divergences) > 1 and divergences[-1] > STILL_LEARNING * divergences[-2]
    return math.ceil((done + planned) / 2) if is_slow else planned


class Trial(Record):
    steps: list[Step]  # none, for the original
    epochs: int
    precision: str
    judgement: Judgement
    cost: Cost
    stored_as: str | None = None  # in the journal
