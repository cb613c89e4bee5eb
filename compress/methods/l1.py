"""L1-norm filter pruning. Li et al., "Pruning Filters for Efficient ConvNets", ICLR 2017."""

import numpy as np
from pydantic import Field

from compress.graph.channels import Coupling, is_dense
from compress.methods.budget import Budget, Ranking, to_budget, to_width, without_dead
from compress.methods.dead import signals_read, weight_sums
from compress.methods.editor import Editor
from compress.methods.method import Method
from compress.methods.pruning import BudgetOptions, edits_for, edits_within, scoped_groups

NARROW = 32  # channels. Stems and heads below this have little to spare, and all that follows depends on them


class L1Options(BudgetOptions):
    keep: float | None = Field(default=None, gt=0, le=1)  # in place of macs: the share of each layer's channels


def by_l1_norm(coupling: Coupling) -> Ranking:
    """By the L1 norm of the filters that write each bundle, relative to the mean of their layer."""
    importance = np.zeros(len(coupling.frozen))
    for op in filter(is_dense, coupling.layers):
        _, norms = weight_sums(op)
        np.add.at(importance, coupling.bundles[op], norms / (norms.mean() or 1))
    return Ranking(importance, signals_read(coupling))


def _scopes(editor: Editor, options: L1Options) -> list[set[str] | None]:
    """The sets of layers to try in turn; None is all. Thinning the expansions costs least accuracy."""
    if options.layers == ("all",):
        return [None]
    if options.layers != ("auto",):
        return [{unit.name for unit in editor.choose("expand")}]
    expansions = [unit for unit in editor.units if unit.role == "expand" and editor.in_scope(unit.name)]
    return [{unit.name for unit in expansions if unit.obstacle in (None, "inside a block")}, None]


def _swap(editor: Editor, options: L1Options) -> None:
    scopes = _scopes(editor, options)

    def by_share(coupling: Coupling) -> np.ndarray:
        assert options.keep is not None
        groups = next(filter(None, (scoped_groups(editor, coupling, layers) for layers in scopes)), [])
        return to_width(coupling, groups, by_l1_norm(coupling), options.keep)

    def by_budget(budget: Budget) -> np.ndarray:
        ranking = by_l1_norm(budget.coupling)
        choices = [scoped_groups(editor, budget.coupling, layers) for layers in scopes]
        living = without_dead(budget, choices[-1], ranking)
        for groups in choices:
            alive = to_budget(budget, groups, ranking, living, NARROW)
            if budget.is_met(alive):
                break
        return alive

    if options.macs is None:
        editor.apply(*edits_for(editor, by_share))
    else:
        editor.apply(*edits_within(editor, options.macs, by_budget))


L1 = Method(_swap, L1Options)
