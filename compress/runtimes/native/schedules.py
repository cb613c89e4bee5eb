"""How a kernel's loops run: strips of rows, register tiles, and the buffers between its stages."""

from math import ceil

import halide as hl

from compress.runtimes.native import tiling
from compress.runtimes.native.algorithms import Pipeline, c, x, y
from compress.runtimes.native.fusion import WINDOWS, Stage
from compress.runtimes.native.nodes import Node
from compress.runtimes.native.weights import is_run

ci, xi, yi, lane, strip, task = map(hl.Var, ("ci", "xi", "yi", "lane", "strip", "task"))
SHIFT = hl.TailStrategy.ShiftInwards  # the last tile overlaps the one before, so that none is partial
GUARD = hl.TailStrategy.GuardWithIf
STACK_BYTES = 128 << 10
L1_WEIGHTS = 12 << 10  # weights this small stay in the first-level cache, beside the pixels that stream past
BLOCK_BYTES = 192 << 10  # of inputs, which stay in the second-level cache while every panel of weights passes over them
PARALLEL_MACS = 200_000  # less work than this costs more to share out than to do


def _vectors(loop: hl.Stage | hl.Func, lanes: int, var: hl.Var = c) -> hl.Stage | hl.Func:
    """Whole vectors of channels, and all of the tile's columns and rows, written out in straight-line code."""
    return loop.split(var, var, lane, lanes, hl.TailStrategy.RoundUp).vectorize(lane).unroll(var)


def _pixels_outside(pipeline: Pipeline, node: Node | None) -> bool:
    """Whether to finish each pixel before the next, rather than to pass each panel of weights over all pixels."""
    weights = sum(array.nbytes for (owner, _), array in pipeline.arrays.items() if owner is node)
    return node is None or node.kind != "conv" or weights <= L1_WEIGHTS


def _conv(pipeline: Pipeline, node: Node, func: hl.Func) -> None:
    lanes, tile = pipeline.target.lanes, tiling.tile_for(node, pipeline.kernel, pipeline.target)
    func.split(c, c, ci, tile.vectors * lanes).split(x, x, xi, tile.columns, SHIFT).split(y, y, yi, tile.rows, SHIFT)
    small = _pixels_outside(pipeline, node)
    func.reorder(ci, xi, yi, *((c, x, y) if small else (x, y, c))).never_partition([x, y])
    _vectors(func, lanes, ci).unroll(xi).unroll(yi)
    total = pipeline.reductions[node]
    _vectors(total.func.compute_at(func, c if small else x).store_in(hl.MemoryType.Register), lanes).unroll(x).unroll(y)
    for number, r in enumerate(total.domains):
        update = total.func.update(number).reorder(r.x, c, x, y, r.y, r.z, r.w)
        _vectors(update, lanes).unroll(x).unroll(y)
        if "rescale" in node.arrays and pipeline.target.dot > 1:
            update.atomic().vectorize(r.x)
        runs = pipeline.arrays[node, f"weight{number}"].shape[3]
        if runs <= 4:  # the image's colours: too short a loop to repay its branch
            update.unroll(r.y)
        elif tile.vectors == 1 and node.attrs["kernel"][1] > 1:  # loads set its pace, and neighbours can share them
            update.reorder(r.z, x, y, r.y).unroll(r.z)
        elif runs % 2 == 0 and pipeline.target.registers > 16:  # with fewer, the longer body spills
            update.unroll(r.y, 2)


def _window(pipeline: Pipeline, node: Node, func: hl.Func) -> None:
    """Channels are the inner loop, so that memory is walked in order. Only the tiles at the edges check bounds."""
    lanes = pipeline.target.lanes
    columns = tiling.window_columns(node, pipeline.target) if node.kind == "depthwise" else 1
    func.split(c, c, ci, lanes).split(x, x, xi, columns, SHIFT).reorder(ci, xi, c, x, y).vectorize(ci).unroll(xi)
    if node.shape[1] <= 2 * columns:
        func.unroll(x)
    if node.kind == "depthwise":
        total, (r,) = pipeline.reductions[node].func, pipeline.reductions[node].domains
        total.compute_at(func, c).store_in(hl.MemoryType.Register).vectorize(c).unroll(x)
        total.update().reorder(c, r.x, x, r.y).vectorize(c).unroll(r.x).unroll(x)


def _mean(pipeline: Pipeline, node: Node, func: hl.Func) -> None:
    """As many vectors as fit in registers are summed in one walk over the map."""
    target, total = pipeline.target, pipeline.reductions[node]
    vectors = target.padded(node.channels) // target.lanes
    across = max(count for count in range(1, target.registers - 1) if vectors % count == 0)
    _vectors(func.split(c, c, ci, across * target.lanes), target.lanes, ci)
    _vectors(total.func.compute_at(func, c).store_in(hl.MemoryType.Register), target.lanes)
    _vectors(total.func.update().reorder(c, total.domains[0].x, total.domains[0].y), target.lanes)


def _gather(pipeline: Pipeline, node: Node, func: hl.Func) -> None:
    """A few pixels are put together at a time. Runs move as vectors, and other channels share their look-ups."""
    lanes, columns, copy = pipeline.target.lanes, min(8, pipeline.size(node)[1]), pipeline.reductions[node]
    func.split(x, x, xi, columns, SHIFT).reorder(c, xi, x).never_partition([x])
    if node.planar and node.pixels > 1:
        func.unroll(xi).reorder(xi, c)
    else:
        func.vectorize(c, min(lanes, pipeline.geometry(node)[0][0]), SHIFT)
    copy.func.compute_at(func, x).align_bounds(c, lanes).vectorize(c, lanes)
    for number, r in enumerate(copy.domains):
        update, read = copy.func.update(number).unroll(x), node.arrays[f"read{number}"]
        if is_run(read) and is_run(node.arrays[f"write{number}"]) and not node.inputs[number].planar:
            update.vectorize(r.x, lanes, GUARD)
        else:
            update.reorder(x, r.x)


def _loops(pipeline: Pipeline, stage: Stage, func: hl.Func) -> None:
    lanes = pipeline.target.lanes
    special = {"conv": _conv, "mean": _mean, "gather": _gather, **dict.fromkeys(WINDOWS, _window)}
    if stage.anchor and stage.kind in special:
        special[stage.kind](pipeline, stage.anchor, func)
    elif stage.root.planar:
        func.reorder_storage(x, y, c).vectorize(x, min(lanes, stage.root.shape[1]), SHIFT)
    else:
        func.align_bounds(c, lanes).vectorize(c, lanes, hl.TailStrategy.RoundUp)
        if stage.kind == "pad":
            func.always_partition([x])


def _rows_held(pipeline: Pipeline, stage: Stage, rows: int) -> int:
    """The rows of `stage` that a strip of `rows` output rows needs."""
    if stage is pipeline.kernel.stages[-1]:
        return rows
    reader = stage.readers[0]
    rows = _rows_held(pipeline, reader, rows)
    if not (reader.anchor and stage.root in reader.anchor.inputs and "kernel" in reader.anchor.attrs):
        return rows
    side, step, gap = (reader.anchor.attrs[name][0] for name in ("kernel", "stride", "dilation"))
    return (rows - 1) * step + (side - 1) * gap + 1


def schedule(pipeline: Pipeline, threads: int) -> None:
    *inner, last = pipeline.kernel.stages
    output, target = pipeline.output, pipeline.target
    height, width = pipeline.size(last.root)
    for var, extent in zip((c, x, y), pipeline.geometry(last.root)[0], strict=True):
        output.bound(var, 0, extent)
    threads = (
        threads if sum(node.macs + node.pixels * node.channels for node in pipeline.kernel.nodes) > PARALLEL_MACS else 1
    )
    rows = tiling.strip_rows(pipeline.kernel)
    if last.kind == "gather" or width * height == 1:
        output.split(y, strip, y, height).split(strip, task, strip, 1)
        _loops(pipeline, last, output)
    elif pipeline.flat:  # a strip is a block of whole tiles
        _loops(pipeline, last, output)
        columns = (
            tiling.tile_for(last.anchor, pipeline.kernel, target).columns if last.anchor and last.kind == "conv" else 1
        )
        read = sum(tiling.nbytes(source.root, target) for source in last.sources)
        blocks = max(1, round(read / BLOCK_BYTES / threads))
        output.split(x, strip, x, ceil(width / columns / blocks / threads), GUARD).split(
            strip, task, strip, blocks, GUARD
        )
        output.reorder(*((c, x, y) if _pixels_outside(pipeline, last.anchor) else (x, y, c)), strip, task)
        output.never_partition([x, strip, task])
    else:
        output.split(y, strip, y, rows).split(strip, task, strip, ceil(height / rows / threads), GUARD)
        output.never_partition([strip, task])
        _loops(pipeline, last, output)
    if threads > 1:
        output.parallel(task)
    for stage in inner:
        func, node = pipeline.funcs[stage.root], stage.root
        _loops(pipeline, stage, func)
        if node.pixels == 1:
            func.compute_root().bound(c, 0, target.padded(node.channels))
            continue
        func.compute_at(output, strip).never_partition([y])
        if stage.kind != "elementwise" and not node.planar:
            func.bound(c, 0, target.padded(node.channels))
        if not node.planar:
            func.bound_storage(c, tiling.pitch(node, target))
        if pipeline.flat:
            continue
        func.bound(x, 0, node.shape[1])
        held = _rows_held(pipeline, stage, rows)
        if held > rows:  # windows overlap: keep the rows that the next strip needs again
            held = 1 << (held - 1).bit_length()
            func.store_at(output, task).fold_storage(y, held)
        else:
            func.bound_storage(y, held)
        small = tiling.nbytes(node, target) // node.shape[0] * held <= STACK_BYTES
        func.store_in(hl.MemoryType.Stack if small else hl.MemoryType.Heap)
