"""A model that the search has judged and timed, and the rounds in which it is trained."""

from compress.card import Record
from compress.methods.plan import Step
from compress.workflows.search.allowance import Judgement
from compress.workflows.search.meter import Cost

# Each round has its own schedule, so that any round ends in a finished model.
ROUND_ENDS = (1 / 15, 1 / 3, 1)  # as shares of the most epochs
ROUND_GAINS = (0.75, 0.9)  # the share of the divergence that each later round is expected to leave
PAYS = 0.95  # a round that leaves more than this is the last


class Trial(Record):
    steps: list[Step]  # none, for the original
    epochs: int
    precision: str
    judgement: Judgement
    cost: Cost
    stored_as: str | None = None  # in the journal
