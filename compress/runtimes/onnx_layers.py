"""The layers of an ONNX graph, and the graph with one of them rounded."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper, version_converter

from compress.runtimes import ort
from compress.runtimes.base import Job
from compress.runtimes.layers import Layers, Node
from compress.runtimes.reference import Run

WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
LEAST_OPSET = 13


def quantisable(job: Job) -> Path:
    """The job's ONNX file, in an operator set that has scales by channel."""
    proto = onnx.load(job.onnx)
    if all(opset.version >= LEAST_OPSET for opset in proto.opset_import if opset.domain in ("", "ai.onnx")):
        return job.onnx
    path = job.new_path(".onnx")
    onnx.save(version_converter.convert_version(proto, LEAST_OPSET), path)
    return path


class Grid(NamedTuple):
    """The values that a quantised tensor can take. The limits are scalars, or broadcast by channel."""

    low: np.ndarray
    high: np.ndarray
    levels: int


def _rounding(tensor: str, grid: Grid) -> tuple[list[onnx.NodeProto], list[onnx.TensorProto]]:
    """The nodes that put a tensor on its grid as `tensor/rounded`, and their constants."""
    step = np.maximum((grid.high - grid.low) / (grid.levels - 1), 1e-20)
    chain = [("Max", grid.low), ("Min", grid.high), ("Div", step), ("Round", None), ("Mul", step)]
    values = [tensor, *(f"{tensor}/{operator}" for operator, _ in chain[:-1]), f"{tensor}/rounded"]
    nodes, constants = [], []
    for (operator, operand), (source, result) in zip(chain, pairwise(values), strict=True):
        if operand is not None:
            constants.append(numpy_helper.from_array(np.asarray(operand, np.float32), f"{result}/operand"))
        nodes.append(
            helper.make_node(operator, [source] if operand is None else [source, constants[-1].name], [result])
        )
    return nodes, constants


class OnnxLayers(Layers):
    def __init__(self, path: Path) -> None:
        self.model = onnx.load(path)
        graph = self.model.graph
        nodes = [Node(node.name, node.op_type in WEIGHTED, node.input, node.output) for node in graph.node]
        super().__init__(nodes, graph.input[0].name, [output.name for output in graph.output])

    def _rounded(self, layer: str, grids: Mapping[str, Grid], top: int, floor: float) -> onnx.ModelProto:
        """The fp32 model with this layer's tensors on their grids, and its filters on integers up to `top`."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        graph, tensors = model.graph, self.tensors[layer] & grids.keys()
        for reader in graph.node:
            reader.input[:] = [f"{name}/rounded" if name in tensors else name for name in reader.input]
        for output in graph.output:
            output.name += "/rounded" * (output.name in tensors)
        for tensor in sorted(tensors):  # ONNX Runtime sorts the nodes itself
            nodes, constants = _rounding(tensor, grids[tensor])
            graph.node.extend(nodes)
            graph.initializer.extend(constants)
        filters = [node.inputs[1] for node in self.nodes if node.weighted and node.name == layer]
        for weight in graph.initializer:
            if weight.name in filters:
                values = numpy_helper.to_array(weight)
                ranges = np.abs(values).max(tuple(range(1, values.ndim)), keepdims=True)
                step = ranges.clip(floor * ranges.max() + 1e-20) / top
                weight.CopyFrom(numpy_helper.from_array(np.rint(values / step) * step, weight.name))
        return model

    def trials(self, job: Job, grids: Mapping[str, Grid], floor: float = 0.0) -> Iterator[tuple[str, Run]]:
        """`floor` is the least range that the quantiser gives a filter, as a share of its layer's widest."""
        top = 63 if job.may_saturate else 127
        for layer in list(self.tensors):
            yield layer, ort.engine(self._rounded(layer, grids, top, floor).SerializeToString(), job.threads).run


def grids_of(path: str) -> dict[str, Grid]:
    """Of the activations in a QDQ file."""
    graph = onnx.load(path).graph
    constants = {each.name: each for each in graph.initializer}
    grids = {}
    for node in graph.node:
        if node.op_type == "QuantizeLinear" and constants.keys() >= set(node.input[1:]):
            step, zero = (numpy_helper.to_array(constants[name]) for name in node.input[1:])
            limits = np.iinfo(zero.dtype)
            low, high = (step * (level - zero.astype(np.int32)) for level in (limits.min, limits.max))
            grids[node.input[0].removesuffix("_QuantizeLinear_Input")] = Grid(low, high, 256)  # as an output is renamed
    return grids
