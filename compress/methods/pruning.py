"""Pruning a model whose code may have widths written into it, and meeting a budget by the count that is reported."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from pydantic import Field
from torch import nn

from compress.card import Edit
from compress.errors import UserError
from compress.graph.branches import trace_with_heads
from compress.graph.channels import Coupling, couple, is_dense
from compress.graph.copying import copy_model
from compress.graph.counts import count
from compress.graph.ops import Op
from compress.graph.trace import Graph, TraceFailed
from compress.methods.budget import Budget
from compress.methods.editor import Editor
from compress.methods.method import CommonOptions
from compress.methods.removal import Removal


class BudgetOptions(CommonOptions):
    macs: float | None = Field(default=None, gt=0, le=1)  # the share of the MACs to keep


def scoped_groups(editor: Editor, coupling: Coupling, layers: set[str] | None = None) -> list[np.ndarray]:
    """The groups that come out of these layers, or by default of any that is deployed and in the model's scope."""
    if layers is None:
        layers = set(filter(editor.in_scope, editor.deployed))
    wanted = np.zeros_like(coupling.frozen)
    for op in filter(is_dense, coupling.layers):
        if op.layer in layers:
            wanted[coupling.bundles[op]] = True
    return [group for group in coupling.groups if wanted[group[0]]]


def _same_code(graph: Graph, op: Op) -> set[Op]:
    """`op`, and the operators that the same call in the code of its module's class gives elsewhere."""
    if type(op.module).__module__.startswith("torch.nn.") or op.macs:
        return {op}
    places: dict[Op, tuple[str, int]] = {}
    earlier: Counter[tuple[str, str]] = Counter()
    for other in graph.ops:
        if type(other.module) is type(op.module):
            places[other] = other.kind, earlier[other.layer, other.kind]
            earlier[other.layer, other.kind] += 1
    return {other for other, place in places.items() if place == places[op]}


@dataclass
class _Trials:
    """Prunes copies of the model until one runs as it should.

    An operator at which a copy goes wrong first has its module's attributes resized. If that does not help, it is
    pinned: the channels on both sides of it stay.
    """

    editor: Editor
    resized: set[Op] = field(default_factory=set)
    misread: set[Op] = field(default_factory=set)  # resized in vain: an attribute may equal a width by chance
    pinned: set[Op] = field(default_factory=set)

    def _misfit(self, removal: Removal, model: nn.Module) -> Op | None:
        try:
            recorded, finished = trace_with_heads(model, self.editor.example, self.editor.head_holders).ops, True
        except TraceFailed as failure:
            recorded, finished = failure.ops, False
        return removal.misfit(self.editor.graph, recorded, finished)

    def _resize(self, removal: Removal, misfit: Op) -> bool:
        """Start or stop resizing attributes for `misfit`. False if neither would change the next trial."""
        before = removal.width_edits(self.resized)
        if misfit in self.resized and any(edit.layer == misfit.layer for edit in before):
            self.misread |= {op for op in self.resized if op.layer == misfit.layer}
        else:
            for op in _same_code(self.editor.graph, misfit):
                self.resized |= {piece for piece in op.inputs[0].users if piece.layer == op.layer}  # all of a split
        self.resized -= self.misread
        return removal.width_edits(self.resized) != before

    def run(self, decide: Callable[[Coupling], np.ndarray]) -> tuple[list[Edit], nn.Module, Removal]:
        graph, removal = self.editor.graph, None
        while True:
            if removal is None:
                coupling = couple(graph, self.pinned) if self.pinned else self.editor.coupling
                removal = Removal(coupling, decide(coupling))
            edits, model = removal.edits(self.resized), copy_model(self.editor.model)
            for edit in edits:
                edit.apply(model)
            misfit = self._misfit(removal, model)
            if misfit is None:
                return edits, model, removal
            if not self._resize(removal, misfit):
                # Other modules of its class may well have been resized with success.
                self.pinned |= {misfit} if misfit in self.misread else _same_code(graph, misfit)
                removal = None


def edits_for(editor: Editor, decide: Callable[[Coupling], np.ndarray]) -> list[Edit]:
    """Those that remove the bundles that `decide` does not keep."""
    return _Trials(editor).run(decide)[0]


def edits_within(editor: Editor, share: float, decide: Callable[[Budget], np.ndarray]) -> list[Edit]:
    """The same, checked by the count to leave at most `share` of the MACs."""
    total, trials = count(editor.model, editor.example).macs, _Trials(editor)
    limit = share * total  # lowered for as long as the prediction falls short of the count

    def budget_for(coupling: Coupling) -> Budget:
        return Budget(coupling, editor.deployed, total, limit)

    while True:
        edits, model, removal = trials.run(lambda coupling: decide(budget_for(coupling)))
        left, budget = count(model, editor.example).macs, budget_for(removal.coupling)
        if left <= share * total:
            return edits
        if not budget.is_met(removal.alive):
            raise UserError(_refusal(budget, left / total, share, trials.pinned))
        limit = budget.macs(removal.alive) - (left - share * total)


def _refusal(budget: Budget, reached: float, share: float, pinned: set[Op]) -> str:
    obstacle, cause = budget.main_obstacle(), ""
    if obstacle:
        why = "has a width written into its code" if obstacle in pinned else "cannot lose channels"
        cause = f" The main obstacle is {obstacle}, which {why}."
    return (
        f"Pruning these layers cannot go below {reached:.2f} of the MACs, and the budget is {share:.2f}.{cause} "
        "Raise --macs, or choose more --layers."
    )
