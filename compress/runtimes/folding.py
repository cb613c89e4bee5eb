"""A model with its BatchNorms merged into the convolutions before them."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from compress.graph.copying import float_copy
from compress.graph.ops import Op
from compress.graph.residuals import is_within
from compress.graph.sharing import aliased_layers, tied_layers
from compress.graph.trace import Graph, trace


def _pairs(graph: Graph, shared: set[str]) -> Iterator[tuple[Op, Op]]:
    for conv in graph.ops:
        norm = graph.follower(conv, "norm") if conv.kind == "conv" else None
        if norm and all(graph.editable(op) and op.layer not in shared for op in (conv, norm)):
            yield conv, norm


def _remainder(graph: Graph, norm: Op) -> nn.Module | None:
    """What the BatchNorm's module does besides: nothing or, as timm's does, run an activation. None for all else."""
    others = [op for op in graph.ops if op is not norm and is_within(op.layer, norm.layer)]
    if not others:
        return nn.Identity()
    only_activates = others == norm.users and len(others) == 1 and others[0].layer != norm.layer
    return others[0].module if only_activates else None


@torch.no_grad()
def folded(model: nn.Module, example: Tensor) -> nn.Module:
    twin = float_copy(model)
    graph = trace(twin, example)
    for conv, norm in _pairs(graph, tied_layers(graph) | aliased_layers(twin)):
        if (remainder := _remainder(graph, norm)) is None:
            continue
        layer, scale, shift = twin.get_submodule(conv.layer), norm.attrs["scale"], norm.attrs["shift"]
        weight, bias = conv.attrs["weight"], conv.attrs["bias"]
        layer.weight = nn.Parameter(weight * scale.view(-1, 1, 1, 1))
        layer.bias = nn.Parameter(shift if bias is None else bias * scale + shift)
        twin.set_submodule(norm.layer, remainder)
    return twin
