"""An ONNX graph as layers that int8 can spare, for the runtimes that quantise from ONNX."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper, version_converter

from compress.runtimes import ort
from compress.runtimes.base import Job
from compress.runtimes.reference import Run

WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
LEAST_OPSET = 13
TAIL = "outputs"  # the layer that holds what comes after the last weights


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


class Layers:
    """A layer is a node with weights, and the tensors that lead to it from the layers before."""

    def __init__(self, path: Path) -> None:
        self.model = onnx.load(path)
        graph = self.model.graph
        self.nodes = {node.name: node for node in graph.node}
        varying = {graph.input[0].name}
        for node in graph.node:
            if varying.intersection(node.input):
                varying.update(node.output)

        layer_of = {output.name: TAIL for output in graph.output}
        for node in reversed(graph.node):  # so a tensor ends up with its earliest reader
            layer = node.name if node.op_type in WEIGHTED else layer_of.get(node.output[0], TAIL)
            layer_of |= dict.fromkeys(node.input, layer)
        self.tensors: dict[str, set[str]] = defaultdict(set)
        for tensor, layer in reversed(layer_of.items()):
            if tensor in varying:
                self.tensors[layer].add(tensor)

    def touching(self, layers: Iterable[str], *, writers: bool) -> list[onnx.NodeProto]:
        """The nodes that must stay in float for these layers' tensors to: their readers, and maybe their `writers`."""
        layers = set(layers)
        tensors = {tensor for layer in layers for tensor in self.tensors.get(layer, ())}
        return [
            node
            for node in self.model.graph.node
            if node.name in layers or tensors.intersection([*node.input, *(node.output if writers else ())])
        ]

    def spares_all(self, nodes: Iterable[onnx.NodeProto]) -> bool:
        return weighted(nodes) == weighted(self.model.graph.node)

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
        for weight in graph.initializer:
            if layer in self.nodes and weight.name == self.nodes[layer].input[1]:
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


def weighted(nodes: Iterable[onnx.NodeProto]) -> list[str]:
    return [node.name for node in nodes if node.op_type in WEIGHTED]
