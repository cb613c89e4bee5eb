"""The layers of a .tflite model, and the model with one of them rounded."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

from compress.runtimes.layers import Layers, Node

# Each takes its filters as its second input. This is the axis along which they have a scale each.
FILTER_AXES = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "TRANSPOSE_CONV": 0, "FULLY_CONNECTED": 0}


def _module_path(tensor: str) -> str:
    """The converter names a tensor `package.Class_attribute/...;`, after the modules around it, outermost first."""
    scopes = tensor.partition(";")[0].split("/")[2:]  # less the channels-last wrapper, and the model itself
    return ".".join(scope.rpartition(".")[2].partition("_")[2] for scope in scopes)


def _serialised(model: schema.ModelT) -> bytes:
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def _int8_limits(content: bytes) -> dict[str, tuple[float, float]]:
    """The least and the greatest value that each quantised activation can take."""
    limits = {}
    for tensor in flatbuffer_utils.read_model_from_bytearray(content).subgraphs[0].tensors:
        if tensor.type == schema.TensorType.INT8 and tensor.quantization and tensor.quantization.scale is not None:
            step, zero = float(tensor.quantization.scale[0]), int(tensor.quantization.zeroPoint[0])
            limits[tensor.name.decode()] = step * (-128 - zero), step * (127 - zero)
    return limits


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

        nodes = []
        for op in graph.operators:
            kind = flatbuffer_utils.opcode_to_name(model, op.opcodeIndex)
            has_filters = kind in FILTER_AXES and model.buffers[graph.tensors[op.inputs[1]].buffer].data is not None
            nodes.append(Node(names[op.outputs[0]], has_filters, named(op.inputs), named(op.outputs)))
        super().__init__(nodes, names[graph.inputs[0]], named(graph.outputs))

    def _rounded(self, layer: str, limits: Mapping[str, tuple[float, float]]) -> bytes:
        model = flatbuffer_utils.read_model_from_bytearray(self.content)
        graph = model.subgraphs[0]
        for node, op in zip(self.nodes, graph.operators, strict=True):
            if node.name == layer:
                _round_filters(model, op)
        for number, tensor in enumerate(list(graph.tensors)):
            if (name := tensor.name.decode()) in self.tensors[layer] and name in limits:
                _round_activation(model, number, *limits[name])
        return _serialised(model)

    def each_rounded(self, quantised: bytes) -> Iterator[tuple[str, bytes]]:
        """Each layer's name, with the fp32 model in which that layer alone is rounded as it is in `quantised`."""
        limits = _int8_limits(quantised)
        for layer in list(self.tensors):
            yield layer, self._rounded(layer, limits)


def _round_filters(model: schema.ModelT, op: schema.OperatorT) -> None:
    tensor = model.subgraphs[0].tensors[op.inputs[1]]
    buffer, axis = model.buffers[tensor.buffer], FILTER_AXES[flatbuffer_utils.opcode_to_name(model, op.opcodeIndex)]
    values = np.frombuffer(buffer.data, np.float32).reshape(tensor.shape)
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
