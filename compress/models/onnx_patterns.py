"""The layers that exporters spell out in several nodes, put together again, so that they run as one."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from onnx import numpy_helper

from compress.models.onnx_graph import Constants, Node
from compress.models.onnx_layers import is_pytorchs_hard_sigmoid

Match = tuple[Node, list[Node]]  # the node that takes the place of a pattern's last, and the others that it makes idle


class _Matcher:
    def __init__(self, nodes: list[Node], constants: Constants, outputs: Iterable[str]) -> None:
        self.constants = constants
        self.makers = {name: node for node in nodes for name in node.outputs}
        self.readers = Counter([*outputs, *(name for node in nodes for name in node.inputs)])

    def maker(self, name: str, operator: str) -> Node | None:
        """The node that makes a value, if it is that operator and only one node reads it."""
        node = self.makers.get(name)
        return node if node and node.operator == operator and self.readers[name] == 1 else None

    def operands(self, node: Node | None, operator: str) -> list[tuple[str, str]]:
        """Both orders of the operands of an addition or a multiplication."""
        if node is None or node.operator != operator:
            return []
        return [(node.inputs[0], node.inputs[1]), (node.inputs[1], node.inputs[0])]

    def is_number(self, name: str, number: float) -> bool:
        value = self.constants.get(name)
        return value is not None and value.size == 1 and math.isclose(value.item(), number, rel_tol=1e-6)

    def other_than(self, node: Node | None, operator: str, number: float) -> str:
        """The operand beside that number, or ""."""
        return next((x for x, other in self.operands(node, operator) if self.is_number(other, number)), "")

    def gated(self, last: Node) -> Iterator[Match]:
        """x * sigmoid(x), x * hardsigmoid(x) and x * tanh(softplus(x))."""
        for x, gate in self.operands(last, "Mul"):
            if (node := self.maker(gate, "Sigmoid")) and node.inputs == (x,):
                yield Node("Swish", (x,), last.outputs, name=last.name), [node]
            node = self.maker(gate, "HardSigmoid")
            if node and node.inputs == (x,) and is_pytorchs_hard_sigmoid(**node.attributes):
                yield Node("HardSwish", (x,), last.outputs, name=last.name), [node]
            node = self.maker(gate, "Tanh")
            if node and (softplus := self.maker(node.inputs[0], "Softplus")) and softplus.inputs == (x,):
                yield Node("Mish", (x,), last.outputs, name=last.name), [node, softplus]

    def _one_plus_erf(self, name: str, x: str) -> list[Node]:
        """The nodes of 1 + erf(x / √2), if that is what the value is."""
        add = self.maker(name, "Add")
        erf = self.maker(self.other_than(add, "Add", 1), "Erf")
        div = erf and self.maker(erf.inputs[0], "Div")
        return (
            [add, erf, div]
            if add and erf and div and div.inputs[0] == x and self.is_number(div.inputs[1], 2**0.5)
            else []
        )

    def gelu(self, last: Node) -> Iterator[Match]:
        """The product of x, 1 + erf(x / √2) and a half, in any order."""
        for outer, product in self.operands(last, "Mul"):
            inner = self.maker(product, "Mul")
            for first, second in self.operands(inner, "Mul"):
                for half, x, rest in ((outer, first, second), (first, outer, second), (first, second, outer)):
                    if inner and self.is_number(half, 0.5) and (nodes := self._one_plus_erf(rest, x)):
                        yield Node("Gelu", (x,), last.outputs, name=last.name), [inner, *nodes]

    def biased_matmul(self, last: Node) -> Iterator[Match]:
        for product, bias in self.operands(last, "Add"):
            if (matmul := self.maker(product, "MatMul")) and {bias, matmul.inputs[1]} <= self.constants.keys():
                weight = self.constants[matmul.inputs[1]]
                if weight.ndim == 2 and self.constants[bias].shape == weight.shape[1:]:
                    yield Node("MatMul", (*matmul.inputs, bias), last.outputs, name=matmul.name), [matmul]

    def squeeze(self, last: Node) -> Iterator[Match]:
        """PyTorch's squeeze leaves a side that is not 1, so on a side of unknown length it is exported as a branch."""
        if last.operator != "If":
            return
        squeezing, other = (list(last.attributes[f"{branch}_branch"].node) for branch in ("then", "else"))
        if [node.op_type for node in (*squeezing, *other)] == ["Constant", "Squeeze", "Identity"]:
            axes = numpy_helper.to_array(squeezing[0].attribute[0].t).tolist()
            yield Node("Squeeze", (squeezing[1].input[0],), last.outputs, {"axes": axes}), []

    def _grouped_instance_norm(self, name: str) -> list[Node]:
        """Reshape to N × groups × rest, normalise with no weights of its own, and reshape back."""
        back = self.maker(name, "Reshape")
        norm = back and self.maker(back.inputs[0], "InstanceNormalization")
        split = norm and self.maker(norm.inputs[0], "Reshape")
        if not (back and norm and split and {split.inputs[1], *norm.inputs[1:]} <= self.constants.keys()):
            return []
        shape, scale, shift = (self.constants[name] for name in (split.inputs[1], *norm.inputs[1:]))
        return [split, norm, back] if len(shape) == 3 and (scale == 1).all() and not shift.any() else []

    def group_norm(self, last: Node) -> Iterator[Match]:
        for scaled, bias in self.operands(last, "Add"):
            mul = self.maker(scaled, "Mul")
            for normalised, weight in self.operands(mul, "Mul"):
                nodes = self._grouped_instance_norm(normalised)
                arrays = [self.constants.get(name, np.empty(0)) for name in (weight, bias)]
                if mul and nodes and all(array.shape[-3:] == (arrays[0].size, 1, 1) for array in arrays):
                    split, norm, _ = nodes
                    flat = (f"{last.outputs[0]}/scale", f"{last.outputs[0]}/shift")
                    self.constants.update(zip(flat, (array.reshape(-1) for array in arrays), strict=True))
                    attributes = norm.attributes | {"num_groups": len(self.constants[norm.inputs[1]])}
                    whole = Node("GroupNormalization", (split.inputs[0], *flat), last.outputs, attributes, norm.name)
                    yield whole, [*nodes, mul]


def _with_even_padding(node: Node, constants: Constants) -> list[Node]:
    """A convolution pads both ends alike in PyTorch, so any other padding becomes a node before it."""
    if node.operator != "Conv" or node.inputs[1] not in constants:
        return [node]
    kernel, attributes = constants[node.inputs[1]].shape[2:], dict(node.attributes)
    pads, auto_pad = attributes.pop("pads", []), attributes.pop("auto_pad", "NOTSET")
    if auto_pad.startswith("SAME"):
        steps = {name: attributes.get(name, [1] * len(kernel)) for name in ("strides", "dilations")}
        operator, settings = "PadSame", {"kernel_shape": kernel, "auto_pad": auto_pad, **steps}
    elif pads[: len(kernel)] != pads[len(kernel) :]:
        operator, settings = "Pad", {"pads": pads, "axes": range(2, 2 + len(kernel))}
    else:
        return [node]
    padded = f"{node.outputs[0]}/padded"
    conv = replace(node, inputs=(padded, *node.inputs[1:]), attributes=attributes, alone=b"")
    return [Node(operator, node.inputs[:1], (padded,), settings), conv]


def regrouped(nodes: list[Node], constants: Constants, outputs: Iterable[str]) -> list[Node]:
    matcher, idle, kept = _Matcher(nodes, constants, outputs), set[int](), []
    patterns = (matcher.gated, matcher.gelu, matcher.biased_matmul, matcher.squeeze, matcher.group_norm)
    for node in nodes:
        whole, parts = next((match for pattern in patterns for match in pattern(node)), (node, []))
        idle.update(map(id, parts))
        kept.append(whole)
    return [part for node in kept if id(node) not in idle for part in _with_even_padding(node, constants)]
