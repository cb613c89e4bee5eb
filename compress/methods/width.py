"""The control: the same network, uniformly narrower and freshly initialised."""

import numpy as np

from compress.graph.channels import Coupling
from compress.methods.budget import Budget, Ranking, to_budget, to_width
from compress.methods.editor import Editor
from compress.methods.method import Method
from compress.methods.pruning import BudgetOptions, edits_for, edits_within, scoped_groups


def _swap(editor: Editor, options: BudgetOptions) -> None:
    assert options.macs is not None
    everywhere = options.layers in (("auto",), ("all",))
    layers = None if everywhere else {unit.name for unit in editor.choose("all")}

    def decide(budget: Budget) -> np.ndarray:
        groups = scoped_groups(editor, budget.coupling, layers)
        return to_budget(budget, groups, Ranking.uniform(budget.coupling), np.ones_like(budget.coupling.frozen))

    editor.apply(*edits_within(editor, options.macs, decide))


def narrow(editor: Editor, share: float) -> None:
    """A width multiplier for any network."""

    def decide(coupling: Coupling) -> np.ndarray:
        return to_width(coupling, scoped_groups(editor, coupling), Ranking.uniform(coupling), share)

    editor.apply(*edits_for(editor, decide))


WIDTH = Method(_swap, BudgetOptions, inherits=False)
