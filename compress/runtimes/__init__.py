"""The runtimes that a model can be compiled for.

A runtime is a module with `build(job) -> Artefact` for fp32, `load(artefact) -> Engine`, and a `Quantiser` (int8.py).
It may also have `begin(job, background)`, for work that can go on while other runtimes build.
A pack ships this package, so this file and each `load` need only NumPy and the runtime's own library.
"""

import sys
from collections.abc import Iterable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from compress.errors import UserError, check_choice
from compress.runtimes.artefact import Artefact

if TYPE_CHECKING:
    from compress.runtimes.building import begin as begin
    from compress.runtimes.building import build as build
    from compress.runtimes.building import compile as compile
    from compress.runtimes.building import draft as draft

PRECISIONS = ("fp32", "int8")


class Unsupported(UserError):
    """A runtime cannot run this model, or not at this precision. A study notes why, and measures the others."""


class Runtime(NamedTuple):
    module: str  # in this package
    library: str  # the import name of what it needs
    precisions: tuple[str, ...] = PRECISIONS
    default: bool = True  # timed without being asked for, where it is installed
    packed: bool = True  # a pack can time it
    sidecars: tuple[str, ...] = ()  # the suffixes of an artefact's other files
    not_on: tuple[str, ...] = ()  # values of sys.platform
    builders: tuple[str, ...] = ()  # the import names of what building needs besides, and a pack does not
    extra: str | None = None  # of this package, which installs them
    last_python: tuple[int, int] | None = None  # that they can be installed on

    def obstacle(self) -> str | None:
        """Why it cannot be used on this machine."""
        if sys.platform in self.not_on:
            return f"does not run on {sys.platform}"
        missing = next((name for name in (self.library, *self.builders) if not find_spec(name)), None)
        remedy = f" (in a clone, pip install '.[{self.extra}]')" if self.extra else ""
        if self.last_python and sys.version_info[:2] > self.last_python:
            remedy = f" (it installs on Python {'.'.join(map(str, self.last_python))} at the latest)"
        return missing and f"needs {missing}, which is not installed{remedy}"


RUNTIMES = {
    # Its code is linked by llvmlite's JITLink, which refuses to start on Windows.
    "native": Runtime("native.build", "halide", not_on=("win32",), last_python=(3, 13)),
    "onnxruntime": Runtime("ort", "onnxruntime"),
    "openvino": Runtime("ov", "openvino", sidecars=(".bin",)),
    "litert": Runtime(
        "litert", "ai_edge_litert", builders=("litert_torch", "ai_edge_quantizer"), extra="litert", last_python=(3, 13)
    ),
    "torch": Runtime("eager", "torch", ("fp32",), default=False, packed=False),
}


def default_peers() -> tuple[str, ...]:
    """The runtimes that are timed when none is named."""
    return tuple(name for name, runtime in RUNTIMES.items() if runtime.default and not runtime.obstacle())


def default_runtime() -> str:
    return default_peers()[0]


def has_native() -> bool:
    return not RUNTIMES["native"].obstacle()


def require(runtime: str, precision: str = "fp32") -> None:
    record = RUNTIMES[runtime]
    others = " or ".join(name for name in default_peers() if name != runtime)
    if obstacle := record.obstacle():
        raise Unsupported(f"The {runtime} runtime {obstacle}. Use {others}.")
    if precision not in record.precisions:
        raise Unsupported(
            f"The {runtime} runtime has only {', '.join(record.precisions)}. For {precision}, use {others}."
        )


def require_native() -> None:
    require("native")


def check_settings(runtimes: Iterable[str], precisions: Iterable[str], calibrated: bool) -> None:
    for runtime in runtimes:
        check_choice("runtime", runtime, RUNTIMES)
    for precision in precisions:
        if check_choice("precision", precision, PRECISIONS) == "int8" and not calibrated:
            raise UserError("int8 needs training images to calibrate on. Pass --data (in Python, calibration=batches).")


def files_of(artefact: Artefact) -> list[Path]:
    path = Path(artefact.path)
    makers = (runtime for runtime in RUNTIMES.values() if artefact.engine == f"{__name__}.{runtime.module}")
    return [path, *(path.with_suffix(suffix) for runtime in makers for suffix in runtime.sidecars)]


def __getattr__(name: str) -> Any:
    """Building needs PyTorch, which is imported on first use."""
    if name not in ("begin", "build", "compile", "draft"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.building"), name)
