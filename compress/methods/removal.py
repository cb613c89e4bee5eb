"""The edits that remove a set of bundles, and the check that the model's own code goes along with them."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from compress.card import Edit
from compress.graph.channels import Coupling
from compress.graph.labels import REARRANGING, UNLABELLED, Labels, broadcasts, by_channel, rearrange
from compress.graph.ops import Op
from compress.graph.trace import Graph
from compress.methods.edits import Select, SelectTensors, SetWidths
from compress.methods.edits.select import Width, width_attributes

STANDARD_TENSORS = ("weight", "bias", "gain", "running_mean", "running_var")


@dataclass
class Removal:
    coupling: Coupling
    alive: np.ndarray  # for each bundle

    def _stays(self, op: Op) -> np.ndarray:
        return self.alive[self.coupling.bundles[op]]

    def _kept(self, op: Op) -> tuple[int, ...] | None:
        """None if all of the operator's channels stay."""
        if op not in self.coupling.bundles or self._stays(op).all():
            return None
        return tuple(np.flatnonzero(self._stays(op)).tolist())

    def touches(self, op: Op) -> bool:
        return any(self._kept(each) for each in (op, *op.inputs))

    def edits(self, resized: Collection[Op]) -> list[Edit]:
        """The modules of the `resized` operators also get new values for the attributes that hold their widths."""
        layers = {op.layer: op for op in self.coupling.layers if self.touches(op)}
        selections = [
            Select(layer=name, inputs=self._kept(op.inputs[0]), outputs=self._kept(op)) for name, op in layers.items()
        ]
        return [*selections, *self._tensor_edits(layers), *self.width_edits(resized)]

    def _tensor_edits(self, selected: Collection[str]) -> list[SelectTensors]:
        edits = {}
        for op in self.coupling.with_tensors:
            if op.module is None or not (kept := self._kept(op)):
                continue
            width = len(self.coupling.bundles[op])
            own = dict([*op.module.named_parameters(recurse=False), *op.module.named_buffers(recurse=False)])
            done = STANDARD_TENSORS if op.layer in selected else ()
            axes = {name: own[name].shape.index(width) for name in own if width in own[name].shape and name not in done}
            if axes:
                edits[op.layer, width] = SelectTensors(layer=op.layer, axes=axes, channels=kept)
        return list(edits.values())

    def _new_widths(self, op: Op) -> set[tuple[int, int]]:
        """Each number that the operator's code could have been given, before and after: its widths and bounds."""
        masks = [self._stays(each) for each in (*op.inputs, op) if each in self.coupling.bundles]
        if op.kind == "select":
            masks += [masks[0][:bound] for bound in (min(op.attrs["index"]), max(op.attrs["index"]) + 1)]
        return {(len(mask), int(mask.sum())) for mask in masks if len(mask)}

    def width_edits(self, resized: Collection[Op]) -> list[SetWidths]:
        """An attribute is taken for a width if it equals one. `misfit` shows whether that was right."""
        by_layer = defaultdict(list)
        for op in self.coupling.bundles:
            if op in resized and op.module is not None:
                by_layer[op.layer, op.module].append(op)
        edits = []
        for (layer, module), ops in by_layer.items():
            pairs = set().union(*map(self._new_widths, ops))
            outcomes = Counter(old for old, _ in pairs)
            certain = {old: new for old, new in pairs if outcomes[old] == 1}
            pieces = tuple(len(self._stays(op)) for op in ops)
            widths: dict[str, Width] = {}
            for name, old in width_attributes(module).items():
                if old == pieces:  # the sizes of a split, of which equal ones may become unequal
                    new: Width = tuple(int(self._stays(op).sum()) for op in ops)
                else:
                    new = certain.get(old, old) if isinstance(old, int) else tuple(certain.get(n, n) for n in old)
                if new != old:
                    widths[name] = new
            if widths:
                edits.append(SetWidths(layer=layer, widths=widths))
        return edits

    def _labels(self, op: Op) -> Labels | None:
        if op not in self.coupling.bundles:
            return None
        return Labels(self.coupling.axes[op], self.coupling.bundles[op][self._stays(op)])

    def _fits(self, old: Op, new: Op) -> bool:
        """Whether `new` has lost just the channels that `old` should, and takes the rest from the same places."""
        labels = self._labels(old)
        if labels is None:  # a constant
            return True
        shape = tuple(len(labels.values) if axis == labels.axis else side for axis, side in enumerate(old.shape))
        if (new.layer, new.shape) != (old.layer, shape):
            return False
        if new.kind not in REARRANGING or not self.touches(old) or len(new.inputs) != len(old.inputs):
            return True
        if broadcasts(old, self._labels(old.inputs[0])):
            return True
        if [len(source.shape) for source in new.inputs] != [len(source.shape) for source in old.inputs]:
            return True  # a shuffle that is recognised as one operator at only one of the two widths
        rows = by_channel(new, rearrange(new, [self._labels(source) for source in old.inputs]), labels.axis)
        return bool(((rows == labels.values[:, None]) | (rows == UNLABELLED)).all())

    def misfit(self, graph: Graph, recorded: list[Op], finished: bool) -> Op | None:
        """The operator of `graph` to blame if the pruned model, whose trace is `recorded`, went wrong."""
        new_ops = {op.number: op for op in recorded}
        latest_changed = None
        for op in graph.ops:
            latest_changed = op if self.touches(op) else latest_changed
            if op.number in new_ops:
                if not self._fits(op, new_ops[op.number]):
                    return latest_changed
            elif not finished and op.number >= 0:
                return latest_changed
        return None if finished else latest_changed
