"""A compiled program as an artefact."""

import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from compress.errors import check_choice
from compress.machine import instruction_sets
from compress.machine_code import runtime_object
from compress.outputs import leaves
from compress.runtimes.artefact import Artefact
from compress.runtimes.base import Job
from compress.runtimes.native import driver, llvm_linker
from compress.runtimes.native.allocator import allocator_object
from compress.runtimes.native.executable import ENTRY, Bundle
from compress.runtimes.native.program import KernelCall, Program, compile_program
from compress.runtimes.native.quantisation import Grid
from compress.runtimes.native.targets import NEEDS, TARGETS
from compress.runtimes.reference import Outputs, Run, outputs_of


def runs_here(target: str) -> bool:
    if check_choice("target", target, TARGETS) == "host":
        return True
    return sys.platform == "linux" and target in NEEDS and set(NEEDS[target]) <= set(instruction_sets())


def bundle(program: Program, extra: dict[str, list[KernelCall]] | None = None) -> Bundle:
    """`extra` names further entry points, each of which runs some of the steps."""
    entries = driver.entry_points(program, {ENTRY: program.steps, **(extra or {})})
    facts = {
        "output_shapes": program.output_shapes,
        "arena_bytes": program.arena_bytes,
        "precision": program.precision,
    }
    runtime = runtime_object(program.target.halide) if program.threaded else allocator_object(program.target)
    return Bundle([entries, *program.objects.values()], runtime, bytes(program.weights), facts)


def _written(job: Job, program: Program) -> Artefact:
    path, code = job.new_path(".npz"), bundle(program)
    code.facts["unbatched"] = [
        place for place, leaf in enumerate(leaves(job.outputs)) if leaf.shape[:1] != (len(job.example),)
    ]
    code.write(path)
    artefact = job.artefact(llvm_linker.__name__, path)
    job.products[artefact.path] = program
    return artefact


def program_of(job: Job, artefact: Artefact) -> Program:
    return job.products[artefact.path]


def build(job: Job) -> Artefact:
    return _written(job, compile_program(job, "fp32"))


def _rounded_input(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """To the steps that native would take for these images."""
    x = inputs[0] if inputs else None
    if not isinstance(x, Tensor) or x.ndim < 2:  # a module that calls conv2d itself may take anything
        return inputs
    axis = -1 if isinstance(layer, nn.Linear) else 1
    channels_last = x.movedim(axis, -1)
    low, high = channels_last.flatten(end_dim=-2).aminmax(dim=0)
    step = torch.from_numpy(Grid.covering(low.clamp(max=0).numpy(), high.clamp(min=0).numpy()).step).to(x)
    rounded = torch.round(channels_last / step) * step
    return rounded.movedim(-1, axis).contiguous(), *inputs[1:]


class Quantiser:
    has_remedy = False  # its grids are by channel already

    def __init__(self, job: Job) -> None:
        self.job = job

    def build(self, float_layers: frozenset[str], careful: bool = False) -> tuple[Artefact, Sequence[str]]:
        program = compile_program(self.job, "int8", float_layers)
        return _written(self.job, program), sorted(float_layers)

    def trials(self, artefact: Artefact) -> Iterator[tuple[str, Run]]:
        def run(layer: nn.Module, images: np.ndarray) -> Outputs:
            with layer.register_forward_pre_hook(_rounded_input):
                return outputs_of(self.job.model, images)

        for name in program_of(self.job, artefact).int8_layers:
            yield name, partial(run, self.job.model.get_submodule(name))
