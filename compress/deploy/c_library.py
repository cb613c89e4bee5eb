"""The native runtime's code for one model, as a static library with a header and an example program."""

import math
import re
import shutil
import subprocess
from pathlib import Path

import jinja2

from compress.card import card_of, preprocess_of
from compress.errors import UserError
from compress.machine_code import runtime_object
from compress.runtimes.base import Job
from compress.runtimes.native import driver
from compress.runtimes.native.program import compile_program
from compress.tasks import centres
from compress.tasks.base import THRESHOLD
from compress.tasks.labels import class_names

NAME = "model"


def _literal(text: str) -> str:
    """Octal escapes for all but plain characters, so that no name can end its string or form a trigraph."""
    return '"' + re.sub(rb"[^\w .,+-]", lambda found: b"\\%03o" % found[0][0], text.encode()).decode() + '"'


def write_library(job: Job, precision: str, folder: Path) -> None:
    if not shutil.which("ar"):
        raise UserError("A static library is made with `ar`, which is not installed. Install binutils.")
    program = compile_program(job, precision)
    objects = {NAME: driver.standalone(program, f"{NAME}_run"), "halide": runtime_object(program.target.halide)}
    for name, code in (objects | program.objects).items():
        (job.folder / f"{name}.o").write_bytes(code)
    members = [f"{name}.o" for name in objects | program.objects]
    done = subprocess.run(
        ["ar", "rcs", folder / f"lib{NAME}.a", *members], cwd=job.folder, capture_output=True, text=True
    )
    if done.returncode:
        raise UserError(f"ar could not write the library: {done.stderr.strip()}")
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("compress.deploy"), trim_blocks=True, keep_trailing_newline=True
    )
    facts = {
        "program": program,
        "outputs": sum(map(math.prod, job.output_shapes)),
        "preprocess": preprocess_of(job.model),
        "detector": card_of(job.model).task == "detect",
        "classes": list(map(_literal, class_names(job.model))),
        "stride": centres.STRIDE,
        "threshold": THRESHOLD,
        "threads": job.threads,
    }
    for file in (f"{NAME}.h", "example.c"):
        (folder / file).write_text(templates.get_template(f"{file}.jinja").render(facts), encoding="utf-8")
