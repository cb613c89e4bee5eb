"""Compiling a model for a runtime. A runtime is a module with `build(job, precision) -> Artefact`."""

import tempfile
from collections.abc import Iterable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from compress.engines import Artefact
from compress.errors import UserError, check_choice
from compress.methods import stack_batches
from compress.runtimes import eager
from compress.runtimes.base import Compiled, Job, Unsupported

RUNTIMES = {"native": "native.build", "onnxruntime": "ort", "openvino": "ov", "torch": "eager"}
PRECISIONS = ("fp32", "int8")


def has_native() -> bool:
    return find_spec("halide") is not None


def default_runtime() -> str:
    return "native" if has_native() else "onnxruntime"


def require_native() -> None:
    if not has_native():
        raise Unsupported("The native runtime needs Halide, which is not installed. Use onnxruntime or openvino.")


def check_settings(runtimes: Iterable[str], precisions: Iterable[str], calibrated: bool) -> None:
    for runtime in runtimes:
        check_choice("runtime", runtime, RUNTIMES)
    for precision in precisions:
        if check_choice("precision", precision, PRECISIONS) == "int8" and not calibrated:
            raise UserError("int8 needs training images to calibrate on. Pass --data (in Python, calibration=batches).")


def build(job: Job, runtime: str, precision: str) -> Artefact:
    check_settings([runtime], [precision], job.calibration is not None)
    if runtime == "native":
        require_native()
    return import_module(f"{__name__}.{RUNTIMES[runtime]}").build(job, precision)


def files_of(artefact: Artefact) -> list[Path]:
    """OpenVINO keeps its weights in a second file, and PyTorch's artefact is a folder."""
    path = Path(artefact.path)
    return sorted(path.iterdir()) if path.is_dir() else [path, *[path.with_suffix(".bin")] * (path.suffix == ".xml")]


def compile(
    model: nn.Module,
    example: Tensor,
    runtime: str | None = None,
    precision: str = "fp32",
    threads: int = 1,
    calibration: Iterable[Any] | None = None,
) -> Compiled:
    """A function from NCHW float32 images of `example`'s size to the model's own outputs, as NumPy arrays.

    The default runtime is native where Halide is installed, and otherwise ONNX Runtime. int8 needs `calibration`:
    batches of preprocessed training images.
    """
    runtime, shape = runtime or default_runtime(), tuple(example.shape)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        job = Job(model, example, Path(folder), threads, stack_batches(calibration, example))
        if runtime == "torch":  # a module of the user's own has no folder to be rebuilt from
            eager.check_precision(precision)
            return Compiled(runtime, shape, eager.engine(job.model, shape, threads), job.outputs)
        return Compiled(runtime, shape, build(job, runtime, precision).load(), job.outputs)
