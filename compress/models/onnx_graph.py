"""An ONNX graph as a list of nodes, with everything that does not depend on the input worked out."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the library loads

import onnxruntime as ort

Constants = dict[str, np.ndarray]
IR_VERSION = 10  # of the small models made here; every ONNX Runtime that the product accepts reads it


@dataclass
class Node:
    operator: str
    inputs: tuple[str, ...]  # "" for one that is left out; last come the values that its subgraphs read
    outputs: tuple[str, ...]
    attributes: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    alone: bytes = b""  # a model of just this node, without input types, for ONNX Runtime to run
    layer: str = ""  # the module that computes it, if one does
    foreign: bool = False  # only ONNX Runtime computes it


def session_of(content: bytes) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return ort.InferenceSession(content, options, ["CPUExecutionProvider"])


@lru_cache(maxsize=1024)
def _typed_session(alone: bytes, types: tuple[tuple[str, np.dtype], ...]) -> Any:
    model = onnx.load_from_string(alone)
    if not model.graph.input:
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(each), None) for name, each in types
        ]
        model.graph.input.extend(inputs)
    return session_of(model.SerializeToString())


def run_alone(node: Node, inputs: list[np.ndarray | None]) -> list[np.ndarray]:
    """One node on ONNX Runtime, which defines what every operator means."""
    feed = {name: np.asarray(value, order="C") for name, value in zip(node.inputs, inputs, strict=True) if name}
    return _typed_session(node.alone, tuple((name, value.dtype) for name, value in feed.items())).run(None, feed)


def _captured(node: onnx.NodeProto) -> Iterator[str]:
    """The outer values that a node's branches or loop body read."""
    for attribute in node.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH:
            graph = attribute.g
            own = {value.name for value in (*graph.input, *graph.initializer)}
            own.update(name for inner in graph.node for name in inner.output)
            read = [name for inner in graph.node for name in (*inner.input, *_captured(inner))]
            yield from (name for name in read if name and name not in own)


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _node(proto: onnx.NodeProto, model: onnx.ModelProto) -> Node:
    outputs = tuple(name for name in proto.output if name)
    graph = helper.make_graph([proto], "node", [], [helper.make_empty_tensor_value_info(name) for name in outputs])
    alone = helper.make_model(graph, opset_imports=model.opset_import, ir_version=IR_VERSION).SerializeToString()
    operator = proto.op_type if proto.domain in ("", "ai.onnx") else f"{proto.domain}.{proto.op_type}"
    attributes = {attribute.name: _attribute(attribute) for attribute in proto.attribute}
    if operator == "Split":
        attributes["num_outputs"] = len(outputs)
    return Node(operator, (*proto.input, *_captured(proto)), outputs, attributes, proto.name, alone)


def _constant_outputs(node: Node, constants: Constants) -> list[np.ndarray]:
    if node.operator == "Identity":
        return [constants[node.inputs[0]]]
    if node.operator == "Constant" and "value" in node.attributes:
        return [numpy_helper.to_array(node.attributes["value"])]
    return run_alone(node, [constants.get(name) for name in node.inputs])


def read_graph(model: onnx.ModelProto) -> tuple[list[Node], Constants]:
    """The nodes that the outputs need and that depend on the input, and the values of all the others."""
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    needed, protos = {output.name for output in model.graph.output}, []
    for proto in reversed(model.graph.node):
        if needed.intersection(proto.output):
            needed.update(name for name in (*proto.input, *_captured(proto)) if name)
            protos.append(proto)
    nodes = []
    for node in (_node(proto, model) for proto in reversed(protos)):
        if all(name in constants for name in node.inputs if name):
            constants.update(zip(node.outputs, _constant_outputs(node, constants), strict=True))
        else:
            nodes.append(node)
    return nodes, constants
