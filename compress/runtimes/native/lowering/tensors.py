"""Where each tensor of the model lives among the native nodes, and how to get it in the form that a layer needs."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from compress.graph.ops import Op
from compress.runtimes.base import Unsupported
from compress.runtimes.native.lowering.addresses import AddressSpace
from compress.runtimes.native.lowering.views import MIN_COVER, View
from compress.runtimes.native.node import Node, Size
from compress.runtimes.native.operators.elementwise import Constant
from compress.runtimes.native.operators.parts import Statistics

Handler = Callable[["Tensors", Op], None]
HANDLERS: dict[str, Handler] = {}


def handles(*kinds: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(kinds, handler))
        return handler

    return register


def refusal(op: Op) -> Unsupported:
    return Unsupported(f"The native runtime has no kernel for {op!r}. Use --runtime onnxruntime or openvino.")


def as_array(tensor: Tensor | None, length: int = 0) -> np.ndarray:
    return np.zeros(length, np.float32) if tensor is None else tensor.detach().cpu().float().numpy()


def as_table(values: np.ndarray, axis: int) -> np.ndarray:
    """Pixels × channels, with `axis` for the channels and all other axes for the pixels."""
    return np.moveaxis(values, axis, -1).reshape(-1, values.shape[axis])


def map_size(shape: tuple[int, ...], axis: int) -> Size:
    """The last of the other axes makes the columns."""
    others = (1, *shape[:axis], *shape[axis + 1 :])
    return math.prod(others[:-1]), others[-1]


class Tensors:
    """A tensor is held as a view of whole channels along one of its axes, or else as addresses."""

    def __init__(self, statistics: dict[Op, Statistics], lanes: int) -> None:
        self.statistics, self.lanes, self.space = statistics, lanes, AddressSpace()
        self._views: dict[Op, dict[int, View]] = {}  # by axis
        self._addresses: dict[Op, np.ndarray] = {}

    def put(self, op: Op, view: View, axis: int = 1) -> None:
        self._views[op] = {axis: view}

    def put_addresses(self, op: Op, addresses: np.ndarray) -> None:
        self._addresses[op] = addresses.reshape(op.shape or 1)

    def has_view(self, op: Op, axis: int) -> bool:
        return axis in self._views.get(op, ())

    def axis(self, op: Op) -> int:
        """The one that is cheapest to have as channels."""
        return next(iter(self._views[op])) if op in self._views else self.space.channel_axis(self.addresses(op))

    def addresses(self, op: Op) -> np.ndarray:
        if op not in self._addresses:
            if op.kind == "constant":
                values = as_array(op.attrs["value"]).reshape(op.shape or 1)
                table = as_table(values, axis := min(1, values.ndim - 1))
                node = Constant(inputs=[], shape=(*map_size(values.shape, axis), table.shape[1]), values=table)
                self.put(op, View.of(node), axis)
            (axis, view), *_ = self._views[op].items()
            others = (*op.shape[:axis], *op.shape[axis + 1 :])
            self._addresses[op] = np.moveaxis(self.space.table(view).reshape(*others, -1), -1, axis)
        return self._addresses[op]

    def view(self, op: Op, axis: int, size: Size | None = None) -> View:
        """A copy made for one reader serves the later ones too."""
        view = self._views.get(op, {}).get(axis)
        if view is None or size not in (None, view.size):
            table = as_table(self.addresses(op), axis)
            view = self.space.view(table, size or map_size(op.shape, axis), op.layer, any_size=size is None)
            self._views.setdefault(op, {})[axis] = view
        return view

    def compact(self, op: Op, axis: int, size: Size | None = None) -> View:
        """A view that per-channel operators can work on node by node."""
        view = self.view(op, axis, size).compact(op.layer)
        self._views[op][axis] = view
        return view

    def maps(self, op: Op, reader: Op, compact: bool = True) -> View:
        """One image's channels × height × width."""
        if len(op.shape) != 4 or op.shape[0] != 1:
            raise refusal(reader)
        return (self.compact if compact else self.view)(op, 1, (op.shape[2], op.shape[3]))

    def per_channel(
        self, op: Op, axis: int, operator: type[Node], fields: dict[str, Any], **arrays: np.ndarray
    ) -> None:
        """`op` is an element-wise operator, whose `arrays` run along `axis` or hold one value."""
        (source,) = op.inputs

        def before_the_move(node: Node, positions: np.ndarray) -> Node:
            own: dict[str, Any] = {name: values.take(positions, mode="clip") for name, values in arrays.items()}
            return operator(inputs=[node], shape=node.shape, layer=op.layer, **fields, **own)

        if source not in self._views:
            varies = any(len(values) > 1 for values in arrays.values())
            addresses = self.addresses(source) if varies else self.addresses(source)[None]
            moved = self.space.per_channel(addresses, axis if varies else 0, before_the_move, MIN_COVER)
            if moved is not None:
                return self.put_addresses(op, moved)
        view = self.compact(source, axis)
        self.put(op, view.each(operator, view.size, op.layer, fields, **arrays), axis)

    def as_output(self, op: Op) -> Node:
        """A copy in PyTorch's order."""
        if self.has_view(op, 1) and op.shape[0] == 1:
            output = self.view(op, 1).gather("output")
            output.planar = True
            return output
        addresses = self.addresses(op)
        axis, flat = self.axis(op), np.arange(addresses.size).reshape(addresses.shape)
        write = np.stack([places := as_table(flat, axis), np.zeros_like(places)], axis=-1)
        return self.space.remap(as_table(addresses, axis), write, shape=(1, flat.size, 1), layer="output", planar=True)
