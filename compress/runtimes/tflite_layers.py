"""The layers of a .tflite model, and the model with one of them rounded."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

from compress.runtimes.layers import Layers, Node

# Each takes its filters as its second input. This is the axis along which they have a scale each.
FILTER_AXES = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "TRANSPOSE_CONV": 0, "FULLY_CONNECTED": 0}
MOST_BIAS = 1 << 30
MOST_RESCALE = 128  # from a layer's integer sums to its output. XNNPACK takes less than 256

Ranges = dict[str, tuple[float, float]]  # each activation's least and greatest value, with zero between them


def _module_path(tensor: str) -> str:
    """The converter names a tensor `package.Class_attribute/...;`, after the modules around it, outermost first."""
    scopes = tensor.partition(";")[0].split("/")[2:]  # less the channels-last wrapper, and the model itself
    return ".".join(scope.rpartition(".")[2].partition("_")[2] for scope in scopes) or "model"


def _serialised(model: schema.ModelT) -> bytes:
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def _editable(model: schema.ModelT) -> schema.ModelT:
    """A copy that shares each tensor and buffer, since reading the model again takes longer than a trial does."""
    shared = {id(part): part for part in (*model.buffers, *model.subgraphs[0].tensors)}
    return copy.deepcopy(model, shared)


def _constant(model: schema.ModelT, number: int) -> np.ndarray | None:
    tensor = model.subgraphs[0].tensors[number]
    data = model.buffers[tensor.buffer].data
    is_floats = number >= 0 and data is not None and tensor.type == schema.TensorType.FLOAT32
    return np.frombuffer(data, np.float32).reshape(tensor.shape) if is_floats else None


class Filters(NamedTuple):
    number: int  # of their tensor
    values: np.ndarray
    peaks: np.ndarray  # each filter's greatest magnitude, shaped to broadcast against `values`
    biases: np.ndarray  # their magnitudes, shaped likewise

    @classmethod
    def of(cls, model: schema.ModelT, op: schema.OperatorT) -> "Filters | None":
        axis = FILTER_AXES.get(flatbuffer_utils.opcode_to_name(model, op.opcodeIndex))
        if axis is None or (values := _constant(model, op.inputs[1])) is None:
            return None
        peaks = np.abs(values).max(tuple(other for other in range(values.ndim) if other != axis), keepdims=True)
        bias = _constant(model, op.inputs[-1]) if len(op.inputs) > 2 else None
        biases = np.zeros_like(peaks) if bias is None else np.abs(bias).reshape(peaks.shape)
        return cls(op.inputs[1], values, peaks, biases)


class TfliteLayers(Layers):
    """`content` is the model with short, distinct names for its tensors. A node has the name of its first output."""

    def __init__(self, content: bytes) -> None:
        model = flatbuffer_utils.read_model_from_bytearray(content)
        graph = model.subgraphs[0]
        names = [f"{_module_path(tensor.name.decode())}:{number}" for number, tensor in enumerate(graph.tensors)]
        for tensor, name in zip(graph.tensors, names, strict=True):
            tensor.name = name.encode()
        self._model, self.content = model, _serialised(model)

        def named(numbers: Any) -> list[str]:
            return [names[number] for number in numbers if number >= 0]  # an absent input is -1

        nodes, self._filters = [], dict[str, Filters]()
        self._infinite_pads: set[str] = set()
        for op in graph.operators:
            name = names[op.outputs[0]]
            if filters := Filters.of(model, op):
                self._filters[name] = filters
            if flatbuffer_utils.opcode_to_name(model, op.opcodeIndex) == "PADV2":
                filling = _constant(model, op.inputs[-1])
                if filling is not None and np.isneginf(filling).all():
                    self._infinite_pads.add(name)
            nodes.append(Node(name, name in self._filters, named(op.inputs), named(op.outputs)))
        super().__init__(nodes, names[graph.inputs[0]], named(graph.outputs))

    def limits(self, ranges: Ranges, spared: Sequence[Node]) -> dict[str, dict[str, np.ndarray]]:
        """For the quantiser: those of the activations and the filters, widened where they are too narrow to work."""
        # Any range holds a tensor of zeros, such as a new gate, but XNNPACK refuses to add one with a minute range.
        bounds = {tensor: np.array(ends if any(ends) else (-1, 1))[:, None] for tensor, ends in ranges.items()}
        for node in self.nodes:
            if node.name in self._infinite_pads and node.inputs[0] in bounds:
                # Before a max-pool. The least level of the input serves as well as -inf, and has a scale.
                bounds[node.name] = bounds[node.inputs[-1]] = bounds[node.inputs[0]]
            if node.weighted and node not in spared and (sources := self.varying.intersection(node.inputs)):
                filters, input_step = self._filters[node.name], np.ptp(bounds[min(sources)]) / 255
                # A bias counts in steps of the integer sums, and overflows 32 bits if its filter is almost zero.
                filter_steps = np.maximum(filters.peaks / 127, filters.biases / (input_step * MOST_BIAS))
                bounds[node.inputs[1]] = np.stack([-127 * filter_steps, 127 * filter_steps])
                # An output gains nothing from steps far finer than those of the sums, and XNNPACK refuses them.
                least_range = 255 * input_step * filter_steps.max() / MOST_RESCALE
                bounds[node.name] = bounds[node.name] * max(1, least_range / np.ptp(bounds[node.name]))
        return {
            tensor: {"min": low.astype(np.float32), "max": high.astype(np.float32)}
            for tensor, (low, high) in bounds.items()
        }

    def rounded(self, layer: str, ranges: Ranges) -> bytes:
        """The fp32 model in which this layer alone is rounded as in int8."""
        model = _editable(self._model)
        graph = model.subgraphs[0]
        if filters := self._filters.get(layer):
            step = filters.peaks.clip(1e-20) / 127
            rounded = np.rint(filters.values / step) * step
            model.buffers[graph.tensors[filters.number].buffer] = schema.BufferT(data=rounded.ravel().view(np.uint8))
        for number, tensor in enumerate(list(graph.tensors)):
            if (name := tensor.name.decode()) in self.tensors[layer] and any(ranges.get(name, ())):
                _round_activation(model, number, *ranges[name])
        return _serialised(model)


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
