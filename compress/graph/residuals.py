"""Residual blocks: modules that a network can do without, because what they are given also goes around them."""

from collections import defaultdict
from dataclasses import dataclass

from compress.graph.ops import Op
from compress.graph.trace import Graph


@dataclass(frozen=True)
class Residual:
    name: str
    source: Op  # what it is given
    result: Op

    def holds(self, layer: str) -> bool:
        return is_within(layer, self.name)


def is_within(layer: str, module: str) -> bool:
    return f"{layer}.".startswith(f"{module}.")


def _is_bypassed(source: Op, result: Op) -> bool:
    """By an add, which an activation may follow as in ResNet, or by the other half of a ShuffleNet unit."""
    total = result.inputs[0] if result.kind == "act" else result
    if total.kind == "add" and source in total.inputs:
        return True
    return source.kind == "select" and [user.kind for user in result.users] == ["concat"]


def find_residuals(graph: Graph) -> list[Residual]:
    """In the order that they run. Of nested ones, the innermost."""
    members: dict[str, set[Op]] = defaultdict(set)
    for op in graph.ops:
        path = op.layer.split(".") if op.layer else []
        for depth in range(len(path)):
            members[".".join(path[: depth + 1])].add(op)
    found = []
    for name, ops in members.items():
        sources = {source for op in ops for source in op.inputs if source not in ops and source.kind != "constant"}
        results = [op for op in ops if op in graph.outputs or not ops.issuperset(op.users)]
        if graph.calls[name] == len(sources) == len(results) == 1 and any(op.macs for op in ops):
            (source,), (result,) = sources, results
            if source.shape == result.shape and _is_bypassed(source, result):
                found.append(Residual(name, source, result))
    return [outer for outer in found if not any(inner is not outer and outer.holds(inner.name) for inner in found)]
