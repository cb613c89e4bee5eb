"""A compiled program as an artefact."""

from compress.engines import Artefact, native_llvm
from compress.engines.native import ENTRY, Bundle
from compress.machine_code import runtime_object
from compress.runtimes.base import Job
from compress.runtimes.native import driver
from compress.runtimes.native.program import Program, Step, compile_program


def output_shapes(program: Program) -> list[tuple[int, ...]]:
    return getattr(program, "output_shapes", None) or [program.output_shape]


def bundle(program: Program, extra: dict[str, list[Step]] | None = None) -> Bundle:
    """`extra` names further entry points, each of which runs some of the steps."""
    entries = driver.entry_points(program, {ENTRY: program.steps, **(extra or {})})
    facts = {
        "output_shapes": output_shapes(program),
        "arena_bytes": program.arena_bytes,
        "precision": program.precision,
    }
    return Bundle(
        [entries, *program.objects.values()], runtime_object(program.target.halide), bytes(program.weights), facts
    )


def build(job: Job, precision: str) -> Artefact:
    path = job.folder / f"{precision}-{job.target}.npz"
    bundle(compile_program(job, precision)).write(path)
    return job.artefact(native_llvm.__name__, path)
