"""The CPUs that kernels are compiled for."""

from dataclasses import dataclass

import halide as hl
from llvmlite import binding as llvm

from compress.errors import check_choice
from compress.machine import instruction_sets
from compress.machine_code import host_target

CACHE_LINE = 64
LINE_FLOATS = CACHE_LINE // 4
LATENCY = 4  # cycles before a sum can take the next multiply-add
PORTS = 2  # multiply-adds that start in a cycle

_AVX2 = "sse41-avx-avx2-f16c-fma"
_AVX512 = f"{_AVX2}-avx512-avx512_skylake"
TARGETS = {
    "host": "host",
    "x86-64-avx2": f"x86-64-linux-{_AVX2}",
    "x86-64-avx512": f"x86-64-linux-{_AVX512}",
    "x86-64-avx512-vnni": f"x86-64-linux-{_AVX512}",
    "arm64": "arm-64-linux",
    "arm64-dotprod": "arm-64-linux-arm_dot_prod",
    "android-arm64": "arm-64-android",
    "android-arm64-dotprod": "arm-64-android-arm_dot_prod",
}

# What a CPU needs to run each Linux target's code, by NumPy's names. The best of each architecture comes first.
NEEDS = {
    "x86-64-avx512-vnni": ("AVX512_CLX",),
    "x86-64-avx512": ("AVX512_SKX",),
    "x86-64-avx2": ("AVX2", "FMA3", "F16C"),
    "arm64-dotprod": ("ASIMDDP",),
    "arm64": ("ASIMD",),
}
INTEGER_ONLY = ("x86-64-avx512-vnni", "arm64-dotprod")  # they add nothing for fp32


@dataclass(frozen=True)
class Target:
    name: str
    halide: str
    lanes: int  # floats in a vector
    registers: int
    # The integer multiply-add: how many neighbouring channels it sums in each lane, and the types that it takes.
    # Other than on AVX2, a CPU without a dot product holds 8-bit values in 16 bits, where nothing can saturate.
    dot: int
    activations: str
    weights: str
    cpu: str | None = None  # LLVM's name for a CPU with VNNI, where Halide has no target for it

    @property
    def architecture(self) -> str:
        return self.halide.partition("-")[0]

    @property
    def machine(self) -> str:
        """The architecture, as compilers and `platform.machine()` name it on Linux."""
        return "x86_64" if self.architecture == "x86" else "aarch64"

    @property
    def system(self) -> str:
        return self.halide.split("-")[2]

    @property
    def triple(self) -> str:
        """What the names of its cross-compilers start with."""
        return f"{self.machine}-linux-{'android' if self.system == 'android' else 'gnu'}"

    @property
    def llvm_triple(self) -> str:
        return llvm.get_process_triple() if self.name == "host" else self.triple.replace("-", "-unknown-", 1)

    @property
    def multiplies_by_lane(self) -> bool:
        """Arm multiplies a vector by one lane of another, so inputs are loaded a vector at a time, not broadcast."""
        return self.architecture == "arm"

    @property
    def pairs_bytes(self) -> bool:
        """AVX2 takes runs of four bytes as VNNI does, but sums them in 16 bits first. See `operators/byte_pairs.py`."""
        return self.dot == 4 and self.registers == 16

    @property
    def skips_zeros(self) -> bool:
        """Where `operators/sparse.py` has been seen to pay."""
        return self.lanes == 8 and "avx2" in self.halide.split("-")

    @property
    def weight_cycles(self) -> int:
        """For a vector of weights to come from the second-level cache, where that has been seen to limit a loop."""
        return 2 if self.registers == 16 else 0

    @property
    def offset(self) -> int:
        """What is taken from a level between 0 and 255 to store it."""
        return 128 if self.activations == "int8" else 0

    def padded(self, channels: int) -> int:
        """Whole vectors. A large prime number of them gets one more, or only slow tiles of one would divide it."""
        vectors, widest = -(-channels // self.lanes), 7 if self.registers > 16 else 5
        return self.lanes * (vectors + (vectors > 1 and all(vectors % tile for tile in range(2, widest + 1))))


def resolve(name: str) -> Target:
    target = host_target() if check_choice("target", name, TARGETS) == "host" else hl.Target(TARGETS[name])
    features = set(target.to_string().split("-"))
    lanes, cpu = target.natural_vector_size(hl.Float(32)), None
    if "x86" not in features:
        integers = (4, "int8", "int8") if "arm_dot_prod" in features else (1, "int16", "int16")
    elif features & {"avx512_zen4", "avx512_zen5", "avx512_sapphirerapids"}:
        integers = (4, "uint8", "int8")
    elif name == "x86-64-avx512-vnni" or (name == "host" and "AVX512_CLX" in instruction_sets()):
        integers, cpu = (4, "uint8", "int8"), "cascadelake"
    elif "avx2" in features and lanes == 8:
        integers = (4, "uint8", "int8")
    else:
        integers = (2, "int16", "int16")
    return Target(name, target.to_string(), lanes, 16 if "x86" in features and lanes < 16 else 32, *integers, cpu)
