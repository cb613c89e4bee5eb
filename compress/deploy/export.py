"""A model in a format that needs nothing of this package."""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from compress import runtimes
from compress.card import card_of, example_for
from compress.console import say
from compress.deploy.description import require_preprocessing
from compress.errors import UserError, check_choice
from compress.files import check_free, staged, write_bytes
from compress.methods import stack_batches
from compress.models.onnx_metadata import CARD_FIELDS
from compress.runtimes.artefact import Agreement, Artefact
from compress.runtimes.base import Job, Unsupported
from compress.runtimes.building import failures_refused
from compress.runtimes.onnx_source import write_onnx


class Request(NamedTuple):
    out: Path
    precision: str
    targets: Sequence[str]
    name: str


def _for_any_batch(job: Job) -> Path | None:
    """An ONNX file with an open batch size, if it matches PyTorch at another size than it was traced at."""
    if not job.reference.larger_batch:
        return None
    try:
        with failures_refused("onnxruntime"):
            path = write_onnx(job, any_batch=True)
            run = runtimes.build(job, "onnxruntime", "fp32")._replace(path=str(path)).load().run
            job.reference.check(run, "onnxruntime")
            return None if job.reference.difference(run, *job.reference.larger_batch) else path
    except Unsupported:
        return None


def _onnx(job: Job, artefact: Artefact, request: Request) -> None:
    path = None if artefact.agreement else _for_any_batch(job)
    if not path:
        say(f"This file takes batches of exactly {len(job.example)}.")
    with staged(request.out) as scratch:
        shutil.copyfile(path or artefact.path, scratch)


def _openvino(job: Job, artefact: Artefact, request: Request) -> None:
    """NAME.xml with NAME.bin beside it, or else a folder that holds model.xml and model.bin."""
    out, (graph, weights) = request.out, runtimes.files_of(artefact)
    if out.suffix.lower() == ".xml":
        check_free(out.with_suffix(".bin"))
        with staged(out) as first, staged(out.with_suffix(".bin")) as second:
            shutil.copyfile(graph, first)
            shutil.copyfile(weights, second)
        return
    with staged(out) as scratch:
        scratch.mkdir()
        for file in (graph, weights):
            shutil.copyfile(file, scratch / f"model{file.suffix}")
        (scratch / "model.json").write_text(card_of(job.model).model_dump_json(include=CARD_FIELDS), encoding="utf-8")


def _litert(job: Job, artefact: Artefact, request: Request) -> None:
    from compress.runtimes.tflite_source import described

    write_bytes(request.out, described(job, artefact))
    say(f"This file takes batches of exactly {len(job.example)}, channels-last.")


def _c(job: Job, artefact: Artefact, request: Request) -> None:
    from compress.deploy import c_library
    from compress.runtimes.native.build import program_of

    program = program_of(job, artefact)
    with staged(request.out) as scratch:
        scratch.mkdir()
        c_library.write_sources(job, program, scratch, request.name)
        c_library.write_static(job, program, scratch, request.name)
        if shutil.which(compiler := c_library.compiler_for(program.target)[0]):
            c_library.write_shared(program.target, scratch, request.name)
        else:
            say(f"There is only the static library, since a shared one is linked with `{compiler}`.")


def _python(job: Job, artefact: Artefact, request: Request) -> None:
    from compress.deploy.python_package import write_package
    from compress.runtimes.native.build import program_of

    programs = {
        target: program_of(job, runtimes.build(job.changed(target=target), "native", request.precision))
        for target in request.targets
    }
    with staged(request.out) as scratch:
        scratch.mkdir()
        write_package(job, programs, scratch)


class Format(NamedTuple):
    runtime: str  # builds it, and runs it for the comparison with PyTorch
    write: Callable[[Job, Artefact, Request], None]
    suffix: str = ""  # if it is one file


FORMATS = {
    "onnx": Format("onnxruntime", _onnx, ".onnx"),
    "openvino": Format("openvino", _openvino),
    "litert": Format("litert", _litert, ".tflite"),
    "c": Format("native", _c),
    "python": Format("native", _python),
}


def _native_targets(format: str, chosen: Sequence[str], precision: str, name: str) -> Sequence[str]:
    """Whatever would stop the export is refused here, before any compiling."""
    from compress.deploy import c_library, python_package
    from compress.runtimes.native.targets import TARGETS

    for target in chosen:
        check_choice("target", target, TARGETS)
    c_library.check_name(name)
    c_library.check_archiver()
    if format == "python":
        return python_package.targets_for(chosen, precision)
    if len(chosen) > 1:
        raise UserError("A C library is for one --target. Export it once for each.")
    return chosen or ["host"]


def export(
    model: nn.Module,
    out: str | Path,
    example: Tensor | None = None,
    *,
    format: str = "onnx",
    precision: str = "fp32",
    calibration: Iterable[Any] | None = None,
    target: str | Sequence[str] = (),
    threads: int = 1,
    name: str = "model",
) -> Agreement | None:
    """Write `model` to `out`, once what is written has matched PyTorch. For int8, return how well it agrees with fp32.

    `example` is a batch of inputs, by default one of the size on the model's record. int8 needs `calibration`: batches
    of preprocessed training images. `target` and `threads` are for the formats "c" and "python", and `name` for "c".
    """
    runtime, write, _ = FORMATS[check_choice("format", format, FORMATS)]
    runtimes.check_settings([], [precision], calibration is not None)
    runtimes.require(runtime)
    targets = [target] if isinstance(target, str) else target
    if runtime != "native" and set(targets) - {"host"}:
        raise UserError(f"--target applies only to --format c and python. Drop it for {format}.")
    if format != "c" and name != "model":
        raise UserError(f"--name applies only to --format c. Drop it for {format}.")
    check_free(Path(out))
    example = example_for(model) if example is None else example
    if runtime == "native":
        targets, example = _native_targets(format, targets, precision, name), example[:1]  # one image at a time
    request = Request(Path(out), precision, targets or ["host"], name)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        images = stack_batches(calibration, example) if precision == "int8" else None
        job = Job(model, example, Path(folder), threads, images, request.targets[0], portable=True)
        if format == "python":
            require_preprocessing(job.model)
        artefact = runtimes.build(job, runtime, precision)
        write(job, artefact, request)
    return artefact.agreement
