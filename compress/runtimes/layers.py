"""A peer's graph as layers that int8 can spare."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

TAIL = "outputs"  # the layer that holds what comes after the last weights


class Node(NamedTuple):
    name: str
    weighted: bool
    inputs: Sequence[str]  # the names of tensors
    outputs: Sequence[str]


class Layers:
    """A layer is a node with weights, and the tensors that lead to it from the layers before."""

    def __init__(self, nodes: Sequence[Node], image: str, outputs: Iterable[str]) -> None:
        self.nodes, self.varying = nodes, {image}  # the tensors that depend on the image
        for node in nodes:
            if self.varying.intersection(node.inputs):
                self.varying.update(node.outputs)

        layer_of = dict.fromkeys(outputs, TAIL)
        for node in reversed(nodes):  # so a tensor ends up with its earliest reader
            layer = node.name if node.weighted else layer_of.get(node.outputs[0], TAIL)
            layer_of |= dict.fromkeys(node.inputs, layer)
        self.tensors: dict[str, set[str]] = defaultdict(set)
        for tensor, layer in reversed(layer_of.items()):
            if tensor in self.varying:
                self.tensors[layer].add(tensor)

    def tensors_of(self, layers: Iterable[str]) -> set[str]:
        return {tensor for layer in layers for tensor in self.tensors.get(layer, ())}

    def touching(self, layers: frozenset[str], *, writers: bool) -> list[Node]:
        """The nodes that must stay in float for these layers' tensors to: their readers, and maybe their `writers`."""
        tensors = self.tensors_of(layers)
        return [
            node
            for node in self.nodes
            if node.name in layers or tensors.intersection([*node.inputs, *(node.outputs if writers else ())])
        ]

    def spares_all(self, nodes: Iterable[Node]) -> bool:
        return weighted(nodes) == weighted(self.nodes)


def weighted(nodes: Iterable[Node]) -> list[str]:
    return [node.name for node in nodes if node.weighted]
