"""The operators that a change to one unit can affect, as a small model that any runtime can time."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from compress.blocks.layers import ACTIVATIONS
from compress.graph.ops import Op
from compress.graph.trace import Graph


class _Call(NamedTuple):
    kind: str
    inputs: list[int]
    attrs: dict[str, Any]
    shape: tuple[int, ...]


def _norm(call: _Call, x: Tensor) -> Tensor:
    scale, shift = (call.attrs[name].expand(call.shape[1]) for name in ("scale", "shift"))
    return F.batch_norm(x, torch.zeros(call.shape[1]), torch.ones(call.shape[1]), scale, shift)


def _pad(call: _Call, x: Tensor) -> Tensor:
    (top, left), (height, width) = call.attrs["padding"], call.shape[2:]
    return F.pad(
        x, (left, width - left - int(x.shape[3]), top, height - top - int(x.shape[2])), value=call.attrs["value"]
    )


_REPLAY: dict[str, Callable[..., Tensor]] = {
    "conv": lambda call, x: F.conv2d(x, **call.attrs),
    "linear": lambda call, x: F.linear(x, call.attrs["weight"], call.attrs["bias"]),
    "norm": _norm,
    "affine": _norm,
    "act": lambda call, x: ACTIVATIONS[call.attrs["function"]]()(x),
    "add": lambda call, a, b: a + b,
    "mul": lambda call, a, b: a * b,
    "concat": lambda call, *parts: torch.cat(parts, dim=1),
    "select": lambda call, x: x.index_select(1, torch.tensor(call.attrs["index"])),
    "mean": lambda call, x: F.adaptive_avg_pool2d(x, 1).reshape(call.shape),
    "reshape": lambda call, x: x.reshape(call.shape),
    "pad": _pad,
}


def _reach(graph: Graph, layer: str) -> list[Op]:
    """From the unit or block as far as the next dense layer, which is as far as runtimes fuse and pruning reaches."""
    region = [op for op in graph.ops if f"{op.layer}.".startswith(f"{layer}.")]
    size = region[0].inputs[0].shape[2:]
    for op in graph.ops[graph.ops.index(region[-1]) + 1 :]:
        sides = [source for source in op.inputs if source not in region]
        if op.kind in _REPLAY and sides != op.inputs and all(source.shape[2:] == size for source in sides):
            region.append(op)
            gating = op.kind == "conv" and op.shape[2:] == (1, 1) != size  # a squeeze-excite layer
            if op.macs and not op.depthwise and not gating:
                break
    return region


class Segment(nn.Module):
    """Thin 1×1 convolutions feed it and read it, so that each runtime has it in the layout of a network's middle."""

    def __init__(self, graph: Graph, layer: str) -> None:
        super().__init__()
        region = _reach(graph, layer)
        sides = list(dict.fromkeys(source for op in region for source in op.inputs if source not in region))
        places = {op: place for place, op in enumerate((*sides, *region))}
        detached = partial(tree_map_only, Tensor, Tensor.detach)
        self.calls = [_Call(op.kind, [places[x] for x in op.inputs], detached(op.attrs), op.shape) for op in region]
        self.layers = {op.layer for op in region}
        self.example = torch.linspace(-2, 2, sides[0].shape[2] * sides[0].shape[3]).view(1, 1, *sides[0].shape[2:])
        self.feeds = nn.ModuleList(nn.Conv2d(1, side.channels, 1) for side in sides)
        self.read = nn.Conv2d(region[-1].channels, 1, 1) if len(region[-1].shape) == 4 else nn.Identity()

    @property
    def signature(self) -> str:
        """Equal for segments that differ only in their weights."""
        calls = [call._replace(attrs={k: v for k, v in call.attrs.items() if k != "index"}) for call in self.calls]
        return repr((self.example.shape, tree_map_only(Tensor, Tensor.size, calls)))

    def forward(self, x: Tensor) -> Tensor:
        values = [feed(x) for feed in self.feeds]
        for call in self.calls:
            values.append(_REPLAY[call.kind](call, *(values[place] for place in call.inputs)))
        return self.read(values[-1])
