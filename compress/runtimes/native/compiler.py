"""Kernels to object code. Weights are arguments, so models of one shape share their code."""

from pathlib import Path

import halide as hl
import numpy as np

from compress.machine_code import assemble, cached, symbol_for
from compress.runtimes.native.algorithms import Pipeline
from compress.runtimes.native.fusion import Kernel
from compress.runtimes.native.nodes import Node
from compress.runtimes.native.schedules import schedule
from compress.runtimes.native.targets import Target
from compress.runtimes.native.weights import is_run

Arrays = dict[tuple[Node, str], np.ndarray]


def symbol(kernel: Kernel, arrays: Arrays, target: Target, threads: int) -> str:
    """A name that depends on everything that the kernel's code does."""
    number = {node: position for position, node in enumerate((*kernel.inputs, *kernel.nodes))}
    inputs = [(node.shape, node.planar, node.kind == "quantise") for node in kernel.inputs]
    nodes = [(node.kind, node.shape, node.attrs, [number[source] for source in node.inputs]) for node in kernel.nodes]
    runs = [
        (number[node], name, len(table), int(table[0]) if is_run(table) else None)
        for node in kernel.nodes
        for name, table in node.arrays.items()
        if name.startswith(("read", "write"))
    ]
    constants = [(number[node], name, array.shape, array.dtype.name) for (node, name), array in arrays.items()]
    roots = [number[stage.root] for stage in kernel.stages]
    return symbol_for(__file__, target, threads, inputs, nodes, runs, constants, roots)


def kernel_object(name: str, kernel: Kernel, arrays: Arrays, target: Target, threads: int) -> bytes:
    def emit(path: str) -> None:
        pipeline = Pipeline(kernel, target, arrays)
        schedule(pipeline, threads)
        bare = f"{target.halide}-no_asserts-no_bounds_query-no_runtime"  # the caller checks shapes
        if target.cpu and any("rescale" in node.arrays for node in kernel.nodes):
            # Halide uses VNNI only for Zen 4 and later. Its output for those is finished for the CPU that has less.
            pipeline.output.compile_to_llvm_assembly(path, pipeline.arguments, name, hl.Target(f"{bare}-avx512_zen4"))
            Path(path).write_bytes(assemble(Path(path).read_text(), target.cpu))
        else:
            pipeline.output.compile_to_object(path, pipeline.arguments, name, hl.Target(bare))

    return cached(name, emit)
