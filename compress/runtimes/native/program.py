"""A whole network: its kernels' code, one block of weights, and a place in one arena for each tensor."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor, nn

from compress.console import progress
from compress.graph.ops import Op
from compress.graph.trace import Graph, trace
from compress.runtimes.base import Job
from compress.runtimes.native import compiler, passes, tiling, weights
from compress.runtimes.native.fusion import Kernel, fuse
from compress.runtimes.native.lower import Ranges, lower
from compress.runtimes.native.nodes import Node
from compress.runtimes.native.targets import Target, resolve

Place = tuple[str, int]  # "input", "output", "weights" or "arena", and a byte offset into it


@dataclass(frozen=True)
class Step:
    symbol: str
    arguments: list[Place]
    layers: tuple[str, ...]
    operators: str
    macs: int


@dataclass
class Program:
    target: Target
    input_shape: tuple[int, ...]  # of one image
    output_shape: tuple[int, ...]
    precision: str = "fp32"
    steps: list[Step] = field(default_factory=list)
    objects: dict[str, bytes] = field(default_factory=dict)
    weights: bytearray = field(default_factory=bytearray)
    arena_bytes: int = 0

    def add_weights(self, array: np.ndarray) -> Place:
        self.weights += bytes(-len(self.weights) % tiling.CACHE_LINE)
        self.weights += array.tobytes()
        return "weights", len(self.weights) - array.nbytes


def _ranges(model: nn.Module, graph: Graph, calibration: Tensor) -> Ranges:
    layers, ranges = {op.number: op for op in graph.ops if op.macs and not op.depthwise}, Ranges()

    def observe(op: Op, x: Tensor) -> None:
        if op.number in layers:
            source = layers[op.number].inputs[0]
            source = source.inputs[0] if source.kind in ("pad", "flatten") else source
            low, high = (bound.numpy() for bound in x.reshape(source.channels, -1).aminmax(dim=1))
            old = ranges.get(source, np.stack([low, high], axis=1))
            ranges[source] = np.stack([np.minimum(old[:, 0], low), np.maximum(old[:, 1], high)], axis=1)

    for image in calibration.split(1):
        trace(model, image, observe=observe)
    return ranges


def _allocate(kernels: list[Kernel], program: Program) -> dict[Node, Place]:
    """Each tensor takes the lowest gap that is free for its lifetime, which keeps the arena small and warm."""
    last_use = {node: number for number, kernel in enumerate(kernels) for node in kernel.inputs}
    places: dict[Node, Place] = {node: ("input", 0) for node in last_use if node.kind == "input"}
    live: dict[Node, range] = {}
    for number, kernel in enumerate(kernels[:-1]):
        size = -(-tiling.nbytes(kernel.output, program.target) // tiling.CACHE_LINE) * tiling.CACHE_LINE
        start = 0
        for span in sorted(live.values(), key=lambda span: span.start):
            if start + size > span.start:
                start = span.stop
        places[kernel.output], live[kernel.output] = ("arena", start), range(start, start + size)
        program.arena_bytes = max(program.arena_bytes, start + size)
        live = {node: span for node, span in live.items() if last_use[node] > number}
    return places | {kernels[-1].output: ("output", 0)}


def compile_program(job: Job, precision: str) -> Program:
    target, threads, graph = resolve(job.target), job.threads, trace(job.model, job.example[:1])
    calibration = job.calibration if precision == "int8" else None
    output = lower(graph, {} if calibration is None else _ranges(job.model, graph, calibration))
    passes.fold_affines(output)
    passes.pad_dense_windows(output)
    passes.quantise(output, target)
    kernels = fuse(output)
    program = Program(target, tuple(job.example.shape[1:]), job.output_shape)
    program.precision = (
        "int8" if any("rescale" in node.arrays for kernel in kernels for node in kernel.nodes) else "fp32"
    )
    places = _allocate(kernels, program)
    for kernel in progress(kernels, "Compiling kernels"):
        arrays = weights.pack(kernel, target)
        symbol = compiler.symbol(kernel, arrays, target, threads)
        if symbol not in program.objects:
            program.objects[symbol] = compiler.kernel_object(symbol, kernel, arrays, target, threads)
        arguments = [*map(places.__getitem__, kernel.inputs), *map(program.add_weights, arrays.values())]
        heavy = [stage.anchor or stage.root for stage in kernel.stages]
        program.steps.append(
            Step(
                symbol,
                [*arguments, places[kernel.output]],
                tuple(dict.fromkeys(node.layer for node in [node for node in heavy if node.macs] or heavy)),
                "+".join(dict.fromkeys(node.kind for node in heavy)),
                sum(node.macs for node in kernel.nodes),
            )
        )
    return program
