"""What each node computes, as Halide functions of (channel, column, row). How the loops run is in schedules.py."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from operator import add
from typing import Any

import halide as hl
import numpy as np

from compress.runtimes.native import tiling
from compress.runtimes.native.fusion import Kernel, Stage
from compress.runtimes.native.nodes import Node
from compress.runtimes.native.targets import Target
from compress.runtimes.native.weights import is_run

c, x, y, panel = map(hl.Var, ("c", "x", "y", "panel"))


def _sigmoid(v: hl.Expr) -> hl.Expr:
    return 1 / (1 + hl.fast_exp(-hl.clamp(v, -80, 80)))


ACTIVATIONS: dict[str, Callable[[hl.Expr], hl.Expr]] = {
    "relu": lambda v: hl.max(v, 0),
    "relu6": lambda v: hl.clamp(v, 0, 6),
    "sigmoid": _sigmoid,
    "silu": lambda v: v * _sigmoid(v),
    "tanh": lambda v: 2 * _sigmoid(2 * v) - 1,
    "gelu": lambda v: v * (1 + hl.erf(v * hl.f32(0.5**0.5))) / 2,
    "hardsigmoid": lambda v: hl.clamp(v / 6 + 0.5, 0, 1),
    "hardswish": lambda v: v * hl.clamp(v / 6 + 0.5, 0, 1),
}


def halide_type(dtype: np.dtype) -> hl.Type:
    return {"f": hl.Float, "i": hl.Int, "u": hl.UInt}[dtype.kind](8 * dtype.itemsize)


@dataclass
class Reduction:
    func: hl.Func
    domains: list[hl.RDom]  # one for each update


@dataclass
class Pipeline:
    """A kernel as Halide functions. `arrays` are its packed weights, of which only the shapes matter here."""

    kernel: Kernel
    target: Target
    arrays: dict[tuple[Node, str], np.ndarray]
    funcs: dict[Node, Any] = field(default_factory=dict)
    reductions: dict[Node, Reduction] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.flat = tiling.is_flat(self.kernel)
        self.weights = {key: self._buffer(array.dtype, array.shape[::-1]) for key, array in self.arrays.items()}
        for node in self.kernel.inputs:
            self.funcs[node] = self._buffer(
                tiling.dtype(node, self.target), *self.geometry(node), aligned=not node.planar
            )
        for stage in self.kernel.stages:
            self.funcs[stage.root] = self._stage(stage)
        self.output = self.funcs[self.kernel.output]
        self._fix(self.output.output_buffer(), *self.geometry(self.kernel.output), not self.kernel.output.planar)
        self.arguments = [*(self.funcs[node] for node in self.kernel.inputs), *self.weights.values()]

    def size(self, node: Node) -> tuple[int, int]:
        return (1, node.pixels) if self.flat else node.shape[:2]

    def geometry(self, node: Node) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The extents and strides of a stored tensor."""
        (height, width), pitch = self.size(node), tiling.pitch(node, self.target)
        if node.planar:
            return (node.channels, width, height), (node.pixels, 1, width)
        return (self.target.padded(node.channels), width, height), (1, pitch, pitch * width)

    def _fix(self, buffer: Any, extents: tuple[int, ...], strides: tuple[int, ...], aligned: bool) -> None:
        """Shapes are constants, so every address is one too."""
        for axis, (extent, stride) in enumerate(zip(extents, strides, strict=True)):
            buffer.dim(axis).set_bounds(0, extent).set_stride(stride)
        if aligned:
            buffer.set_host_alignment(tiling.CACHE_LINE)

    def _buffer(
        self, dtype: np.dtype, extents: tuple[int, ...], strides: tuple[int, ...] = (), aligned: bool = True
    ) -> hl.ImageParam:
        buffer = hl.ImageParam(halide_type(dtype), len(extents))
        self._fix(buffer, extents, strides or tuple(np.cumprod([1, *extents[:-1]]).tolist()), aligned)
        return buffer

    def _stage(self, stage: Stage) -> hl.Func:
        if stage.kind == "gather":
            return self._gather(stage.root)
        values = {s.root: self.funcs[s.root][(c, 0, 0) if s.root.pixels == 1 else (c, x, y)] for s in stage.sources}
        for node in stage.nodes:
            values[node] = getattr(self, f"_{node.kind}")(node, *(values.get(source) for source in node.inputs))
        func = hl.Func(stage.kind)
        func[c, x, y] = values[stage.root]
        return func

    def _affine(self, node: Node, value: hl.Expr) -> hl.Expr:
        return value * self.weights[node, "scale"][c] + self.weights[node, "shift"][c]

    def _quantise(self, node: Node, value: hl.Expr) -> hl.Expr:
        """The cast truncates, which rounds because a half has been added."""
        level, dtype = hl.i32(hl.min(hl.max(value, 0), self.weights[node, "high"][c])), tiling.dtype(node, self.target)
        return hl.cast(halide_type(dtype), level - self.target.offset)

    def _act(self, node: Node, value: hl.Expr) -> hl.Expr:
        return ACTIVATIONS[node.attrs["function"]](value)

    def _add(self, node: Node, a: hl.Expr, b: hl.Expr) -> hl.Expr:
        return a + b

    def _mul(self, node: Node, a: hl.Expr, b: hl.Expr) -> hl.Expr:
        return a * b

    def _tap(self, node: Node, column: Any, row: Any) -> tuple[hl.Expr, hl.Expr]:
        """Where a window reads for one position in its kernel."""
        stride, gap, padding = (node.attrs[name] for name in ("stride", "dilation", "padding"))
        return x * stride[1] + column * gap[1] - padding[1], y * stride[0] + row * gap[0] - padding[0]

    def _nearest(self, source: Node, column: hl.Expr, row: hl.Expr) -> tuple[hl.Expr, hl.Expr, hl.Expr]:
        """The nearest value inside `source`, and whether the column and the row are inside already."""
        height, width = source.shape[:2]
        value = self.funcs[source][c, hl.clamp(hl.likely(column), 0, width - 1), hl.clamp(row, 0, height - 1)]
        return value, (column >= 0) & (column < width), (row >= 0) & (row < height)

    def _pad(self, node: Node, _: object) -> hl.Expr:
        top, left = node.attrs["padding"]
        value, in_column, in_row = self._nearest(node.inputs[0], x - left, y - top)
        return hl.select(in_column, hl.likely(hl.select(in_row, value, 0)), 0)

    def _channel(self, node: Node, name: str, position: hl.Expr, limit: int, run: int = 1) -> hl.Expr:
        """The channel where the run at `position` starts: by arithmetic if the runs follow on, or else from a table."""
        channels = node.arrays[name]
        if is_run(channels):
            return int(channels[0]) + position * run
        return hl.unsafe_promise_clamped(self.weights[node, name][position * run], 0, limit - run)

    def _conv(self, node: Node, *_: object) -> hl.Expr:
        """The sums are indexed by a panel of weights, and by the channel within that panel."""
        integer, (rows, columns) = "rescale" in node.arrays, node.attrs["kernel"]
        total, domains, tile = hl.Func("sum"), [], self.arrays[node, "weight0"].shape[-2]
        total[c, x, y, panel] = hl.i32(0) if integer else self.weights[node, "bias"][panel * tile + c]
        for number, source in enumerate(node.inputs):
            runs, dot = self.arrays[node, f"weight{number}"].shape[3::2]
            r = hl.RDom([(0, dot), (0, runs), (0, columns), (0, rows)])
            limit = source.channels if source.planar else self.target.padded(source.channels)
            channel = self._channel(node, f"read{number}", r.y, limit, dot) + r.x
            value = self.funcs[source][channel, *self._tap(node, r.z, r.w)]
            weight = self.weights[node, f"weight{number}"][r.x, c, r.y, r.z, r.w, panel]
            if integer and self.target.weights == "int8":  # the form that Halide turns into a dot product
                total[c, x, y, panel] += hl.i32(hl.i16(value) * hl.i16(weight))
            else:
                total[c, x, y, panel] += hl.i32(value) * hl.i32(weight) if integer else value * weight
            domains.append(r)
        self.reductions[node] = Reduction(total, domains)
        result = total[c % tile, x, y, c // tile]
        return hl.f32(result) * self.weights[node, "rescale"][c] + self.weights[node, "bias"][c] if integer else result

    def _depthwise(self, node: Node, _: object) -> hl.Expr:
        """Rows outside the map are read from its edge, and meet an extra row of weights that is all zeros."""
        total, (rows, columns) = hl.Func("window"), node.attrs["kernel"]
        r = hl.RDom([(0, columns), (0, rows)])
        value, in_column, in_row = self._nearest(node.inputs[0], *self._tap(node, r.x, r.y))
        weight = self.weights[node, "weight"][
            c % self.target.lanes, r.x, hl.select(in_row, r.y, rows), c // self.target.lanes
        ]
        total[c, x, y] = self.weights[node, "bias"][c]
        total[c, x, y] += hl.select(in_column, hl.likely(value), 0) * weight
        self.reductions[node] = Reduction(total, [r])
        return total[c, x, y]

    def _maxpool(self, node: Node, _: object) -> hl.Expr:
        """A tap outside the map repeats one inside the same window, which leaves the maximum as it is."""
        taps = (self._tap(node, column, row) for row, column in np.ndindex(node.attrs["kernel"]))
        return reduce(hl.max, (self._nearest(node.inputs[0], *tap)[0] for tap in taps))

    def _mean(self, node: Node, _: object) -> hl.Expr:
        """Backwards: it starts on what was written last, and ends on what is read next, so both are still in cache."""
        total, (height, width) = hl.Func("total"), self.size(node.inputs[0])
        r = hl.RDom([(0, width), (0, height)])
        total[c, x, y] += self.funcs[node.inputs[0]][c, width - 1 - r.x, height - 1 - r.y]
        self.reductions[node] = Reduction(total, [r])
        return total[c, x, y] * hl.f32(1 / (height * width))

    def _upsample(self, node: Node, _: object) -> hl.Expr:
        source, axes = node.inputs[0], []
        for name, position, extent in (("columns", x, source.shape[1]), ("rows", y, source.shape[0])):
            taps = [
                hl.unsafe_promise_clamped(self.weights[node, name][position, side], 0, extent - 1) for side in (0, 1)
            ]
            share = self.weights[node, f"{name}_share"][position]
            axes.append(
                [(taps[0], 1 - share), (taps[1], share)] if node.attrs["function"] == "bilinear" else [(taps[0], 1)]
            )
        lines = (
            reduce(add, (self.funcs[source][c, column, row] * across for column, across in axes[0])) * down
            for row, down in axes[1]
        )
        return reduce(add, lines)

    def _gather(self, node: Node) -> hl.Func:
        copy, domains = hl.Func("gather"), []
        copy[c, x, y] = hl.f32(0)
        for number, source in enumerate(node.inputs):
            r = hl.RDom([(0, len(node.arrays[f"read{number}"]))])
            read = self._channel(node, f"read{number}", r.x, source.channels)
            copy[self._channel(node, f"write{number}", r.x, node.channels), x, y] = self.funcs[source][read, x, y]
            domains.append(r)
        self.reductions[node] = Reduction(copy, domains)
        return hl.lambda_func(c, x, y, copy[c, x, y])
