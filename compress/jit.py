"""Object code, linked in this process by LLVM, so that no C toolchain is needed."""

import ctypes
import itertools
import os
import threading
from collections.abc import Sequence
from functools import cache

from llvmlite import binding as llvm

_numbers = itertools.count()
_linking = threading.Lock()


@cache
def _linker(runtime: bytes, process: int) -> llvm.LLJIT:
    """One for each process, since the runtime's threads do not survive a fork."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    linker = llvm.create_lljit_compiler(use_jit_link=True)
    builder = llvm.JITLibraryBuilder().add_object_img(runtime).add_current_process().export_symbol("halide_malloc")
    # Never unloaded: its worker threads outlive the interpreter.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((linker, builder.link(linker, "halide"))))
    return linker


def link_objects(
    runtime: bytes, objects: Sequence[bytes], exports: Sequence[str], **imports: int
) -> llvm.ResourceTracker:
    """A library that gives the address of each of `exports` by its name."""
    builder = llvm.JITLibraryBuilder().add_jit_library("halide").add_current_process()
    for code in objects:
        builder.add_object_img(code)
    for name in exports:
        builder.export_symbol(name)
    for name, address in imports.items():
        builder.import_symbol(name, address)
    with _linking:
        return builder.link(_linker(runtime, os.getpid()), f"model{next(_numbers)}")
