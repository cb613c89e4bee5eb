"""L1-norm filter pruning. Li et al., "Pruning Filters for Efficient ConvNets", ICLR 2017."""

import numpy as np
from pydantic import Field

from compress.graph.channels import Coupling, is_dense
from compress.graph.units import Unit
from compress.methods.budget import Budget, Ranking, to_budget, to_width, without_dead
from compress.methods.dead import signals_read, weight_sums
from compress.methods.editor import Editor
from compress.methods.method import Method, Settings
from compress.methods.pruning import BudgetOptions, prune, prune_to, scoped_groups

SEARCHED_SHARES = (0.75, 0.5, 0.25)


class L1Options(BudgetOptions):
    keep: float | None = Field(default=None, gt=0, le=1)  # in place of macs: the share of each layer's channels


def _ranking(coupling: Coupling) -> Ranking:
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
        return to_width(coupling, groups, _ranking(coupling), options.keep)

    def by_budget(budget: Budget) -> np.ndarray:
        ranking = _ranking(budget.coupling)
        choices = [scoped_groups(editor, budget.coupling, layers) for layers in scopes]
        living = without_dead(budget, choices[-1], ranking)
        for groups in choices:
            alive = to_budget(budget, groups, ranking, living)
            if budget.is_met(alive):
                break
        return alive

    if options.macs is None:
        prune(editor, by_share)
    else:
        prune_to(editor, options.macs, by_budget)


def _candidates(editor: Editor, unit: Unit) -> list[Settings]:
    """Only channels that no other unit writes are pruned, so that any steps can be combined."""
    return [{"keep": share} for share in SEARCHED_SHARES] if editor.coupling.free_order(unit.conv) else []


L1 = Method(_swap, L1Options, _candidates)
