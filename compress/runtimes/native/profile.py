"""The time of each kernel inside a whole run, and the most that this core can do."""

import time
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from compress import runtimes
from compress.runtimes.base import Job
from compress.runtimes.native import llvm_linker
from compress.runtimes.native.build import bundle, program_of
from compress.runtimes.native.executable import Function
from compress.store.results import Layer

RUNS = 100
PEAK_TRIES = 12  # a shared machine can be slow for seconds on end


def profile(job: Job, precision: str, seconds: float = 1.0) -> list[Layer]:
    """Kernels run in their real order, so each finds the caches as it would."""
    program = program_of(job, runtimes.build(job, "native", precision))
    entries = {f"step{number}": [step] for number, step in enumerate(program.steps)}
    executable = llvm_linker.link(bundle(program, entries), list(entries))
    calls = [Function(executable.library[name]) for name in entries]  # type: ignore[index]
    image, output = job.example[:1].numpy(), np.empty(executable.output_size, np.float32)
    addresses = image.ctypes.data, output.ctypes.data, *executable.memory()
    marks, deadline = list[list[float]](), time.perf_counter() + seconds
    while len(marks) < 5 or (len(marks) < RUNS and time.perf_counter() < deadline):
        marks.append([time.perf_counter(), *(call(*addresses) or time.perf_counter() for call in calls)])
    medians = np.median(np.diff(marks), axis=0) * 1000
    return [
        Layer(layers=step.layers, operators=step.operators, macs=step.macs, ms=round(ms, 4))
        for step, ms in zip(program.steps, medians.tolist(), strict=True)
    ]


def peak_macs_per_ms(job: Job, precision: str) -> float:
    """The best rate of large pointwise convolutions whose operands stay in cache."""
    with torch.random.fork_rng(devices=[]):
        probe = nn.Sequential(*(nn.Conv2d(*widths, 1) for widths in ((1, 384), (384, 384), (384, 768), (768, 192))))
        images = torch.randn(1, 1, 12, 14)
    probing = replace(job, model=probe, example=images, calibration=images, keep_answers=False)
    layers = [layer for _ in range(PEAK_TRIES) for layer in profile(probing, precision)]
    return max(layer.macs / layer.ms for layer in layers if layer.macs)
