"""A program loaded into this process. LLVM's own linker does it, so no C toolchain is needed."""

import ctypes
import itertools
import threading
from collections.abc import Callable
from functools import cache

import numpy as np
from llvmlite import binding as llvm

from compress.runtimes.native import compiler, driver, targets
from compress.runtimes.native.program import Program, Step
from compress.runtimes.native.tiling import CACHE_LINE

_ENTRY = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(driver.BASES))
_libraries = itertools.count()
_linking = threading.Lock()


def _aligned(size: int) -> np.ndarray:
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % CACHE_LINE :][:size]


@cache
def _linker() -> llvm.LLJIT:
    linker = llvm.create_lljit_compiler(use_jit_link=True)
    runtime = llvm.JITLibraryBuilder().add_object_img(compiler.runtime_object(targets.resolve("host")))
    library = runtime.add_current_process().export_symbol("halide_malloc").link(linker, "halide")
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))  # never unloaded: its worker threads outlive the interpreter
    return linker


class Executable:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.weights = _aligned(len(program.weights))
        self.weights[:] = np.frombuffer(program.weights, np.uint8)
        self._libraries: list[object] = []  # code is unloaded when its library is dropped
        self._local = threading.local()
        (self._entry,) = self.link([program.steps])

    def link(self, parts: list[list[Step]]) -> list[Callable[..., None]]:
        entries = {f"entry{number}": steps for number, steps in enumerate(parts)}
        with _linking:
            builder = llvm.JITLibraryBuilder().add_object_img(driver.entry_points(self.program, entries))
            for code in self.program.objects.values():
                builder.add_object_img(code)
            for name in entries:
                builder.export_symbol(name)
            library = builder.add_jit_library("halide").add_current_process().link(_linker(), f"model{next(_libraries)}")
        self._libraries.append(library)
        return [_ENTRY(library[name]) for name in entries]

    def memory(self) -> tuple[int, int]:
        """The addresses of the weights, and of the calling thread's own arena."""
        if not hasattr(self._local, "arena"):
            self._local.arena = _aligned(self.program.arena_bytes)
            self._local.addresses = self.weights.ctypes.data, self._local.arena.ctypes.data
        return self._local.addresses

    def __call__(self, images: np.ndarray) -> np.ndarray:
        """`images` must be contiguous float32 of the program's shape: the kernels check nothing."""
        results = np.empty((len(images), *self.program.output_shape), np.float32)
        source, sink, memory = images.ctypes.data, results.ctypes.data, self.memory()
        for image in range(len(images)):
            self._entry(source + image * (images.nbytes // len(images)), sink + image * results[0].nbytes, *memory)
        return results
