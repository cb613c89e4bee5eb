"""The native runtime's code for one model, as a static and a shared library with a header and an example program.

A model's card may come from a stranger. Its text reaches the templates only through `_literal` or as one of the card's
own enumerations, and its numbers through `_float` or `int`.
"""

import json
import math
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from compress.card import Preprocess
from compress.data import decoding, resizing
from compress.deploy import frame_kernels
from compress.deploy.cpu_check import cpu_needs
from compress.deploy.description import describe, record
from compress.deploy.shared_library import FACTS
from compress.errors import UserError
from compress.files import validate
from compress.machine_code import runtime_object
from compress.runtimes.base import Job
from compress.runtimes.native import driver
from compress.runtimes.native.executable import output_bounds
from compress.runtimes.native.program import Program
from compress.runtimes.native.targets import Target
from compress.tasks import answers

NAME = "model"
# A header of one of these names would hide the system's, and the last two would clash in the linker or in CMake.
TAKEN = ("math", "stddef", "stdint", "stdio", "stdlib", "string", "strings", "features", "time", "halide", "example")


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z]\w{0,63}", name, re.ASCII) or name.lower() in TAKEN:
        raise UserError(f"'{name}' cannot name a C library. Use letters, digits and _ in a name that C does not have.")


def _literal(text: object) -> str:
    """Octal escapes for all but plain characters, so that no text can end its string or comment, or form a trigraph."""
    escaped = re.sub(rb"[^\w .,+-]", lambda found: b"\\%03o" % found[0][0], str(text).encode(errors="replace"))
    return f'"{escaped.decode()}"'


def _float(number: float) -> str:
    return f"{np.float32(number)!s}f"


def _pillow_reorders_passes() -> bool:
    """Whether the Pillow that training uses would resize a tall image along its columns first."""
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 16), np.uint8))
    return image.resize((12, 12)) != image.resize((12, 64)).resize((12, 12))


def _preprocessing(preprocess: Preprocess, target: Target) -> dict[str, Any]:
    is_bordered = preprocess.fit == "border"
    return {
        "preprocess": preprocess,
        "takes_colours": preprocess.channels in decoding.MODES,
        "most_pixels": decoding.MAX_PIXELS,
        "scaled": resizing.scaled_size(preprocess),
        "canvas": resizing.canvas_size(preprocess),
        "corner": resizing.input_corner(preprocess),
        "elongation": resizing.MAX_ELONGATION,
        "reorders_passes": _pillow_reorders_passes(),
        "padding": [min(max(round(255 * mean), 0), 255) * is_bordered for mean in preprocess.mean],
        "mean": list(map(_float, np.array(preprocess.mean, np.float32) * 255)),
        "deviation": list(map(_float, np.array(preprocess.std, np.float32) * 255)),
        "kernels": {name: kernel.symbol for name, kernel in frame_kernels.frame_kernels(target).items()},
        "block": frame_kernels.BLOCK,
        "strip": frame_kernels.STRIP,
        "weight_bits": frame_kernels.WEIGHT_BITS,
    }


def _libraries(target: Target) -> list[str]:
    return ["-llog" if target.system == "android" else "-lpthread", "-ldl", "-lm"]


def _templates(name: str) -> jinja2.Environment:
    """They are written for the default name, which is replaced before any of the card's text is in them."""

    def source(file: str) -> str:
        text = files(__package__).joinpath("templates", file).read_text(encoding="utf-8")
        return re.sub(r"model(?=_|\.(h|a|so)\b)|(MODEL)(?=_)", lambda found: name.upper() if found[2] else name, text)

    return jinja2.Environment(loader=jinja2.FunctionLoader(source), trim_blocks=True, keep_trailing_newline=True)


def write_sources(job: Job, program: Program, folder: Path, name: str) -> None:
    described, bounds = describe(job), output_bounds(job.output_shapes)
    facts = described | cpu_needs(program.target)
    if described["preprocess"]:
        facts |= _preprocessing(validate(Preprocess, described["preprocess"], "The preprocessing"), program.target)
    facts |= {
        "name": name,
        "program": program,
        "threads": job.threads,
        "libraries": _libraries(program.target),
        "outputs": [
            {"name": _literal(output), "offset": offset, "size": math.prod(shape), "shape": shape or (1,)}
            for (output, shape), offset in zip(described["outputs"].items(), bounds[:-1], strict=True)
        ],
        "output_size": bounds[-1],
        "classes": list(map(_literal, described["class_names"])),
        "stride": answers.STRIDE,
        "threshold": _float(answers.THRESHOLD),
    }
    templates = _templates(name)
    for template, file in {
        "model.h": f"{name}.h",
        "example.c": "example.c",
        "CMakeLists.txt": "CMakeLists.txt",
    }.items():
        (folder / file).write_text(templates.get_template(f"{template}.jinja").render(facts), encoding="utf-8")


def _run(command: list[str], folder: Path, source: str = "") -> None:
    done = subprocess.run(command, cwd=folder, input=source, capture_output=True, text=True)
    if done.returncode:
        raise UserError(f"{command[0]} could not write the library: {done.stderr.strip()}")


def check_archiver() -> None:
    if not shutil.which("ar"):
        raise UserError("A static library is made with `ar`, which is not installed. Install binutils.")


def write_static(job: Job, program: Program, folder: Path, name: str) -> None:
    """Kernels are named by their content and Halide's own symbols are weak, so several libraries link together."""
    # For the plainest CPU: its destructors run even where the model may not, and another model may end up using it.
    runtime = runtime_object("-".join(program.target.halide.split("-")[:3]))
    objects = {"network": driver.standalone(program, f"{name}_run"), "halide": runtime}
    objects |= program.objects | dict(frame_kernels.frame_kernels(program.target).values())
    scratch = job.new_path("").parent
    for member, code in objects.items():
        (scratch / f"{member}.o").write_bytes(code)
    _run(["ar", "rcs", str(folder.resolve() / f"lib{name}.a"), *(f"{member}.o" for member in objects)], scratch)


def compiler_for(target: Target) -> list[str]:
    """The command that would link a shared library. It may not be installed."""
    if target.name == "host" or (target.system, target.machine) == (sys.platform, platform.machine()):
        return shlex.split(os.environ.get("CC") or "cc")
    return [f"{target.triple}21-clang" if target.system == "android" else f"{target.triple}-gcc"]


def write_shared(target: Target, folder: Path, name: str) -> Path:
    """From the header and the static library in `folder`. It holds the header's functions too."""
    source = (
        f'#define {name.upper()}_API\n#include "{name}.h"\nvoid (*const {name}_entry)() = (void (*)()){name}_run;\n'
    )
    options = ["-O3", "-ffp-contract=off", "-fPIC", "-shared", "-o", f"lib{name}.so"]
    # Its calls stay inside it, although another model's library may have the same names.
    options += [] if target.system == "osx" else ["-Wl,-Bsymbolic", "-Wl,-z,noexecstack"]
    inputs = ["-x", "c", "-", "-x", "none", f"lib{name}.a", *_libraries(target)]
    _run([*compiler_for(target), *options, *inputs], folder, source)
    return folder / f"lib{name}.so"


def write_facts(job: Job, programs: Mapping[str, Program], folder: Path, name: str) -> None:
    """What `shared_library.load` reads. `programs` are by the file of each one's shared library, best first."""
    builds = {}
    for file, program in programs.items():
        target = program.target
        runs_on = [sys.platform, platform.machine()] if target.name == "host" else [target.system, target.machine]
        builds[target.name] = {"file": file, "platform": runs_on, "precision": program.precision}
    (folder / FACTS).write_text(json.dumps(record(job) | {"name": name, "builds": builds}, indent=1), encoding="utf-8")
