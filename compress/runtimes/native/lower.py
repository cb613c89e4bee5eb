"""From a traced model to the native graph."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from compress.graph.ops import Op
from compress.graph.trace import Graph
from compress.runtimes.base import Unsupported
from compress.runtimes.native.nodes import Node
from compress.runtimes.native.views import View

WIDEST_VECTOR = 16
Ranges = dict[Op, np.ndarray]  # for each channel of an operator's output, its least and greatest value


def _array(tensor: Tensor | None, length: int = 0) -> np.ndarray:
    return np.zeros(length, np.float32) if tensor is None else tensor.detach().cpu().float().numpy()


def _size(op: Op) -> tuple[int, int]:
    return (op.shape[2], op.shape[3]) if len(op.shape) == 4 else (1, 1)


def _refuse(op: Op) -> Unsupported:
    return Unsupported(f"The native runtime has no kernel for {op!r}. Use --runtime onnxruntime or openvino.")


class _Lowering:
    def __init__(self, ranges: Ranges) -> None:
        self.views: dict[Op, View] = {}
        self.ranges = ranges

    def compact(self, op: Op) -> View:
        """A copy made for one reader serves the later ones too."""
        self.views[op] = self.views[op].compact(op.layer)
        return self.views[op]

    def each(self, op: Op, view: View, kind: str, attrs: dict[str, Any], **arrays: np.ndarray) -> View:
        """A per-channel operator, applied to each node under the view."""
        nodes = {}
        for node in view.parts:
            own = {name: view.scatter(node, values) for name, values in arrays.items()}
            nodes[node] = Node(kind, [node], (*_size(op), node.channels), attrs, own, op.layer)
        return view.moved(nodes)

    def window(self, op: Op, kernel: tuple[int, ...], fill: float = 0.0) -> tuple[Op, dict[str, Any]]:
        """The tensor that a sliding window reads, and its geometry. An explicit pad before it becomes its padding."""
        source, padding = op.inputs[0], op.attrs.get("padding", (0, 0))
        if source.kind == "pad":
            if source.attrs["value"] != fill:
                raise _refuse(source)
            source, padding = source.inputs[0], tuple(np.add(padding, source.attrs["padding"]).tolist())
        geometry = {name: op.attrs.get(name, (1, 1)) for name in ("stride", "dilation")}
        return source, {"kernel": tuple(kernel), "padding": padding, **geometry}

    def conv(self, op: Op) -> View:
        weight, bias = _array(op.attrs["weight"]), _array(op.attrs["bias"], op.channels)
        source, geometry = self.window(op, weight.shape[2:])
        if op.depthwise:
            repeats = op.channels // source.channels
            view = self.compact(source).select([channel // repeats for channel in range(op.channels)]).compact(op.layer)
            if geometry["kernel"] == geometry["stride"] == (1, 1) and view.size == _size(op):
                return self.each(op, view, "affine", {}, scale=weight.flatten(), shift=bias)
            return self.each(op, view, "depthwise", geometry, weight=weight[:, 0], bias=bias)
        return self.dense(op, source, geometry, weight, bias)

    def linear(self, op: Op) -> View:
        source = op.inputs[0].inputs[0] if op.inputs[0].kind == "flatten" else op.inputs[0]
        weight = _array(op.attrs["weight"]).reshape(op.channels, source.channels, *_size(source))
        geometry = {"kernel": _size(source), "padding": (0, 0), "stride": (1, 1), "dilation": (1, 1)}
        return self.dense(op, source, geometry, weight, _array(op.attrs["bias"], op.channels))

    def dense(self, op: Op, source: Op, geometry: dict[str, Any], weight: np.ndarray, bias: np.ndarray) -> View:
        """One node for each group. Groups too narrow to fill a vector share a node, with zeros between them."""
        groups, places = op.attrs["groups"], list[tuple[Node, int]]()
        outputs, inputs = len(weight) // groups, weight.shape[1]
        for first in range(0, groups, step := max(1, WIDEST_VECTOR // outputs)):
            count, rows = min(step, groups - first), slice(first * outputs, (first + step) * outputs)
            diagonal = np.kron(np.eye(count, dtype=np.float32), np.ones((outputs, inputs), np.float32))
            filters, shift = np.tile(weight[rows], (1, count, 1, 1)) * diagonal[..., None, None], bias[rows]
            span = range(first * inputs, (first + count) * inputs)
            parts, arrays = self.views[source].select(span).parts, {"bias": shift}
            for number, (read, own) in enumerate(parts.values()):
                arrays |= {f"weight{number}": filters[:, own].transpose(0, 2, 3, 1), f"read{number}": read}
                if source in self.ranges:
                    arrays[f"range{number}"] = self.ranges[source][span][own]
            places += View.of(Node("conv", list(parts), (*_size(op), len(filters)), geometry, arrays, op.layer)).places
        return View(tuple(places))

    def affine(self, op: Op) -> View:
        arrays = {name: _array(op.attrs[name]) for name in ("scale", "shift")}
        return self.each(op, self.compact(op.inputs[0]), "affine", {}, **arrays)

    def unary(self, op: Op) -> View:
        return self.each(op, self.compact(op.inputs[0]), op.kind, op.attrs)

    def pool(self, op: Op) -> View:
        kernel, maximum = op.attrs["kernel"], op.attrs["function"] == "max"
        source, geometry = self.window(op, kernel, -np.inf if maximum else 0.0)
        view = self.compact(source)
        if maximum:
            return self.each(op, view, "maxpool", geometry)
        # PyTorch divides a window by the part of it that lies inside the map, or inside its padding if that counts.
        inside = zip(_size(op), geometry["stride"], kernel, _size(op.inputs[0]), op.attrs["padding"], strict=True)
        if any(
            (count - 1) * step + side > extent + 2 * pad or (pad and not op.attrs["count_padding"])
            for count, step, side, extent, pad in inside
        ):
            raise _refuse(op)
        weight = np.full((1, *kernel), 1 / np.prod(kernel), np.float32)
        return self.each(op, view, "depthwise", geometry, weight=weight, bias=np.zeros(1, np.float32))

    def binary(self, op: Op) -> View:
        """The larger operand, or else the one in fewer pieces, keeps its arrangement."""
        first, second = sorted(
            op.inputs, key=lambda x: (-np.prod(_size(x)), x.kind == "upsample", len(self.views[x].parts))
        )
        lead = self.compact(first)
        pairs = zip(lead.parts, self.views[second].arranged_as(lead, op.layer).parts, strict=True)
        return lead.moved({a: Node(op.kind, [a, b], a.shape, layer=op.layer) for a, b in pairs})

    def view(self, op: Op) -> View | None:
        """None for an operator that its readers absorb."""
        absorbing = {"pad": ("conv", "pool"), "flatten": ("linear",)}
        if op.kind in absorbing and op.users and all(user.kind in absorbing[op.kind] for user in op.users):
            return None
        handlers: dict[str, Callable[[Op], View]] = {
            "input": lambda op: View.of(Node("input", [], (*_size(op), op.channels), {"planar": True})),
            "reshape": lambda op: self.views[op.inputs[0]],
            "select": lambda op: self.views[op.inputs[0]].select(op.attrs["index"]),
            "concat": lambda op: View(tuple(place for source in op.inputs for place in self.views[source].places)),
            "conv": self.conv,
            "linear": self.linear,
            "pool": self.pool,
            **dict.fromkeys(("norm", "affine"), self.affine),
            **dict.fromkeys(("act", "mean", "upsample"), self.unary),
            **dict.fromkeys(("add", "mul"), self.binary),
        }
        if op.kind not in handlers or op.shape[0] != 1 or (len(op.shape) != 4 and np.prod(op.shape[2:]) != 1):
            raise _refuse(op)
        return handlers[op.kind](op)


def lower(graph: Graph, ranges: Ranges) -> Node:
    """The node that writes the model's output, for one image. Convolutions note the `ranges` of what they read."""
    if len(graph.outputs) != 1:
        raise Unsupported("The native runtime needs a model that returns one tensor.")
    lowering = _Lowering(ranges)
    for op in graph.ops:
        if view := lowering.view(op):
            lowering.views[op] = view
    output = lowering.views[graph.outputs[0]].gather("output")
    output.attrs = {"planar": True}
    return output
