"""Pointwise units: dense 1×1 convolutions, each with its BatchNorm and its activation."""

from collections import Counter
from dataclasses import dataclass

from compress.graph.ops import Op
from compress.graph.trace import Graph


@dataclass(frozen=True)
class Unit:
    conv: Op
    norm: Op | None
    act: Op | None  # None also when the activation is a function call or a shared module, which has to stay in place
    obstacle: str | None  # why no method can swap it

    @property
    def name(self) -> str:
        return self.conv.layer

    @property
    def widths(self) -> tuple[int, int]:
        return self.conv.inputs[0].channels, self.conv.channels

    @property
    def role(self) -> str:
        return "expand" if self.widths[1] >= self.widths[0] else "project"

    @property
    def last(self) -> Op:
        return self.act or self.norm or self.conv


def _obstacle(graph: Graph, conv: Op, last: Op, pooled: set[Op]) -> str | None:
    if graph.block_of(conv):
        return "inside a block"
    if not conv.layer or not graph.editable(conv):
        return "shared, or not a plain Conv2d of its own"
    if conv.attrs["padding"] != (0, 0) or conv.inputs[0].layer == conv.layer:
        return "padded"
    if conv in pooled:
        return "after global pooling"
    if conv.channels == 1 or (last in graph.outputs and conv.attrs["bias"] is not None and last is conv):
        return "an output head"
    return None


def find_units(graph: Graph) -> list[Unit]:
    pooled: set[Op] = set()
    for op in graph.ops:
        if op.kind == "mean" or (op.inputs and pooled.issuperset(op.inputs)):
            pooled.add(op)
    load = Counter(op.layer for op in graph.ops)

    def owns_module(op: Op) -> bool:
        return load[op.layer] == graph.calls[op.layer] == 1 and op.module is not None and not any(op.module.children())

    units = {}
    for conv in graph.ops:
        if conv.kind != "conv" or conv.attrs["groups"] != 1 or conv.attrs["weight"].shape[2:] != (1, 1):
            continue
        norm = graph.follower(conv, "norm")
        act = graph.follower(norm or conv, "act")
        if norm and act and f"{act.layer}.".startswith(f"{norm.layer}.") and graph.editable(norm):
            pass  # one module is both, as timm's BatchNormAct2d is
        elif norm and not (graph.editable(norm) and all(_outside(user, norm) for user in norm.users)):
            norm = act = None
        elif act and not owns_module(act):
            act = None
        units[conv.layer] = Unit(conv, norm, act, _obstacle(graph, conv, act or norm or conv, pooled))
    return list(units.values())


def _outside(op: Op, other: Op) -> bool:
    return not f"{op.layer}.".startswith(f"{other.layer}.")
