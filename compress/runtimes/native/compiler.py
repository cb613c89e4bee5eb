"""Kernels to object code. Weights are arguments, so models of one shape share their code."""

from pathlib import Path

import halide as hl

from compress.cache import cached
from compress.machine_code import assemble, symbol_for
from compress.runtimes.native import team
from compress.runtimes.native.node import Node
from compress.runtimes.native.pipeline import Layout, Pipeline
from compress.runtimes.native.strips import schedule

CACHE = "kernels"


def symbol(layout: Layout) -> str:
    """A name that depends on everything that the kernel's code does."""
    kernel = layout.kernel
    number = {node: position for position, node in enumerate((*kernel.inputs, *kernel.nodes))}

    def tensor(node: Node) -> object:
        return node.shape, node.dtype.name, node.planar

    operators = [
        (node.kind, tensor(node), node.window, node.settings(layout), [number[source] for source in node.inputs])
        for node in kernel.nodes
    ]
    constants = [
        (number[node], name, array.shape, array.dtype.name) for (node, name), array in layout.constants.items()
    ]
    roots = [number[stage.root] for stage in kernel.stages]
    return symbol_for(
        __file__, layout.target, layout.threads, list(map(tensor, kernel.inputs)), operators, constants, roots
    )


def kernel_object(name: str, layout: Layout) -> bytes:
    def emit(path: str) -> None:
        target, pipeline = layout.target, Pipeline(layout)
        schedule(pipeline)
        bare = f"{target.halide}-no_asserts-no_bounds_query-no_runtime"  # the caller checks shapes
        bare += "-user_context" * (layout.threads > 1)
        if target.cpu and any(array.dtype == "int8" for array in layout.constants.values()):
            # Halide uses VNNI only for Zen 4 and later. Its output for those is finished for the CPU that has less.
            pipeline.output.compile_to_llvm_assembly(path, pipeline.arguments, name, hl.Target(f"{bare}-avx512_zen4"))
            Path(path).write_bytes(assemble(Path(path).read_text(), target.cpu))
        else:
            pipeline.output.compile_to_object(path, pipeline.arguments, name, hl.Target(bare))

    return team.joined(cached(CACHE, name, emit))
