"""An importable package: the C library for each target, with this package's own predictor beside it."""

import platform
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from compress.deploy import c_library
from compress.errors import UserError
from compress.runtimes.base import Job
from compress.runtimes.native.program import Program
from compress.runtimes.native.targets import INTEGER_ONLY, NEEDS, resolve

CARRIED = (  # they import only NumPy, Pillow and each other
    "errors.py",
    *(f"data/{name}.py" for name in ("bands", "decoding", "resizing", "stretching")),
    "tasks/answers.py",
    "deploy/predictor.py",
    "deploy/shared_library.py",
)


def targets_for(chosen: Sequence[str], precision: str) -> list[str]:
    """Best first. By default, all of this machine's architecture that make a difference at this precision."""
    if not chosen and sys.platform == "linux":
        own = [name for name in NEEDS if resolve(name).machine == platform.machine()]
        chosen = [name for name in own if precision == "int8" or name not in INTEGER_ONLY]
    for name in chosen or ["host"]:
        target = resolve(name)
        if target.system == "android":
            raise UserError(f"A Python package is for Linux. For {name}, use --format c.")
        if not shutil.which(compiler := c_library.compiler_for(target)[0]):
            raise UserError(f"A package for {name} is linked with `{compiler}`, which is not installed. Install it.")
    return [name for name in ("host", *NEEDS) if name in (chosen or ["host"])]


def write_package(job: Job, programs: Sequence[Program], folder: Path) -> None:
    source, by_file = Path(__file__).parents[1], {f"{program.target.name}.so": program for program in programs}
    for file, program in by_file.items():
        scratch = job.new_path("").parent
        c_library.write_sources(job, program, scratch, c_library.NAME)
        c_library.write_static(job, program, scratch, c_library.NAME)
        shutil.move(c_library.write_shared(program.target, scratch, c_library.NAME), folder / file)
    c_library.write_facts(job, by_file, folder, c_library.NAME)
    shutil.copyfile(source / "deploy/templates/package.py.jinja", folder / "__init__.py")
    for file in CARRIED:
        copy = folder / "_runtime" / file
        copy.parent.mkdir(parents=True, exist_ok=True)
        (copy.parent / "__init__.py").touch()
        shutil.copyfile(source / file, copy)
