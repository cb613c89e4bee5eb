"""The outer loops of a kernel: strips of its output, their threads, and the buffers between its stages."""

from math import ceil

import halide as hl

from compress.runtimes.native.fusion import Stage
from compress.runtimes.native.node import Role
from compress.runtimes.native.operators.convolution import Conv
from compress.runtimes.native.pipeline import GUARD, Layout, Pipeline, c, strip, x, y

task, panel_task = map(hl.Var, ("task", "panel_task"))
STACK_BYTES = 128 << 10


def _rows_of(layout: Layout, stage: Stage) -> tuple[int, int]:
    """The rows of `stage` that one strip of the output needs, and how far on the next strip starts."""
    if stage is layout.kernel.stages[-1]:
        return layout.strip_rows, layout.strip_rows
    (reader,) = stage.readers
    (needed, advance), window = _rows_of(layout, reader), reader.window_on(stage)
    return (window.span(needed, 0), advance * window.stride[0]) if window else (needed, advance)


def _strips_of_pixels(pipeline: Pipeline, last: Stage) -> None:
    """In a flat kernel, a strip is a block of whole tiles."""
    layout, output, conv = pipeline.layout, pipeline.output, last.lead if isinstance(last.lead, Conv) else None
    last.lead.schedule(pipeline, output)
    tiles = layout.strip_tiles(conv.tile(layout).columns if conv else 1)
    output.split(x, strip, x, tiles, GUARD).split(strip, task, strip, layout.strips_per_thread, GUARD)
    output.reorder(*((x, y, c) if conv and not conv.finishes_pixels_first else (c, x, y)), strip, task)
    output.never_partition([x, strip, task])


def _strips_of_rows(pipeline: Pipeline, last: Stage) -> None:
    layout, output = pipeline.layout, pipeline.output
    rows, threads = layout.strip_rows, layout.strip_threads
    output.split(y, strip, y, rows).split(strip, task, strip, ceil(last.root.shape[0] / rows / threads), GUARD)
    output.never_partition([strip, task])
    last.lead.schedule(pipeline, output)


def _share_panels(pipeline: Pipeline, last: Stage) -> None:
    """Each thread computes the inner stages for itself."""
    layout, conv = pipeline.layout, last.lead
    assert isinstance(conv, Conv)
    panels = conv.width(layout.target) // (conv.tile(layout).vectors * layout.target.lanes)
    pipeline.output.split(c, panel_task, c, ceil(panels / layout.panel_threads), GUARD)
    pipeline.output.reorder(c, strip, task, panel_task).never_partition([c, panel_task]).parallel(panel_task)


def _buffer(pipeline: Pipeline, stage: Stage) -> None:
    """Where an inner stage is computed and kept."""
    layout, target, node, func = pipeline.layout, pipeline.target, stage.root, pipeline.funcs[stage.root]
    if node.pixels == 1:
        func.compute_root()
    else:
        func.compute_at(pipeline.output, strip).never_partition([y])
    # Light stages compute only the channels that are read, as for one group of a convolution.
    if not node.planar and (stage.role not in (Role.ELEMENTWISE, Role.LIGHT) or node.pixels == 1):
        func.bound(c, 0, node.width(target))
    if node.pixels == 1:
        return
    if not node.planar:
        func.bound_storage(c, node.pitch(target))
    if layout.flat:
        return
    func.bound(x, 0, node.shape[1])
    held, advance = _rows_of(layout, stage)
    if held > advance and layout.strip_rows < layout.kernel.output.shape[0]:
        # Windows overlap: keep the rows that the next strip needs again.
        held = 1 << (held - 1).bit_length()
        func.store_at(pipeline.output, task).fold_storage(y, held)
    else:
        func.bound_storage(y, held)
    small = node.nbytes(target) // node.shape[0] * held <= STACK_BYTES
    func.store_in(hl.MemoryType.Stack if small else hl.MemoryType.Heap)


def schedule(pipeline: Pipeline) -> None:
    kernel, output = pipeline.layout.kernel, pipeline.output
    *inner, last = kernel.stages
    for var, extent in zip((c, x, y), pipeline.geometry(last.root)[0], strict=False):
        output.bound(var, 0, extent)
    if last.role in (Role.COPY, Role.WHOLE):
        last.lead.schedule(pipeline, output)
        return
    layout = pipeline.layout
    in_pixels = layout.flat and last.root.pixels > 1
    (_strips_of_pixels if in_pixels else _strips_of_rows)(pipeline, last)
    if layout.panel_threads > 1:
        _share_panels(pipeline, last)
    elif layout.threads > 1:
        output.parallel(task)
    for stage in inner:
        stage.lead.schedule(pipeline, pipeline.funcs[stage.root])
        _buffer(pipeline, stage)
