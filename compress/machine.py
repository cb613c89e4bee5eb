"""What a result says about the machine. It holds no user name, host name or path."""

import contextlib
import os
import platform
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from numpy._core._multiarray_umath import __cpu_features__ as FEATURES  # what numpy.show_runtime() prints

LIBRARIES = ("pointwise-compress", "numpy", "torch", "halide", "onnxruntime", "openvino", "nncf", "ai-edge-litert")


def instruction_sets() -> list[str]:
    return [name for name, present in FEATURES.items() if present]


def _cpu() -> str:
    if sys.platform == "darwin":
        return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    if sys.platform != "linux":
        return platform.processor()
    fields = dict(re.findall(r"^(.+?)\s*:[ \t]*(.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    if "cpu family" in fields:  # a virtual machine's brand name may not tell one generation from another
        return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"
    return fields.get("Model") or f"{platform.machine()} (part {fields.get('CPU part', 'unknown')})"


def _caches() -> dict[str, str]:
    caches = {}
    for index in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")):
        with contextlib.suppress(OSError):  # boards often list a cache without its size
            level, kind, size = ((index / name).read_text().strip() for name in ("level", "type", "size"))
            caches[f"L{level}{'' if kind == 'Unified' else kind[0].lower()}"] = size
    return caches


def describe(label: str | None = None) -> dict[str, Any]:
    libraries = {"python": platform.python_version()}
    for name in LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            libraries[name] = metadata.version(name)
    return {
        "label": label,
        "cpu": _cpu(),
        "architecture": platform.machine(),
        "cores": os.cpu_count() or 1,
        "instruction_sets": instruction_sets(),
        "caches": _caches(),
        "os": f"{platform.system()} {platform.release().partition('-')[0]}",  # a custom kernel's suffix can name a host
        "libraries": libraries,
    }
