"""The native runtime's code for one model, as a static library with a header and an example program.

A model's card may come from a stranger. Its text reaches the templates only through `_literal`, and its numbers
through `_float` or `int`.
"""

import math
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

import jinja2

from compress import outputs
from compress.card import Preprocess, card_of
from compress.data.resizing import scaled_size
from compress.errors import UserError
from compress.machine_code import runtime_object
from compress.runtimes.artefact import Artefact
from compress.runtimes.base import Job
from compress.runtimes.native import driver
from compress.runtimes.native.build import program_of
from compress.runtimes.native.executable import output_bounds
from compress.runtimes.native.program import Program
from compress.tasks import centres
from compress.tasks.base import THRESHOLD
from compress.tasks.labels import class_names

NAME = "model"
BOX_CHANNELS = 4


def _literal(text: object) -> str:
    """Octal escapes for all but plain characters, so that no text can end its string or comment, or form a trigraph."""
    escaped = re.sub(rb"[^\w .,+-]", lambda found: b"\\%03o" % found[0][0], str(text).encode(errors="replace"))
    return f'"{escaped.decode()}"'


def _float(number: float) -> str:
    if not math.isfinite(number):
        raise UserError(f"The model's mean and deviation must be finite, and one of them is {number}.")
    return f"{float(number)!r}f"


def _preprocessing(preprocess: Preprocess) -> dict[str, Any]:
    height, width = scaled_size(preprocess)
    return {
        "fit": preprocess.fit,
        "stretch": preprocess.stretch,
        "interpolation": _literal(preprocess.interpolation),
        "resized": f"{width} x {height}",
        "mean": list(map(_float, preprocess.mean)),
        "std": list(map(_float, preprocess.std)),
    }


def _head(job: Job) -> tuple[str | None, list[str]]:
    """ "classify" or "detect" with the class names, if the output has that task's layout."""
    card, (shape, *others) = card_of(job.model), job.output_shapes
    if card.task == "detect" and not others and len(shape) == 3:
        count = shape[0] - BOX_CHANNELS
    elif card.task == "classify" and not others and len(shape) == 1:
        count = max(2, shape[0]) if card.class_names else shape[0]  # one logit tells two classes apart
    else:
        return None, list(card.class_names or ())
    names = list(card.class_names or (class_names(job.model) if card.source and card.preprocess else ()))
    return card.task, names if len(names) in (count, shape[0]) else list(map(str, range(count)))


def _archive(job: Job, program: Program, path: Path) -> None:
    if not shutil.which("ar"):
        raise UserError("A static library is made with `ar`, which is not installed. Install binutils.")
    objects = {NAME: driver.standalone(program, f"{NAME}_run"), "halide": runtime_object(program.target.halide)}
    members = {f"{name}.o": code for name, code in (objects | program.objects).items()}
    for member, code in members.items():
        (job.folder / member).write_bytes(code)
    done = subprocess.run(["ar", "rcs", path, *members], cwd=job.folder, capture_output=True, text=True)
    if done.returncode:
        raise UserError(f"ar could not write the library: {done.stderr.strip()}")


def write_library(job: Job, artefact: Artefact, folder: Path) -> None:
    """`artefact` is the job's native build."""
    program, preprocess = program_of(job, artefact), card_of(job.model).preprocess
    _archive(job, program, folder / f"lib{NAME}.a")
    (task, classes), bounds = _head(job), output_bounds(job.output_shapes)
    facts = {
        "program": program,
        "threads": job.threads,
        "outputs": [
            {"name": _literal(name), "offset": offset, "size": math.prod(shape), "shape": shape or (1,)}
            for name, offset, shape in zip(outputs.names(job.outputs), bounds[:-1], job.output_shapes, strict=True)
        ],
        "output_size": bounds[-1],
        "preprocess": preprocess and _preprocessing(preprocess),
        "task": task,
        "classes": list(map(_literal, classes)),
        "stride": centres.STRIDE,
        "threshold": _float(THRESHOLD),
    }
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("compress.deploy"), trim_blocks=True, keep_trailing_newline=True
    )
    for file in (f"{NAME}.h", "example.c"):
        (folder / file).write_text(templates.get_template(f"{file}.jinja").render(facts), encoding="utf-8")
