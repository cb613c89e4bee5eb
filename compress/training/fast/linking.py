"""Halide pipelines as functions of tensors, which run on PyTorch's own threads.

With a pool each, Halide's and PyTorch's threads would spin on the cores that the other needs.
"""

import ctypes
import math
from collections.abc import Callable, Sequence
from ctypes import c_int32, c_uint64, c_void_p
from functools import cache, lru_cache, wraps
from typing import Any

import halide as hl
import torch
from llvmlite import binding as llvm
from torch import Tensor

from compress.cache import cached
from compress.jit import link_objects
from compress.machine_code import assemble, host_target, runtime_object, symbol_for

TARGET = host_target()
Definition = tuple[Sequence[Any], Sequence[hl.Func]]  # a pipeline's arguments and outputs

# Halide's parallel loop in terms of torch_parallel_for, which is part of PyTorch's stable C interface.
_PARALLEL = """
declare i32 @torch_parallel_for(i64, i64, i64, ptr, ptr)

define internal void @run(i64 %begin, i64 %end, ptr %job) {
entry:
  %parts = load {ptr, ptr}, ptr %job
  %task = extractvalue {ptr, ptr} %parts, 0
  %closure = extractvalue {ptr, ptr} %parts, 1
  br label %loop
loop:
  %index = phi i64 [%begin, %entry], [%next, %loop]
  %short = trunc i64 %index to i32
  call i32 %task(ptr null, i32 %short, ptr %closure)
  %next = add i64 %index, 1
  %more = icmp slt i64 %next, %end
  br i1 %more, label %loop, label %done
done:
  ret void
}

define i32 @halide_do_par_for(ptr %context, ptr %task, i32 %first, i32 %count, ptr %closure) {
  %job = alloca {ptr, ptr}
  %half = insertvalue {ptr, ptr} poison, ptr %task, 0
  %parts = insertvalue {ptr, ptr} %half, ptr %closure, 1
  store {ptr, ptr} %parts, ptr %job
  %last = add i32 %first, %count
  %begin = sext i32 %first to i64
  %end = sext i32 %last to i64
  %status = call i32 @torch_parallel_for(i64 %begin, i64 %end, i64 1, ptr @run, ptr %job)
  ret i32 %status
}
"""
_FLOAT32 = 2 | 32 << 8 | 1 << 16  # halide_type_t: code, bits and lanes


class _Buffer(ctypes.Structure):
    """halide_buffer_t"""

    _fields_ = (
        ("device", c_uint64),
        ("device_interface", c_void_p),
        ("host", c_void_p),
        ("flags", c_uint64),
        ("type", c_int32),
        ("dimensions", c_int32),
        ("dim", ctypes.POINTER(c_int32)),
        ("padding", c_void_p),
    )


@lru_cache(4096)
def _dimensions(shape: torch.Size) -> ctypes.Array[c_int32]:
    """The min, extent, stride and flags of each axis, the innermost first."""
    axes = [(0, shape[axis], math.prod(shape[axis + 1 :]), 0) for axis in reversed(range(len(shape)))]
    return (c_int32 * (4 * len(axes)))(*(number for axis in axes for number in axis))


def _argument(value: Tensor | float) -> object:
    if not isinstance(value, Tensor):
        return ctypes.c_float(value)
    assert value.dtype is torch.float32 and value.is_cpu and value.is_contiguous()
    return ctypes.byref(_Buffer(0, None, value.data_ptr(), 0, _FLOAT32, value.ndim, _dimensions(value.shape)))


def kernel(define: Callable[..., Definition]) -> Callable[..., Callable[..., None]]:
    """`decorated(*settings)(*inputs, *outputs)`. Each choice of settings is compiled once, and kept on disk."""

    @cache
    @wraps(define)
    def load(*settings: object) -> Callable[..., None]:
        name = symbol_for(__file__, define.__module__, define.__name__, settings, TARGET.to_string())

        def emit(path: str) -> None:
            arguments, outputs = define(*settings)
            target = hl.Target(f"{TARGET.to_string()}-no_runtime-no_bounds_query-large_buffers")
            hl.Pipeline(list(outputs)).compile_to_object(path, list(arguments), name, target)

        objects = cached("kernels", name, emit), assemble(f'target triple = "{llvm.get_process_triple()}"{_PARALLEL}')
        address = ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, c_void_p).value or 0
        library = link_objects(runtime_object(TARGET.to_string()), objects, [name], torch_parallel_for=address)
        function = ctypes.CFUNCTYPE(c_int32)(library[name])
        function.library = library  # type: ignore[attr-defined]  # the code is unloaded with it

        def run(*values: Tensor | float) -> None:
            if status := function(*map(_argument, values)):
                raise RuntimeError(f"The {define.__name__} kernel failed with status {status}.")

        return run

    return load


def empty_maps(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, memory_format=torch.channels_last)


def pixels(maps: Tensor) -> Tensor:
    """N × H × W × C. It shares the memory of a channels-last tensor, so a kernel can write through it."""
    return maps.permute(0, 2, 3, 1).contiguous()
