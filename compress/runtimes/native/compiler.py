"""Kernels to object code, through a cache on disk. Weights are arguments, so models of one shape share their code."""

import contextlib
import hashlib
import re
import tempfile
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path

import halide as hl
import numpy as np
import platformdirs
from llvmlite import binding as llvm

from compress.files import write_bytes
from compress.runtimes.native.algorithms import Pipeline
from compress.runtimes.native.fusion import Kernel
from compress.runtimes.native.nodes import Node
from compress.runtimes.native.schedules import schedule
from compress.runtimes.native.targets import Target
from compress.runtimes.native.weights import is_run

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()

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


def assemble(assembly: str, cpu: str = "") -> bytes:
    """LLVM's assembly as object code. `cpu` replaces any that the functions name."""
    module = llvm.parse_assembly(
        re.sub(r'"(target-cpu|tune-cpu|target-features)"="[^"]*"', "", assembly) if cpu else assembly
    )
    options = {"opt": 3 if cpu else 0, "reloc": "pic", "codemodel": "small"}
    return llvm.Target.from_triple(module.triple).create_target_machine(cpu, **options).emit_object(module)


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

    return _cached(name, emit)


def runtime_object(target: Target) -> bytes:
    """Halide's allocator and thread pool."""
    return _cached(_name(target.halide), lambda path: hl.compile_standalone_runtime(path, hl.Target(target.halide)))
