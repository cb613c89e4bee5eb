"""A model in a format that needs nothing of this package."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from compress import runtimes
from compress.card import Card, card_of, default_preprocess, example_for, set_card
from compress.console import say
from compress.data.batches import stack_batches
from compress.deploy import graph_files
from compress.deploy.description import require_preprocessing
from compress.deploy.graph_decoding import decoder_job
from compress.deploy.opening import remember_as_own
from compress.errors import UserError, check_choice
from compress.files import check_free, staged, validate
from compress.models.channels import Values
from compress.models.classes import check_class_names, with_task
from compress.runtimes.artefact import Agreement, Artefact
from compress.runtimes.base import Job
from compress.store.own_input import input_of


class Format(NamedTuple):
    runtime: str  # builds it, and runs it for the comparison with PyTorch
    suffix: str = ""  # if it is one file
    write_graph: Callable[[Job, Artefact, Job | None, Path], None] | None = None  # None for native code


FORMATS = {
    "onnx": Format("onnxruntime", ".onnx", graph_files.write_onnx_file),
    "openvino": Format("openvino", "", graph_files.write_openvino),
    "litert": Format("litert", ".tflite", graph_files.write_litert),
    "c": Format("native"),
    "python": Format("native"),
}


def _write_native(job: Job, artefacts: Sequence[Artefact], format: str, name: str, out: Path) -> None:
    from compress.deploy import c_library, python_package
    from compress.runtimes.native.build import program_of

    programs = [program_of(job, artefact) for artefact in artefacts]
    with staged(out) as scratch:
        scratch.mkdir()
        if format == "python":
            python_package.write_package(job, programs, scratch)
        else:
            (program,) = programs
            c_library.write_sources(job, program, scratch, name)
            c_library.write_static(job, program, scratch, name)
            c_library.write_facts(job, {f"lib{name}.so": program}, scratch, name)
            if shutil.which(compiler := c_library.compiler_for(program.target)[0]):
                c_library.write_shared(program.target, scratch, name)
            else:
                say(f"There is only the static library, since a shared one is linked with `{compiler}`.")
        remember_as_own(scratch)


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


def _complete_card(job: Job, class_names: Sequence[str] | None, mean: Values | None, std: Values | None) -> None:
    """An export states its preprocessing, which for a module of the user's own only they know."""
    card = card_of(job.model)
    if mean is not None or std is not None:
        card = card.model_copy(update={"preprocess": input_of(job.model, job.example, mean, std)})
    elif card.source is None and (own := card.preprocess) and own == default_preprocess(own.size, own.channels):
        say(f"The export assumes the mean {own.mean} and std {own.std}. If the model has others, pass mean= and std=.")
    if class_names is not None:
        card = validate(Card, dict(card) | {"class_names": class_names}, "The model to export")
        check_class_names(job.model, card, "The model to export")
    set_card(job.model, card if card.source else with_task(card, job.model))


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
    decode: bool = False,
    class_names: Sequence[str] | None = None,
    mean: Values | None = None,
    std: Values | None = None,
) -> Agreement | None:
    """Write `model` to `out`, once what is written has matched PyTorch. For int8, return how well it agrees with fp32.

    `example` is a batch of inputs, by default one of the size on the model's record. int8 needs `calibration`: batches
    of preprocessed training images. `target` and `threads` are for the formats "c" and "python", and `name` for "c".
    `decode` gives a detector's graph its boxes as a second output. `class_names`, `mean` and `std` are as in `save`.
    """
    if not isinstance(out, str | os.PathLike):
        raise UserError("export takes the path before the example: compress.export(model, path, example).")
    runtime, _, write_graph = FORMATS[check_choice("format", format, FORMATS)]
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
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        images = stack_batches(calibration, example) if precision == "int8" else None
        job = Job(model, example, Path(folder), threads, images, portable=True)
        _complete_card(job, class_names, mean, std)
        if format == "python":
            require_preprocessing(job.model)
        decoder = decoder_job(job) if decode else None
        artefacts = [runtimes.build(job.changed(target=each), runtime, precision) for each in targets or ["host"]]
        if write_graph:
            write_graph(job, artefacts[0], decoder, Path(out))
        else:
            _write_native(job, artefacts, format, name, Path(out))
    return artefacts[0].agreement
