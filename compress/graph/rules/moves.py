"""Functions that only rearrange elements. Those that leave each channel's map whole have operators of their own."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from compress.graph.ops import Op
from compress.graph.rules.base import constant, rule
from compress.outputs import leaves, map_leaves

RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as"}
TRANSPOSES = {"permute", "transpose", "movedim", "moveaxis", "swapaxes", "t", "T", "mT"}
MOVES = {
    *TRANSPOSES,
    *("getitem", "setitem", "narrow", "select", "index_select", "chunk", "split", "tensor_split", "unbind"),
    *("cat", "concat", "concatenate", "stack", "expand", "broadcast_to", "repeat", "tile", "repeat_interleave"),
    *("flip", "roll", "pad", "pixel_shuffle", "pixel_unshuffle"),
}


def _along_channels(input: Op, dim: int) -> bool:
    return dim % len(input.shape) == input.axis == 1


@rule("cat", "concat", "concatenate")
def _concat(tensors: Sequence[Op], dim: int = 0) -> Op | None:
    plain = all(isinstance(each, Op) and _along_channels(each, dim) for each in tensors)
    return Op("concat", list(tensors)) if plain else None


def _select(input: Op, index: Sequence[int], parts: int | None = None) -> Op:
    """With `parts`, the pattern is worked out from the width: it holds as long as that many parts stay equal."""
    return Op("select", [input], {"index": list(index), "parts": parts})


@rule("chunk")
def _chunk(input: Op, chunks: int, dim: int = 0) -> list[Op] | None:
    if not _along_channels(input, dim):
        return None
    parts = None if input.channels % chunks else chunks
    return [_select(input, piece.tolist(), parts) for piece in torch.arange(input.channels).chunk(chunks)]


@rule("split")
def _split(input: Op, split_size: Any, dim: int = 0) -> list[Op] | None:
    if not _along_channels(input, dim):
        return None
    return [_select(input, piece.tolist()) for piece in torch.arange(input.channels).split(split_size)]


@rule("index_select")
def _index_select(input: Op, dim: int, index: Tensor) -> Op | None:
    plain = isinstance(input, Op) and isinstance(index, Tensor) and _along_channels(input, dim)
    return _select(input, index.tolist()) if plain else None


@rule("getitem")
def _slice(input: Op, key: Any) -> Op | None:
    if not (isinstance(input, Op) and isinstance(key, tuple) and len(key) > 1 and isinstance(key[1], slice)):
        return None
    whole = all(part is Ellipsis or (isinstance(part, slice) and part == slice(None)) for part in key[:1] + key[2:])
    plain = whole and key[0] is not Ellipsis and input.axis == 1
    return _select(input, range(input.channels)[key[1]]) if plain else None


@rule("channel_shuffle")
def _shuffle(input: Op, groups: int) -> Op:
    return _select(input, torch.arange(input.shape[1]).view(groups, -1).T.flatten().tolist(), groups)


def _spelt_out_shuffle(input: Op, shape: tuple[int, ...]) -> Op | list[Op] | None:
    """A channel shuffle is usually written as a view, a transpose and a view again."""
    if input.attrs.get("order") != (0, 2, 1, 3, 4) or input.inputs[0].attrs.get("function") != "reshape":
        return None
    grouped = input.inputs[0]
    source, keeps_maps = grouped.inputs[0], (grouped.shape[0], *grouped.shape[3:]) == (shape[0], *shape[2:])
    return _shuffle(source, grouped.shape[1]) if source.shape == shape and keeps_maps and source.axis == 1 else None


def _axis_after_reshape(input: Op, shape: tuple[int, ...]) -> int:
    """The one that still runs over the same elements as the channels did, if any does."""
    extent_and_step = input.channels, math.prod(input.shape[input.axis + 1 :])
    axes = range(1, len(shape))
    return next((axis for axis in axes if (shape[axis], math.prod(shape[axis + 1 :])) == extent_and_step), 1)


def reshaped(input: Op, shape: tuple[int, ...]) -> Op | list[Op]:
    """Any function that changes only the shape, which is all that has to be known of it."""
    if input.shape == shape:
        return Op("reshape", [input], axis=input.axis)
    if input.shape[:2] == shape[:2] and math.prod(shape[2:]) == 1 and input.axis == 1:
        return Op("reshape", [input])
    if len(input.shape) == 4 and shape == (input.shape[0], math.prod(input.shape[1:])) and input.axis == 1:
        return Op("flatten", [input])
    attrs = {"function": "reshape", "apply": lambda x: x.reshape(shape), "arguments": (shape,)}
    return _spelt_out_shuffle(input, shape) or Op("move", [input], attrs, axis=_axis_after_reshape(input, shape))


def _constant_pad(input: Op, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Op | None:
    """Its value is an input like any other, so that an index can stand for that too."""
    attrs = {"function": "pad", "apply": lambda x, fill: F.pad(x - fill, pad) + fill, "arguments": (pad,)}
    fill = constant(torch.tensor(float(value or 0)))
    return Op("move", [input, fill], attrs, axis=input.axis) if mode == "constant" else None


def _is_indexed_by_values(name: str, args: Any) -> bool:
    place = {"getitem": 1, "setitem": 1, "index_select": 2}.get(name)
    return place is not None and bool(leaves(args[place : place + 1], Op))


def moved(name: str, func: Callable[..., Any], args: Any, kwargs: Any, results: int) -> list[Op] | None:
    """An operator for each result of one of `MOVES`."""
    if name not in MOVES or _is_indexed_by_values(name, args):
        return None
    if name == "pad" and (padded := _constant_pad(*args, **kwargs)):
        return [padded]
    if name == "setitem" and isinstance(args[2], int | float):
        args = (*args[:2], torch.tensor(float(args[2])))

    def as_operand(leaf: Any) -> Any:
        return constant(leaf) if isinstance(leaf, Tensor) and leaf.is_floating_point() else leaf

    call = map_leaves(as_operand, (args, kwargs), Op | Tensor)
    inputs = leaves(call, Op)

    def run(*tensors: Tensor) -> list[Tensor]:
        waiting = iter([tensor.clone() for tensor in tensors] if name == "setitem" else tensors)
        own_args, own_kwargs = map_leaves(lambda _: next(waiting), call, Op)
        result = func(*own_args, **own_kwargs)
        return leaves(own_args[0] if name == "setitem" else result)

    def piece(number: int) -> Callable[..., Tensor]:
        return lambda *tensors: run(*tensors)[number]

    source = next(op for op in inputs if op.kind != "constant")
    attrs: dict[str, Any] = {"function": name, "arguments": (*args[1:], *kwargs.values())}
    axis = source.axis
    if name in TRANSPOSES:  # a tensor whose sides are its axes' numbers shows where each goes
        attrs["order"] = order = tuple(run(torch.empty(tuple(range(len(source.shape)))))[0].shape)
        axis = max(1, order.index(axis)) if axis in order else 1
    return [Op("move", inputs, attrs | {"apply": piece(number)}, axis=axis) for number in range(results)]


def written_through(stale: Op, view: Tensor, written: Op, through: Tensor) -> Op:
    """What `view` holds after an in-place write to `through`, which shares its memory."""
    size = view.untyped_storage().nbytes() // view.element_size()
    layouts = [(tensor.shape, tensor.stride(), tensor.storage_offset()) for tensor in (view, through)]

    def apply(before: Tensor, values: Tensor) -> Tensor:
        own, overwritten = (torch.arange(size).as_strided(*layout) for layout in layouts)
        memory = before.new_zeros(size)
        memory[own] = before
        memory[overwritten] = values
        return memory[own]

    attrs = {"function": "an in-place write to a view", "apply": apply, "arguments": ()}
    return Op("move", [stale, written], attrs, axis=stale.axis)
