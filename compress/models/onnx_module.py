"""An ONNX graph as an ordinary PyTorch module, so that it is traced, counted and compiled as any other is.

Values that depend on the image are tensors. Constants and shapes are NumPy arrays, so the tracer never sees shape
arithmetic. A node that PyTorch has no call for runs on ONNX Runtime, and shows in a trace under its operator's name.
"""

import contextlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from compress.errors import UserError
from compress.models.onnx_graph import Constants, Node, run_alone
from compress.models.onnx_layers import LAYERS, for_vectors
from compress.models.onnx_ops import OPERATORS, require, sides
from compress.outputs import leaves, rebuild

Value = Tensor | np.ndarray | None
Dimensions = tuple[int | None, ...]  # None for one that the file leaves open
# What the table's functions, and PyTorch beneath them, raise for a use that they do not cover.
NOT_COVERED = (RuntimeError, TypeError, ValueError, LookupError, AssertionError, AttributeError, ArithmeticError)


def _layer_name(node: Node) -> str:
    """What the layer was called in PyTorch, if an exporter kept that in the name of its weight or of the node."""
    if len(node.inputs) > 1 and node.inputs[1].endswith(".weight"):
        name = node.inputs[1].removesuffix(".weight")
    else:  # as in /features/features.0/conv/Conv, where a scope may repeat the one before it
        *scopes, own = node.name.strip("/").split("/")
        inner = [*scopes[1:], ""]
        name = "_".join(scope for scope, after in zip(scopes, inner, strict=False) if not after.startswith(f"{scope}."))
        name = name or own or node.operator.lower()
    return re.sub(r"\W+", "_", name, flags=re.ASCII)[-100:]


def _as_tensor(value: Value, like: Tensor) -> Tensor | None:
    if not isinstance(value, np.ndarray):
        return value
    same_kind = value.dtype == np.float32 and like.is_floating_point()
    return torch.tensor(value, device=like.device, dtype=like.dtype if same_kind else None)


def _as_setting(value: Value) -> Any:
    require(not isinstance(value, Tensor))
    return None if value is None else value.tolist()


def _on_onnx_runtime(node: Node, inputs: list[Value]) -> list[Tensor]:
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    if torch.jit.is_tracing() or any(tensor.requires_grad and torch.is_grad_enabled() for tensor in tensors):
        raise UserError(
            f"Only ONNX Runtime can compute this model's {node.operator}, so the model cannot be trained or exported "
            "again. Start from the PyTorch module that it came from."
        )

    def compute(*_: Tensor) -> list[Tensor]:
        if has_torch_function(tensors):  # as PyTorch's own functions do, so that a tracer sees one call
            return handle_torch_function(compute, tensors, *tensors)
        arrays = [value.cpu().numpy() if isinstance(value, Tensor) else value for value in inputs]
        try:
            return [torch.from_numpy(output).to(tensors[0].device) for output in run_alone(node, arrays)]
        except Exception as error:  # ONNX Runtime's exceptions have no base of their own
            raise RuntimeError(f"{node.operator} fails on ONNX Runtime: {error}") from error

    compute.__name__ = node.operator
    return compute()


class OnnxModel(nn.Module):
    content: bytes | None = None  # the user's own file, for the runtimes that read ONNX
    digest = ""  # of the weights as that file has them

    def __init__(
        self, nodes: list[Node], constants: Constants, input: str, shape: Dimensions, outputs: list[str], layout: Any
    ) -> None:
        """`layout` has the containers in which `forward` returns the outputs."""
        super().__init__()
        self.nodes, self.input, self.shape, self.outputs, self.layout = nodes, input, shape, outputs, layout
        self.in_pieces = False  # whether other batches than the file's own must be cut to that size
        self.layers = nn.ModuleDict()
        for node in nodes:
            self._add_layer(node, constants)
        read = {*outputs, *(name for node in nodes for name in self._operands(node))}
        self.constants = {name: constants[name] for name in read if name in constants}
        last_readers = {name: node for node in nodes for name in node.inputs if name not in outputs}
        self.spent = [[name for name in set(node.inputs) if last_readers.get(name) is node] for node in nodes]

    @property
    def unsupported(self) -> str | None:
        """The operators that only ONNX Runtime computes, if there are any."""
        return ", ".join(sorted({node.operator for node in self.nodes if node.foreign})) or None

    @staticmethod
    def _operands(node: Node) -> Sequence[str]:
        return node.inputs[:1] if node.layer else node.inputs

    def _add_layer(self, node: Node, constants: Constants) -> None:
        if node.operator not in LAYERS or not all(name in constants for name in node.inputs[1:] if name):
            return
        with contextlib.suppress(*NOT_COVERED):
            layer = LAYERS[node.operator](*(constants.get(name) for name in node.inputs[1:]), **node.attributes)
            name = base = _layer_name(node)
            for number in range(2, len(self.nodes) + 3):
                if not hasattr(self.layers, name):
                    break
                name = f"{base}_{number}"
            self.layers[name], node.layer = layer, name

    def _in_pytorch(self, node: Node, inputs: list[Value], batch: int) -> list[Tensor]:
        if node.layer:
            return [self.layers[node.layer](inputs[0])]
        operator, first = OPERATORS[node.operator], next(value for value in inputs if isinstance(value, Tensor))
        tensors = [_as_tensor(value, first) for value in inputs[: operator.tensors]]
        settings = [_as_setting(value) for value in inputs[operator.tensors :]]
        if node.operator == "Reshape" and settings[0][:1] == [self.shape[0]] and sides(first)[:1] == [batch]:
            settings[0][0] = batch  # the file has its one batch size written in
        return leaves(operator.function(*tensors, *settings, **node.attributes))

    def _from_shapes(self, node: Node, inputs: list[Any]) -> Sequence[Value]:
        """A node that depends on the input's shape, and not on its values."""
        if not node.layer:
            return run_alone(node, inputs)
        layer = self.layers[node.layer]
        weight = next(layer.parameters(), None)
        return [layer(torch.tensor(inputs[0])).numpy() if weight is None else layer(_as_tensor(inputs[0], weight))]

    def _compute(self, node: Node, inputs: list[Value], batch: int) -> Sequence[Value]:
        if node.operator == "Shape" and isinstance(inputs[0], Tensor):
            return [np.array(sides(inputs[0])[node.attributes.get("start") : node.attributes.get("end")], np.int64)]
        if not any(isinstance(value, Tensor) for value in inputs):
            return self._from_shapes(node, inputs)
        return _on_onnx_runtime(node, inputs) if node.foreign else self._in_pytorch(node, inputs, batch)

    def _compute_or_hand_over(self, node: Node, inputs: list[Value], batch: int) -> Sequence[Value]:
        layer = self.layers[node.layer] if node.layer else None
        if isinstance(layer, nn.BatchNorm2d) and isinstance(inputs[0], Tensor) and inputs[0].ndim < 4:
            self.layers[node.layer] = for_vectors(layer)
        try:
            results = self._compute(node, inputs, batch)
            require(len(results) == len(node.outputs))
        except NOT_COVERED:
            if node.layer or node.foreign:
                raise
            node.foreign = True
            return self._compute(node, inputs, batch)
        return results

    def _run(self, images: Tensor, compute: Callable[[Node, list[Value], int], Sequence[Value]]) -> list[Any]:
        values: dict[str, Value] = {"": None, **self.constants, self.input: images}
        batch = sides(images)[0]
        for node, spent in zip(self.nodes, self.spent, strict=True):
            inputs = [values[name] for name in self._operands(node)]
            values.update(zip(node.outputs, compute(node, inputs, batch), strict=True))
            for name in filter(None, spent):
                values.pop(name, None)
        return [_as_tensor(values[name], images) for name in self.outputs]

    @torch.no_grad()
    def rehearse(self, images: Tensor) -> list[Tensor]:
        """The first run, which finds the nodes that have to go to ONNX Runtime."""
        return self.eval()._run(images, self._compute_or_hand_over)

    def _run_in_pieces(self, images: Tensor, batch: int) -> list[Tensor]:
        count = len(images)
        if torch.jit.is_tracing():
            raise UserError(f"This ONNX model takes only batches of {batch}, and cannot be exported for others.")
        filled = images[torch.arange(count + -count % batch) % count]
        pieces = [self._run(piece, self._compute) for piece in filled.split(batch)]
        joined = [torch.cat(parts) for parts in zip(*pieces, strict=True)]
        return [output[:count] if len(output) == len(filled) else output for output in joined]

    def forward(self, images: Tensor) -> Any:
        own_batch, *fixed = self.shape
        batch, *given = sides(images)
        if len(given) != 3 or any(side not in (None, other) for side, other in zip(fixed, given, strict=True)):
            takes = "×".join(str(side or "any") for side in fixed)
            raise UserError(f"This ONNX model takes only {takes} images, not {'×'.join(map(str, given))}.")
        with torch.set_grad_enabled(torch.is_grad_enabled() and (self.training or not self.unsupported)):
            if self.in_pieces and own_batch and batch != own_batch:
                return rebuild(self.layout, self._run_in_pieces(images, own_batch))
            return rebuild(self.layout, self._run(images, self._compute))
