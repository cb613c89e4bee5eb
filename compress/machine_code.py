"""Object code for generated kernels, through a cache on disk. It needs Halide."""

import hashlib
import re
from functools import cache
from importlib.metadata import version
from pathlib import Path

import halide as hl
from llvmlite import binding as llvm

from compress.cache import cached
from compress.machine import instruction_sets

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()

# What the system must report, by NumPy's names, before code may use each of Halide's x86 features.
X86_FEATURES = {
    "sse41": "SSE41",
    "avx": "AVX",
    "f16c": "F16C",
    "fma": "FMA3",
    "avx2": "AVX2",
    "avx512": "AVX512_SKX",
    "avx512_skylake": "AVX512_SKX",
    "avx512_cannonlake": "AVX512_CNL",
    **dict.fromkeys(("avx512_zen4", "avx512_zen5", "avx512_sapphirerapids"), "AVX512_ICL"),
}


def host_target() -> hl.Target:
    """Halide goes by an AMD CPU's model number, but a virtual machine may switch off what that model has."""
    assumed = hl.get_host_target()
    parts, reported = assumed.to_string().split("-"), instruction_sets()
    usable = [part for part in parts if X86_FEATURES.get(part) in reported]
    if all(part in usable for part in parts if part in X86_FEATURES):
        return assumed
    return hl.Target("-".join([*parts[:3], *usable]))  # without the model's tuning, which would bring the rest back


@cache
def _generator_version(folder: Path) -> str:
    sources = b"".join(path.read_bytes() for path in [Path(__file__), *sorted(folder.rglob("*.py"))])
    return hashlib.sha256(sources).hexdigest() + version("halide")


def symbol_for(generator: str, *description: object) -> str:
    """A name that changes with the description, and with any source beside or below the file `generator`."""
    content = _generator_version(Path(generator).parent), description
    return "compress_" + hashlib.sha256(repr(content).encode()).hexdigest()[:24]


def assemble(assembly: str, cpu: str = "") -> bytes:
    """LLVM's assembly as object code. `cpu` replaces any that the functions name."""
    module = llvm.parse_assembly(
        re.sub(r'"(target-cpu|tune-cpu|target-features)"="[^"]*"', "", assembly) if cpu else assembly
    )
    options = {"opt": 3 if cpu else 0, "reloc": "pic", "codemodel": "small"}
    return llvm.Target.from_triple(module.triple).create_target_machine(cpu, **options).emit_object(module)


def runtime_object(target: str) -> bytes:
    """Halide's allocator and thread pool."""
    name = f"compress_runtime_{hashlib.sha256((version('halide') + target).encode()).hexdigest()[:24]}"
    return cached("kernels", name, lambda path: hl.compile_standalone_runtime(path, hl.Target(target)))
