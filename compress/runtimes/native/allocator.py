"""All of Halide's runtime that one thread needs. The whole of it takes as long to compile as a dozen kernels."""

from compress.machine_code import assemble
from compress.runtimes.native.targets import Target

# Kernels count on whole vectors being aligned, and may read a little past the end.
_SOURCE = """
declare i32 @posix_memalign(ptr, i64, i64)
declare void @free(ptr)

define ptr @halide_malloc(ptr %context, i64 %size) {
  %result = alloca ptr
  store ptr null, ptr %result
  %with.margin = add i64 %size, 128
  call i32 @posix_memalign(ptr %result, i64 128, i64 %with.margin)
  %memory = load ptr, ptr %result
  ret ptr %memory
}

define void @halide_free(ptr %context, ptr %memory) {
  call void @free(ptr %memory)
  ret void
}
"""


def allocator_object(target: Target) -> bytes:
    return assemble(f'target triple = "{target.llvm_triple}"{_SOURCE}')
