"""From a traced model to the native graph. A handler for each kind of operator notes where its result lives."""

from compress.graph.ops import Op
from compress.graph.trace import Graph
from compress.runtimes.native.lowering import arithmetic, layers, moves
from compress.runtimes.native.lowering.tensors import HANDLERS, Tensors, refusal
from compress.runtimes.native.node import Node
from compress.runtimes.native.operators.parts import Statistics

__all__ = ["arithmetic", "layers", "lower", "moves"]  # importing the modules registers their handlers


def lower(graph: Graph, statistics: dict[Op, Statistics], lanes: int) -> list[Node]:
    """The nodes that write the outputs, for one image. Layers that have `statistics` of their input will be int8."""
    if unknown := next((op for op in graph.ops if op.kind not in HANDLERS or 0 in op.shape), None):
        raise refusal(unknown)
    tensors = Tensors(statistics, lanes)
    for op in graph.ops:
        if op in graph.outputs or not moves.is_absorbed(op):
            HANDLERS[op.kind](tensors, op)
    return [tensors.as_output(op) for op in graph.outputs]
