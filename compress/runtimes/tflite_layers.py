"""The layers of a .tflite model, and the model with one of them rounded."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

from compress.runtimes.layers import Layers, Node

# Each takes its filters as its second input. This is the axis along which they have a scale each.
FILTER_AXES = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "TRANSPOSE_CONV": 0, "FULLY_CONNECTED": 0}
MOST_RESCALE = 128  # from a layer's integer sums to its output. XNNPACK takes less than 256

Ranges = dict[str, tuple[float, float]]  # each activation's least and greatest value, with zero between them


def _module_path(tensor: str) -> str:
    """The converter names a tensor `package.Class_attribute/...;`, after the modules around it, outermost first."""
    scopes = tensor.partition(";")[0].split("/")[2:]  # less the channels-last wrapper, and the model itself
    return ".".join(scope.rpartition(".")[2].partition("_")[2] for scope in scopes) or "model"


def _serialised(model: schema.ModelT) -> bytes:
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def _filters(model: schema.ModelT, op: schema.OperatorT) -> np.ndarray | None:
    if flatbuffer_utils.opcode_to_name(model, op.opcodeIndex) not in FILTER_AXES:
        return None
    tensor = model.subgraphs[0].tensors[op.inputs[1]]
    data = model.buffers[tensor.buffer].data
    return None if data is None else np.frombuffer(data, np.float32).reshape(tensor.shape)


class TfliteLayers(Layers):
    """`content` is the model with short, distinct names for its tensors. A node has the name of its first output."""

    def __init__(self, content: bytes) -> None:
        model = flatbuffer_utils.read_model_from_bytearray(content)
        graph = model.subgraphs[0]
        names = [f"{_module_path(tensor.name.decode())}:{number}" for number, tensor in enumerate(graph.tensors)]
        for tensor, name in zip(graph.tensors, names, strict=True):
            tensor.name = name.encode()
        self.content = _serialised(model)

        def named(numbers: Any) -> list[str]:
            return [names[number] for number in numbers if number >= 0]  # an absent input is -1

        nodes, self._filter_steps = [], {}
        for op in graph.operators:
            name, filters = names[op.outputs[0]], _filters(model, op)
            nodes.append(Node(name, filters is not None, named(op.inputs), named(op.outputs)))
            if filters is not None:
                self._filter_steps[name] = float(np.abs(filters).max()) / 127
        super().__init__(nodes, names[graph.inputs[0]], named(graph.outputs))

    def widened_for_xnnpack(self, ranges: Ranges, spared: Sequence[Node]) -> Ranges:
        """XNNPACK refuses a node whose tensors' steps are too far apart. Neither change here loses anything."""
        # Any range holds a tensor of zeros, such as a new gate.
        widened = {tensor: limits if any(limits) else (-1.0, 1.0) for tensor, limits in ranges.items()}
        for node in self.nodes:
            if node.weighted and node not in spared:
                # An output needs no step far finer than that of the integer sums that it is made from.
                widest_input = max((np.ptp(widened[tensor]) for tensor in self.varying & set(node.inputs)), default=0)
                least = widest_input * self._filter_steps[node.name] / MOST_RESCALE
                low, high = widened[node.name]
                factor = max(1.0, least / (high - low))
                widened[node.name] = low * factor, high * factor
        return widened

    def rounded(self, layer: str, ranges: Ranges) -> bytes:
        """The fp32 model in which this layer alone is rounded as in int8."""
        model = flatbuffer_utils.read_model_from_bytearray(self.content)
        graph = model.subgraphs[0]
        for node, op in zip(self.nodes, graph.operators, strict=True):
            if node.name == layer:
                _round_filters(model, op)
        for number, tensor in enumerate(list(graph.tensors)):
            if (name := tensor.name.decode()) in self.tensors[layer] and any(ranges.get(name, ())):
                _round_activation(model, number, *ranges[name])
        return _serialised(model)


def _round_filters(model: schema.ModelT, op: schema.OperatorT) -> None:
    values, axis = _filters(model, op), FILTER_AXES[flatbuffer_utils.opcode_to_name(model, op.opcodeIndex)]
    assert values is not None
    buffer = model.buffers[model.subgraphs[0].tensors[op.inputs[1]].buffer]
    others = tuple(other for other in range(values.ndim) if other != axis)
    step = np.abs(values).max(others, keepdims=True).clip(1e-20) / 127
    buffer.data = (np.rint(values / step) * step).ravel().view(np.uint8)


def _round_activation(model: schema.ModelT, number: int, low: float, high: float) -> None:
    """Put a FAKE_QUANT between a tensor and all that read it."""
    graph = model.subgraphs[0]
    rounded = len(graph.tensors)
    graph.tensors.append(copy.copy(graph.tensors[number]))

    def redirected(numbers: Any) -> list[int]:
        return [rounded if each == number else each for each in numbers]

    for op in graph.operators:
        op.inputs = redirected(op.inputs)
    graph.outputs = redirected(graph.outputs)
    for output in model.signatureDefs[0].outputs:
        (output.tensorIndex,) = redirected([output.tensorIndex])

    code = schema.BuiltinOperator.FAKE_QUANT
    model.operatorCodes.append(schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code))
    rounding = schema.OperatorT(
        opcodeIndex=len(model.operatorCodes) - 1,
        inputs=[number],
        outputs=[rounded],
        builtinOptionsType=schema.BuiltinOptions.FakeQuantOptions,
        builtinOptions=schema.FakeQuantOptionsT(min=low, max=high, numBits=8),
    )
    after_writer = next((place + 1 for place, op in enumerate(graph.operators) if number in op.outputs), 0)
    graph.operators.insert(after_writer, rounding)
