"""Building a model for any runtime. What is handed out has been compared with PyTorch."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from compress.console import library_logs_silenced, say
from compress.data.batches import stack_batches
from compress.errors import UserError, first_line, ran_out_of_memory
from compress.runtimes import RUNTIMES, Unsupported, check_settings, default_runtime, int8, require
from compress.runtimes.artefact import Artefact
from compress.runtimes.base import Compiled, Job
from compress.runtimes.onnx_source import is_quantised


@contextlib.contextmanager
def failures_refused(runtime: str) -> Iterator[None]:
    """Exporters and compilers fail in many ways of their own, and none should stop the other runtimes."""
    try:
        yield
    except (Unsupported, OSError):
        raise
    except UserError as error:
        raise Unsupported(str(error)) from error
    except Exception as error:
        if ran_out_of_memory(error):  # which has a message of its own
            raise
        raise Unsupported(f"{runtime} cannot take this model: {first_line(error)}. Use another runtime.") from error


def _module(job: Job, runtime: str, precision: str) -> ModuleType:
    check_settings([runtime], [precision], job.calibration is not None)
    require(runtime, precision)
    return import_module(f"compress.runtimes.{RUNTIMES[runtime].module}")


def begin(job: Job, runtime: str, background: Executor) -> None:
    """Let a runtime start on any slow part of its build that needs no attention. `build` reports what goes wrong."""
    with contextlib.suppress(Exception):
        if hasattr(module := _module(job, runtime, "fp32"), "begin"):
            module.begin(job, background)


def draft(job: Job, runtime: str, precision: str) -> Artefact:
    """Only for timing candidates: nothing is checked, and int8 leaves no layer in float."""
    module = _module(job, runtime, precision)
    with failures_refused(runtime), library_logs_silenced():
        return module.build(job) if precision == "fp32" else module.Quantiser(job).build(frozenset())[0]


def _checked(job: Job, runtime: str, precision: str, module: ModuleType) -> Artefact:
    if precision == "fp32" or is_quantised(job.model):
        artefact = module.build(job)
        job.reference.check(artefact.load().run, runtime)
        return artefact
    artefact = int8.quantise(job, module.Quantiser, check_fp32=lambda: build(job, runtime, "fp32"))
    if job.keep_answers:
        say(f"int8 on {runtime}: {artefact.agreement}.")
    return artefact


def _for_another_cpu(job: Job, runtime: str, precision: str, module: ModuleType) -> Artefact:
    """Code that cannot run here is checked as the same lowering, with the same layers in float, built for this CPU."""
    twin = build(job.changed(target="host"), runtime, precision)
    if not twin.agreement:
        return module.build(job)
    calibrating, _ = int8.split(job)
    artefact, _ = module.Quantiser(calibrating).build(frozenset(twin.agreement.float_layers))
    return artefact._replace(agreement=twin.agreement)


def build(job: Job, runtime: str, precision: str) -> Artefact:
    """An artefact that gives PyTorch's outputs, or in int8 keeps its answers. Otherwise it raises Unsupported."""
    module, key = _module(job, runtime, precision), (runtime, precision, job.target)
    if key not in job.artefacts:
        foreign = hasattr(module, "runs_here") and not module.runs_here(job.target)
        with failures_refused(runtime):
            job.artefacts[key] = (_for_another_cpu if foreign else _checked)(job, runtime, precision, module)
    return job.artefacts[key]


def compile(
    model: nn.Module,
    example: Tensor,
    runtime: str | None = None,
    precision: str = "fp32",
    threads: int = 1,
    calibration: Iterable[Any] | None = None,
) -> Compiled:
    """A function from NCHW float32 images of `example`'s size to the model's own outputs, as NumPy arrays.

    The default runtime is native where it runs, and otherwise ONNX Runtime. int8 needs `calibration`: batches of
    preprocessed training images.
    """
    runtime = runtime or default_runtime()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        job = Job(model, example, Path(folder), threads, stack_batches(calibration, example))
        if runtime == "torch":  # it is the reference, and needs no file in this process
            engine = _module(job, runtime, precision).engine(job.model, tuple(example.shape), threads)
            return Compiled(runtime, tuple(example.shape), engine, job.outputs, job.reference.separable)
        return job.compiled(runtime, build(job, runtime, precision))
