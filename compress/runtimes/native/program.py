"""A whole network: its kernels' code, one block of weights, and a place in one arena for each tensor."""

import contextlib
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import accumulate
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn

from compress.cache import is_cached
from compress.console import progress
from compress.graph.trace import trace
from compress.runtimes.base import Job
from compress.runtimes.native import ahead, compiler, fixed_point, passes, quantisation, team
from compress.runtimes.native.fusion import Kernel, fuse
from compress.runtimes.native.lowering import lower
from compress.runtimes.native.lowering.decompositions import Decompositions
from compress.runtimes.native.node import Node, Role
from compress.runtimes.native.operators.parts import Statistics
from compress.runtimes.native.pipeline import Layout
from compress.runtimes.native.sparse_pass import skip_zeros
from compress.runtimes.native.targets import CACHE_LINE, Target, resolve
from compress.runtimes.native.winograd_pass import use_winograd

Place = tuple[str, int]  # "input", "output", "weights" or "arena", and a byte offset into it
_calibrated: WeakKeyDictionary[nn.Module, dict[int, Statistics]] = WeakKeyDictionary()  # by a job's own copy


@dataclass(frozen=True)
class KernelCall:
    symbol: str
    arguments: list[Place]
    layers: tuple[str, ...]
    operators: str
    macs: int
    threads: int


@dataclass
class Program:
    target: Target
    input_shape: tuple[int, ...]  # of one image
    output_shapes: list[tuple[int, ...]]  # they lie one after another in the output buffer
    int8_layers: list[str]
    steps: list[KernelCall] = field(default_factory=list)
    objects: dict[str, bytes] = field(default_factory=dict)
    weights: bytearray = field(default_factory=bytearray)
    arena_bytes: int = CACHE_LINE

    @property
    def precision(self) -> str:
        return "int8" if self.int8_layers else "fp32"

    @property
    def threaded(self) -> bool:
        return any(step.threads > 1 for step in self.steps)

    def add_weights(self, array: np.ndarray) -> Place:
        self.weights += bytes(-len(self.weights) % CACHE_LINE)
        self.weights += array.tobytes()
        return "weights", len(self.weights) - array.nbytes


def _allocate(kernels: list[Kernel], outputs: list[Node], program: Program) -> dict[Node, Place]:
    """Each tensor takes the lowest gap that is free for its lifetime, which keeps the arena small and warm."""
    last_use = {node: number for number, kernel in enumerate(kernels) for node in kernel.inputs}
    offsets = accumulate((node.nbytes(program.target) for node in outputs), initial=0)
    places: dict[Node, Place] = {node: ("output", offset) for node, offset in zip(outputs, offsets, strict=False)}
    places |= {node: ("input", 0) for node in last_use if node.role is Role.INPUT}
    live: dict[Node, range] = {}
    for number, kernel in enumerate(kernels):
        if kernel.output not in places:
            size, start = -(-kernel.output.nbytes(program.target) // CACHE_LINE) * CACHE_LINE, CACHE_LINE
            for span in sorted(live.values(), key=lambda span: span.start):
                if start + size > span.start:
                    start = span.stop
            places[kernel.output], live[kernel.output] = ("arena", start), range(start, start + size)
            program.arena_bytes = max(program.arena_bytes, start + size + CACHE_LINE)
        live = {node: span for node, span in live.items() if last_use[node] > number}
    return places


def _add_step(program: Program, symbol: str, layout: Layout, places: dict[Node, Place]) -> None:
    kernel = layout.kernel
    if symbol not in program.objects:
        program.objects[symbol] = compiler.kernel_object(symbol, layout)
    inputs, weights = [places[node] for node in kernel.inputs], map(program.add_weights, layout.constants.values())
    leads = [stage.lead for stage in kernel.stages]
    layers = dict.fromkeys(node.layer for node in [node for node in leads if node.macs] or leads)
    operators, macs = dict.fromkeys(node.kind for node in leads), sum(node.macs for node in kernel.nodes)
    arguments = [*inputs, *weights, places[kernel.output]]
    program.steps.append(KernelCall(symbol, arguments, tuple(layers), "+".join(operators), macs, layout.threads))


def _add_steps(program: Program, outputs: list[Node], threads: int) -> None:
    """From the first kernel that is not in the cache, as many cores share the work as PyTorch may use."""
    kernels, helped = fuse(outputs), False
    places = _allocate(kernels, outputs, program)
    with contextlib.ExitStack() as helping:
        for done, kernel in enumerate(progress(kernels, "Compiling kernels")):
            layout = Layout(kernel, program.target, threads)
            symbol = compiler.symbol(layout)
            if not helped and not is_cached(compiler.CACHE, symbol):
                helped, left = True, len(kernels) - done
                helping.enter_context(ahead.helpers(outputs, program.target, threads, left, torch.get_num_threads()))
            _add_step(program, symbol, layout, places)


def compile_program(job: Job, precision: str, float_layers: Collection[str] = ()) -> Program:
    """In int8, the layers named in `float_layers` stay in fp32."""
    target, graph = resolve(job.target), trace(job.model, job.example[:1], rewrite=Decompositions())
    statistics = {}
    if precision == "int8" and job.calibration is not None:
        if job.model not in _calibrated:
            _calibrated[job.model] = quantisation.calibrate(job.model, job.calibration)
        seen = _calibrated[job.model]
        statistics = {op: seen[op.number] for op in graph.ops if op.number in seen and op.layer not in float_layers}
    outputs = lower(graph, statistics, target.lanes)
    passes.fold_affines(outputs)
    passes.crop_dense_windows(outputs)
    use_winograd(outputs, target)
    passes.pad_dense_windows(outputs)
    int8_layers = list(dict.fromkeys(conv.layer for conv in quantisation.quantise(outputs, target)))
    fixed_point.narrow_depthwise(outputs, target)
    skip_zeros(outputs, target)
    program = Program(target, tuple(job.example.shape[1:]), job.output_shapes, int8_layers)
    _add_steps(program, outputs, job.threads)
    if program.threaded:
        program.objects["team"] = team.team_object(target)
    return program
