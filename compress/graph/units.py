"""Pointwise units: dense 1×1 convolutions, each with its BatchNorm and its activation.

A linear layer on a channels-last map is such a convolution too.
"""

import math
from collections import Counter
from dataclasses import dataclass

from compress.graph.ops import Op
from compress.graph.sharing import tied_layers
from compress.graph.trace import Graph

SHARED = "shared, or not a plain layer of its own"
# What may lie between an output head and the output.
DECODING = {"concat", "select", "flatten", "reshape", "move", "mean", "upsample", "affine"}


@dataclass(frozen=True)
class Unit:
    conv: Op
    norm: Op | None  # None also for any other normalisation than BatchNorm, which stays in place
    act: Op | None  # None also for an activation that stays in place: a function call, a shared module, or a rare one
    obstacle: str | None  # why no method can swap it

    @property
    def name(self) -> str:
        return self.conv.layer

    @property
    def widths(self) -> tuple[int, int]:
        outputs, inputs = self.conv.attrs["weight"].shape[:2]
        return inputs, outputs

    @property
    def role(self) -> str:
        return "expand" if self.widths[1] >= self.widths[0] else "project"

    @property
    def last(self) -> Op:
        return self.act or self.norm or self.conv

    @property
    def absorbed(self) -> tuple[str, ...]:
        """The modules besides the convolution whose work a block takes over."""
        act_in_norm = self.act and self.norm and _inside(self.act, self.norm)
        return tuple(op.layer for op in (self.norm, None if act_in_norm else self.act) if op)


def _inside(op: Op, other: Op) -> bool:
    return f"{op.layer}.".startswith(f"{other.layer}.")


def pooled_ops(graph: Graph) -> set[Op]:
    """Those that come after a global pooling, and so hold one number for each channel."""
    pooled: set[Op] = set()
    for op in graph.ops:
        maps = [source for source in op.inputs if source.kind != "constant"]
        pools = op.kind == "mean" or (op.kind == "reduce" and math.prod(op.shape[1:]) == op.channels)
        if pools or (maps and pooled.issuperset(maps)):
            pooled.add(op)
    return pooled


def _predictions(graph: Graph) -> set[Op]:
    """The operators whose values are the model's answers, but for their arrangement or a sigmoid or softmax."""
    found = set(graph.outputs)
    for op in reversed(graph.ops):
        decodes = op.kind in DECODING or op.attrs.get("function") == "sigmoid"
        if op.kind == "softmax" or (op in found and decodes):
            found.update(op.inputs)
    return found


def _is_pointwise(op: Op) -> bool:
    if op.kind == "linear":
        return len(op.shape) == 4
    return op.kind == "conv" and op.attrs["groups"] == 1 and op.attrs["weight"].shape[2:] == (1, 1)


def find_units(graph: Graph) -> list[Unit]:
    pooled, predictions, tied = pooled_ops(graph), _predictions(graph), tied_layers(graph)
    load = Counter(op.layer for op in graph.ops)

    def owns_module(op: Op) -> bool:
        return load[op.layer] == graph.calls[op.layer] == 1 and op.module is not None and not any(op.module.children())

    def followers(conv: Op) -> tuple[Op | None, Op | None]:
        """The BatchNorm and activation, if their modules do nothing else."""
        norm = graph.follower(conv, "norm") if conv.kind == "conv" else None
        act = graph.follower(norm or conv, "act")
        if norm:
            own_ops = [op for op in graph.ops if _inside(op, norm)]  # timm's BatchNormAct2d holds the activation too
            if not graph.editable(norm) or norm.layer in tied or own_ops not in ([norm], [norm, act]):
                return None, None
            if act in own_ops:
                return norm, act
        return norm, act if act and owns_module(act) else None

    def obstacle(conv: Op, norm: Op | None) -> str | None:
        if graph.block_of(conv):
            return "inside a block"
        if not conv.layer or not graph.editable(conv) or conv.layer in tied:
            return SHARED
        if conv.attrs.get("padding", (0, 0)) != (0, 0) or conv.inputs[0].layer == conv.layer:
            return "padded"
        if any(_inside(user, conv) for user in conv.users):  # a subclass that does more than convolve
            return SHARED
        if conv in pooled:
            return "after global pooling"
        if conv.channels == 1 or (conv in predictions and conv.attrs["bias"] is not None and not norm):
            return "an output head"
        return None

    units = {}
    for conv in filter(_is_pointwise, graph.ops):
        norm, act = followers(conv)
        units[conv.layer] = Unit(conv, norm, act, obstacle(conv, norm))
    return list(units.values())
