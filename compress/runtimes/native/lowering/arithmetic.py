"""Lowering activations, arithmetic and reductions."""

import math

import numpy as np

from compress.graph.ops import Op
from compress.runtimes.native.lowering.tensors import Tensors, as_array, as_table, handles, map_size, refusal
from compress.runtimes.native.lowering.views import View
from compress.runtimes.native.node import Node
from compress.runtimes.native.operators.elementwise import Affine, Binary, Constant, Unary
from compress.runtimes.native.operators.reductions import ChannelPool, GlobalPool
from compress.runtimes.native.operators.resampling import Upsample


@handles("act", "unary")
def _unary(tensors: Tensors, op: Op) -> None:
    tensors.per_channel(op, tensors.axis(op.inputs[0]), Unary, op.attrs)


@handles("norm", "affine")
def _affine(tensors: Tensors, op: Op) -> None:
    (source,), scale, shift = op.inputs, as_array(op.attrs["scale"]), as_array(op.attrs["shift"])
    axis = op.attrs.get("axis", 1) if len(scale) > 1 else tensors.axis(source)
    if axis == tensors.axis(source) or op.kind == "norm":
        return tensors.per_channel(op, axis, Affine, {}, scale=scale, shift=shift)
    # The constants run along the pixels, as a detector's strides do.
    view = tensors.compact(source, channels := tensors.axis(source))
    sides = [side if place == axis else 1 for place, side in enumerate(op.shape)]
    for function, values, neutral in (("mul", scale, 1), ("add", shift, 0)):
        if (values != neutral).any():
            view = _combine(op, function, [view, _constant(values.reshape(sides), op.shape, channels, view)], view)
    tensors.put(op, view, channels)


def _constant(values: np.ndarray, shape: tuple[int, ...], axis: int, lead: View) -> View:
    """`values`, broadcast to `shape`, in nodes that line up with `lead`."""
    table = as_table(np.broadcast_to(values, shape), axis)
    if (table == table[:1]).all():
        table = table[:1]
    same_for_all = (table == table[:, :1]).all()
    return lead.moved(
        {
            node: Constant(
                inputs=[], shape=node.shape, values=table[:, :1] if same_for_all else lead.scatter(node, table.T).T
            )
            for node in lead.parts
        }
    )


def _combine(op: Op, function: str, operands: list[View], lead: View) -> View:
    nodes = zip(lead.parts, *(operand.parts for operand in operands), strict=True)
    return lead.moved(
        {node: Binary(inputs=inputs, shape=node.shape, layer=op.layer, function=function) for node, *inputs in nodes}
    )


def _broadcast(tensors: Tensors, source: Op, op: Op, axis: int, lead: View) -> View:
    """An operand of `op` with all of its channels, and either all of its pixels or just one."""
    sides = (1,) * (len(op.shape) - len(source.shape)) + source.shape
    one_pixel = math.prod(sides) == sides[axis]
    if sides == source.shape and (one_pixel or map_size(sides, axis) == map_size(op.shape, axis)):
        view = tensors.view(source, axis, (1, 1) if one_pixel else lead.size)
        return view if sides[axis] == op.shape[axis] else view.select([0] * op.shape[axis])
    table = as_table(np.broadcast_to(tensors.addresses(source), op.shape), axis)
    return (
        tensors.space.view(table[:1], (1, 1), op.layer) if one_pixel else tensors.space.view(table, lead.size, op.layer)
    )


@handles("add", "mul", "binary")
def _binary(tensors: Tensors, op: Op) -> None:
    """The operand of the result's shape, or of two the one in fewer pieces, keeps its arrangement."""

    def cost_of_keeping(source: Op) -> tuple[bool, bool, int]:
        axis = tensors.axis(source)
        parts = tensors.view(source, axis).parts if tensors.has_view(source, axis) else {}
        return not parts, any(isinstance(node, Upsample) for node in parts), len(parts)

    variables = [source for source in op.inputs if source.kind != "constant"]
    if whole := [source for source in variables if source.shape == op.shape]:
        kept = min(whole, key=cost_of_keeping)
        lead = tensors.compact(kept, axis := tensors.axis(kept))
    else:  # each is broadcast along some axis
        kept, addresses = variables[0], np.broadcast_to(tensors.addresses(variables[0]), op.shape)
        axis = tensors.space.channel_axis(addresses)
        lead = tensors.space.view(as_table(addresses, axis), map_size(op.shape, axis), op.layer).compact(op.layer)

    def operand(source: Op) -> View:
        if source.kind == "constant":
            return _constant(as_array(source.attrs["value"]), op.shape, axis, lead)
        return lead if source is kept else _broadcast(tensors, source, op, axis, lead).arranged_as(lead, op.layer)

    tensors.put(op, _combine(op, op.attrs.get("function", op.kind), list(map(operand, op.inputs)), lead), axis)


def _one_node(view: View, layer: str) -> Node:
    """A node with just the view's channels, in any order."""
    node, *others = view.parts
    whole = not others and not node.planar and len(view.places) == len(set(view.places)) == node.channels
    return node if whole else view.gather(layer)


@handles("mean", "reduce")
def _reduce(tensors: Tensors, op: Op) -> None:
    (source,), fields = op.inputs, {"function": op.attrs.get("function", "mean")}
    if fields["function"] not in ("mean", "max"):  # what the decompositions have left
        raise refusal(op)
    reduced = op.attrs.get("axes", (2, 3))
    kept = [axis for axis, side in enumerate(source.shape) if axis not in reduced and side > 1]
    channels = 1 if op.kind == "mean" else tensors.axis(source)
    if set(kept) <= {channels}:
        view = tensors.compact(source, channels).each(GlobalPool, (1, 1), op.layer, fields)
        if channels in reduced:
            view = View.of(ChannelPool(inputs=[_one_node(view, op.layer)], shape=(1, 1, 1), layer=op.layer, **fields))
    else:
        if reduced == (channels,):
            view = tensors.view(source, channels)
        else:  # the reduced axes become the channels of a copy
            count = math.prod(source.shape[axis] for axis in reduced)
            table = np.moveaxis(tensors.addresses(source), reduced, range(-len(reduced), 0)).reshape(-1, count)
            view = tensors.space.view(table, (1, len(table)), op.layer, any_size=True)
        shape = (*view.size, 1)
        view = View.of(ChannelPool(inputs=[_one_node(view, op.layer)], shape=shape, layer=op.layer, **fields))
    if len(op.shape) > 1 and op.shape[1] == len(view.places):
        tensors.put(op, view)
    else:
        tensors.put_addresses(op, tensors.space.table(view))
