"""The bits that an exported library tests before it runs, for each feature that its code was compiled with."""

from typing import Any

from compress.runtimes.native.targets import Target

# CPUID's bits by (leaf, subleaf, register), from Intel's manual. A feature of Halide's brings in a whole CPU's.
_BASIC, _EXTENDED, _MORE, _NEWEST = (1, 0, "ecx"), (7, 0, "ebx"), (7, 0, "ecx"), (7, 1, "eax")
_Bits = dict[tuple[int, int, str], tuple[int, ...]]
_VNNI: _Bits = {_MORE: (11,)}
_ICE_LAKE: _Bits = {_EXTENDED: (21,), _MORE: (1, 6, 8, 11, 12, 14)}  # IFMA; VBMI, VBMI2, GFNI, VNNI, BITALG, VPOPCNTDQ
_CPUID: dict[str, _Bits] = {
    "sse41": {_BASIC: (19,)},
    "avx": {_BASIC: (27, 28)},  # with OSXSAVE
    "f16c": {_BASIC: (29,)},
    "fma": {_BASIC: (12,)},
    "avx2": {_BASIC: (22,), _EXTENDED: (3, 5, 8)},  # with MOVBE, BMI1 and BMI2
    "avxvnni": {_NEWEST: (4,)},
    "avx512": {_EXTENDED: (16, 28)},  # F and CD
    "avx512_skylake": {_EXTENDED: (17, 30, 31)},  # DQ, BW and VL
    "avx512_cannonlake": {_EXTENDED: (21,), _MORE: (1,)},
    "avx512_zen4": _ICE_LAKE | {_NEWEST: (5,)},  # with BF16
    "avx512_zen5": _ICE_LAKE | {_NEWEST: (4, 5)},
    "avx512_sapphirerapids": _ICE_LAKE | {_NEWEST: (4, 5)},
}
_SAVED_REGISTERS = {"avx512": 0xE6, "avx": 0x06}  # XCR0, the widest first
_HWCAP_ASIMDDP = 1 << 20


def cpu_needs(target: Target) -> dict[str, Any]:
    features = target.halide.split("-")
    if target.architecture != "x86":
        is_linux = target.system in ("linux", "android")
        return {"hardware_capabilities": _HWCAP_ASIMDDP if is_linux and "arm_dot_prod" in features else 0}
    masks: dict[tuple[int, int], dict[str, int]] = {}
    for needs in [_CPUID[feature] for feature in features if feature in _CPUID] + [_VNNI] * bool(target.cpu):
        for (leaf, subleaf, register), bits in needs.items():
            registers = masks.setdefault((leaf, subleaf), {"eax": 0, "ebx": 0, "ecx": 0})
            registers[register] |= sum(1 << bit for bit in bits)
    return {
        "cpuid": [(*leaf, *registers.values()) for leaf, registers in sorted(masks.items())],
        "saved_registers": next((bits for feature, bits in _SAVED_REGISTERS.items() if feature in features), 0),
    }
