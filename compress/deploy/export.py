"""A model in a format that needs nothing of this package."""

import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from compress import runtimes
from compress.card import card_of, example_for
from compress.console import say
from compress.errors import UserError, check_choice
from compress.files import check_free, staged
from compress.methods import stack_batches
from compress.models.onnx_metadata import CARD_FIELDS
from compress.runtimes.artefact import Agreement, Artefact
from compress.runtimes.base import Job, Unsupported
from compress.runtimes.building import failures_refused
from compress.runtimes.onnx_source import write_onnx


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


def _onnx(job: Job, artefact: Artefact, out: Path) -> None:
    path = None if artefact.agreement else _for_any_batch(job)
    if not path:
        say(f"This file takes batches of exactly {len(job.example)}.")
    with staged(out) as scratch:
        shutil.copyfile(path or artefact.path, scratch)


def _openvino(job: Job, artefact: Artefact, out: Path) -> None:
    """NAME.xml with NAME.bin beside it, or else a folder that holds model.xml and model.bin."""
    graph, weights = runtimes.files_of(artefact)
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


def _c(job: Job, artefact: Artefact, out: Path) -> None:
    from compress.deploy.c_library import write_library

    with staged(out) as scratch:
        scratch.mkdir()
        write_library(job, artefact, scratch)


class Format(NamedTuple):
    runtime: str  # builds it, and runs it for the comparison with PyTorch
    write: Callable[[Job, Artefact, Path], None]


FORMATS = {"onnx": Format("onnxruntime", _onnx), "openvino": Format("openvino", _openvino), "c": Format("native", _c)}


def export(
    model: nn.Module,
    out: str | Path,
    example: Tensor | None = None,
    *,
    format: str = "onnx",
    precision: str = "fp32",
    calibration: Iterable[Any] | None = None,
    target: str = "host",
    threads: int = 1,
) -> Agreement | None:
    """Write `model` to `out`, once what is written has matched PyTorch. For int8, return how well it agrees with fp32.

    `example` is a batch of inputs, by default one of the size on the model's record. int8 needs `calibration`: batches
    of preprocessed training images. `target` and `threads` are for the format "c".
    """
    runtime, write = FORMATS[check_choice("format", format, FORMATS)]
    runtimes.check_settings([], [precision], calibration is not None)
    if target != "host" and format != "c":
        raise UserError(f"--target applies only to --format c. Drop it for {format}.")
    check_free(Path(out))
    example = example_for(model) if example is None else example
    if format == "c":
        example = example[:1]  # the library takes one image at a time
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        images = stack_batches(calibration, example) if precision == "int8" else None
        job = Job(model, example, Path(folder), threads, images, target, portable=True)
        artefact = runtimes.build(job, runtime, precision)
        write(job, artefact, Path(out))
    return artefact.agreement
