"""Pruning with the channels chosen on data, anywhere in a model: inside blocks, along the residual stream, in heads."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np

from compress.card import Edit
from compress.errors import UserError, suggestion
from compress.graph.channels import Coupling, couple, is_dense
from compress.graph.ops import Op
from compress.methods.budget import Budget, Ranking, aligned_widths, nearest_width, to_budget, to_width
from compress.methods.editor import ROLES, Editor
from compress.methods.edits import Select
from compress.methods.elimination import Moments, elimination_errors, input_moments, stand_in
from compress.methods.l1 import NARROW, L1Options, by_l1_norm
from compress.methods.method import Method, Settings
from compress.methods.pruning import edits_for, edits_within
from compress.methods.refit import add_intercept
from compress.methods.rerouting import Rerouting


@dataclass(frozen=True)
class Evidence:
    """What the images say of a model's channels. It holds for any copy of the model, at any input size."""

    moments: dict[str, Moments]
    importance: dict[str, np.ndarray]  # of each dense layer's output channels

    @classmethod
    def gather(cls, editor: Editor) -> "Evidence":
        """Without images there is only the L1 norm to go by."""
        moments = {} if editor.images is None else input_moments(editor.model, editor.graph, editor.images)

        def by_layer(coupling: Coupling, layers: list[Op]) -> dict[str, np.ndarray]:
            """Of the outputs of these layers, which include all that read them."""
            if editor.images is None:
                importance = by_l1_norm(coupling).importance
            else:
                of_readers = {op.layer: moments[op.layer] for op in layers if op.layer in moments}
                importance = elimination_errors(editor.graph, coupling, of_readers)
            return {op.layer: importance[coupling.bundles[op]] for op in layers}

        found = by_layer(editor.coupling, list(filter(is_dense, editor.coupling.layers)))
        if streams := editor.streams.values():
            layers = [op for stream in streams for op in stream.layers if is_dense(op)]
            by_channel = by_layer(couple(editor.graph, by_position=False), layers)
            found |= {op.layer: by_channel[op.layer] for stream in streams for op in stream.writers}
        return cls(moments, found)

    def ranking(self, coupling: Coupling) -> Ranking:
        ranking = Ranking.uniform(coupling)
        for op in filter(is_dense, coupling.layers):
            ranking.importance[coupling.bundles[op]] = self.importance[op.layer]
        return ranking


def groups_by_writer(editor: Editor, coupling: Coupling) -> dict[str, list[np.ndarray]]:
    """Each group under the first layer that writes it. That of a residual stream is the one that opens its stage."""
    writers: dict[int, str] = {}
    for op in filter(is_dense, coupling.layers):
        writers = dict.fromkeys(coupling.bundles[op].tolist(), op.layer) | writers
    found = defaultdict(list)
    for group in coupling.groups:
        if writers.get(int(group[0])) in editor.deployed:
            found[writers[int(group[0])]].append(group)
    return dict(found)


def _apply(editor: Editor, evidence: Evidence, edits: list[Edit]) -> None:
    layers = {op.layer: op for op in editor.coupling.layers}
    for edit in edits:  # before any layer has lost outputs, whose number the intercepts must have
        if isinstance(edit, Select) and edit.inputs and edit.layer in evidence.moments:
            op = layers[edit.layer]
            intercept = stand_in(op.module, evidence.moments[edit.layer], edit.inputs)
            if editor.images is None:  # otherwise a refit follows, which adds an intercept of its own
                norm = editor.graph.follower(op, "norm")
                add_intercept(op.module, norm if norm and editor.graph.editable(norm) else None, intercept)
    editor.apply(*edits)


def _outside_streams(editor: Editor, layers: Iterable[str]) -> list[str]:
    within = {op.layer for stream in editor.streams.values() for op in stream.writers}
    return [layer for layer in layers if layer not in within]


def prune_layers(editor: Editor, shares: dict[str, float], evidence: Evidence | None = None) -> None:
    """The groups of each writer keep about its share, and so does a stream of shuffles that it writes."""
    if unknown := sorted(set(shares) - set(groups_by_writer(editor, editor.coupling))):
        raise UserError(f"This model has no layer '{unknown[0]}' whose channels can be pruned.")
    known, rerouting = evidence or Evidence.gather(editor), Rerouting(editor)
    for stream in editor.streams.values():
        share = min(shares.get(op.layer, 1) for op in stream.writers)
        rerouting.narrow(stream, nearest_width(stream.width, share), known.importance)

    def decide(coupling: Coupling) -> np.ndarray:
        groups, ranking = groups_by_writer(editor, coupling), known.ranking(coupling)
        alive = np.ones_like(coupling.frozen)
        for layer in _outside_streams(editor, shares):
            alive &= to_width(coupling, groups.get(layer, []), ranking, shares[layer])
        return alive

    _apply(editor, known, rerouting.after(edits_for(editor, decide)))


def _writers(editor: Editor, pattern: str) -> list[str]:
    writers = list(groups_by_writer(editor, editor.coupling))
    if pattern in ("auto", "all"):
        return writers
    if pattern in ROLES:
        return [unit.name for unit in editor.units if unit.role == pattern and unit.name in writers]
    matches = [name for name in writers if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
    if not matches:
        raise UserError(f"--layers '{pattern}' matches no layer that can be pruned.{suggestion(pattern, writers)}")
    return matches


def _prune(editor: Editor, options: L1Options) -> None:
    layers = dict.fromkeys(layer for pattern in options.layers for layer in _writers(editor, pattern))
    evidence = Evidence.gather(editor)

    def by_budget(budget: Budget) -> np.ndarray:
        by_writer = groups_by_writer(editor, budget.coupling)
        groups = [group for layer in layers for group in by_writer.get(layer, [])]
        everything = np.ones_like(budget.coupling.frozen)
        return to_budget(budget, groups, evidence.ranking(budget.coupling), everything, NARROW)

    if options.macs is None:
        assert options.keep is not None
        prune_layers(editor, dict.fromkeys(layers, options.keep), evidence)
    else:
        _apply(editor, evidence, edits_within(editor, options.macs, by_budget))


def _candidates(editor: Editor) -> dict[str, list[Settings]]:
    groups = groups_by_writer(editor, editor.coupling)
    sizes = {layer: max(map(len, groups[layer])) for layer in _outside_streams(editor, groups)}
    sizes |= {layer: stream.width for layer, stream in editor.streams.items() if layer in groups}
    return {
        layer: [{"keep": round(width / size, 4)} for width in aligned_widths(size)] for layer, size in sizes.items()
    }


PRUNE = Method(_prune, L1Options, _candidates)
