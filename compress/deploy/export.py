"""A model in a format that needs nothing of this package."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from compress import runtimes
from compress.card import card_of
from compress.errors import UserError, check_choice
from compress.files import check_free, staged
from compress.outputs import names
from compress.runtimes.base import Job
from compress.runtimes.onnx_export import METADATA, export_onnx


def _onnx(job: Job, precision: str, out: Path) -> None:
    with staged(out) as scratch:
        if precision == "fp32":
            export_onnx(job.model, job.example, names(job.outputs), scratch, any_batch=True)
        else:
            shutil.copyfile(runtimes.build(job, "onnxruntime", precision).path, scratch)


def _openvino(job: Job, precision: str, out: Path) -> None:
    """NAME.xml with NAME.bin beside it, or else a folder that holds model.xml and model.bin."""
    graph, weights = runtimes.files_of(runtimes.build(job, "openvino", precision))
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
        (scratch / "model.json").write_text(card_of(job.model).model_dump_json(include=METADATA), encoding="utf-8")


def _c(job: Job, precision: str, out: Path) -> None:
    runtimes.require_native()
    from compress.deploy.c_library import write_library

    with staged(out) as scratch:
        scratch.mkdir()
        write_library(replace(job, example=job.example[:1]), precision, scratch)


FORMATS: dict[str, Callable[[Job, str, Path], None]] = {"onnx": _onnx, "openvino": _openvino, "c": _c}


def export(job: Job, kind: str, precision: str, out: Path) -> None:
    check_choice("format", kind, FORMATS)
    runtimes.check_settings([], [precision], job.calibration is not None)
    if job.target != "host" and kind != "c":
        raise UserError(f"--target applies only to --format c. Drop it for {kind}.")
    check_free(out)
    FORMATS[kind](job, precision, out)
