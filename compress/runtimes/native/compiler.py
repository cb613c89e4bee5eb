"""Kernels to object code, through a cache on disk. Weights are arguments, so models of one shape share their code."""

import contextlib
import hashlib
import tempfile
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path

import halide as hl
import numpy as np
import platformdirs

from compress.files import write_bytes
from compress.runtimes.native.algorithms import Pipeline
from compress.runtimes.native.fusion import Kernel
from compress.runtimes.native.nodes import Node
from compress.runtimes.native.schedules import schedule
from compress.runtimes.native.targets import Target
from compress.runtimes.native.weights import is_run

Arrays = dict[tuple[Node, str], np.ndarray]


@cache
def _generator_version() -> str:
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(sources).hexdigest() + version("halide")


def _name(*description: object) -> str:
    return "compress_" + hashlib.sha256(repr((_generator_version(), description)).encode()).hexdigest()[:24]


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
    return _name(target, threads, inputs, nodes, runs, constants, [number[stage.root] for stage in kernel.stages])


def _cached(name: str, emit: Callable[[str], object]) -> bytes:
    """An entry starts with the digest of the rest, and is made again if that does not match."""
    path = platformdirs.user_cache_path("compress") / "kernels" / name
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if hashlib.sha256(name.encode() + entry[32:]).digest() == entry[:32]:
            return entry[32:]
    with tempfile.TemporaryDirectory() as folder:
        emit(f"{folder}/code.o")
        code = Path(folder, "code.o").read_bytes()
    with contextlib.suppress(OSError):  # a read-only home costs time, and nothing else
        write_bytes(path, hashlib.sha256(name.encode() + code).digest() + code)
    return code


def kernel_object(name: str, kernel: Kernel, arrays: Arrays, target: Target, threads: int) -> bytes:
    def emit(path: str) -> None:
        pipeline = Pipeline(kernel, target, arrays)
        schedule(pipeline, threads)
        bare = hl.Target(f"{target.halide}-no_asserts-no_bounds_query-no_runtime")  # the caller checks shapes
        pipeline.output.compile_to_object(path, pipeline.arguments, name, bare)

    return _cached(name, emit)


def runtime_object(target: Target) -> bytes:
    """Halide's allocator and thread pool."""
    return _cached(_name(target.halide), lambda path: hl.compile_standalone_runtime(path, hl.Target(target.halide)))
