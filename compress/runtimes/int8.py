"""int8 that keeps the answers, in the same way on every runtime.

Some of the calibration images are held apart. If the int8 model's outputs for them are too far from PyTorch's, the
layers are ranked once by the noise that each causes alone, and the noisiest are left in float.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from compress.console import library_logs_silenced, progress
from compress.outputs import leaves
from compress.runtimes.artefact import Agreement, Artefact
from compress.runtimes.base import Job
from compress.runtimes.reference import Outputs, Run, outputs_of

# Top-1 agreement moves in steps of three points on 32 images, and most outputs have no labels, so the SQNR decides.
# Trained MobileNetV2s reach 18 to 25 dB with every layer in int8. From 16 dB, MobileNetV3 kept 96% of its labels.
LEAST_SQNR_DB = 16.0
AIM_DB = LEAST_SQNR_DB + 1  # when choosing layers, since the forecast of their effect is rough
HELD_APART = 4  # one image in this many,
MOST_HELD, MOST_HELD_VALUES = 64, 1 << 25  # within these limits on their number and on that of their outputs
RANKING_IMAGES, RANKING_PIXELS = 48, 1 << 20  # likewise, for the images that each layer is tried on
CAUTIOUS_REBUILDS = 3  # after which each one leaves twice as many layers in float


class Quantiser(Protocol):
    """A runtime's int8 for one job, calibrated on all of that job's images."""

    has_remedy: bool  # whether `careful` changes anything

    def build(self, float_layers: frozenset[str], careful: bool = False) -> tuple[Artefact, Sequence[str]]:
        """With the layers that really stay in float. `careful` asks for the library's own way to less noise."""

    def trials(self, artefact: Artefact) -> Iterator[tuple[str, Run]]:
        """Each layer's name, with the fp32 model in which that layer alone is rounded as it is in `artefact`."""


def _noise(got: np.ndarray, wanted: np.ndarray) -> float:
    """The power of the error over that of the signal.

    Each channel of a map is held to its own variance, so that boxes in pixels cannot hide scores between 0 and 1.
    """
    if got.shape != wanted.shape:
        return 1.0
    finite = np.isfinite(wanted)
    wanted = np.where(finite, wanted, 0).astype(np.float64)
    error = np.nan_to_num(np.where(finite, got, 0) - wanted, nan=1e30, posinf=1e30, neginf=1e30)
    if not wanted.size:
        return 0.0
    is_map = wanted.ndim > 2 and math.prod(wanted.shape[2:]) > 1
    axes = (0, *range(2, wanted.ndim)) if is_map else None
    power = np.square(wanted).mean(axes)
    # A channel that hardly varies is held to its size instead, and one that is all zeros to the size of the others.
    signal = np.maximum(wanted.var(axes), 1e-2 * power) + 1e-8 * power.mean() + 1e-30
    return float(np.mean(np.square(error).mean(axes) / signal))


def _decibels(noise: float) -> float:
    return -10 * math.log10(max(noise, 1e-14))


class _Judge:
    """Some images, and PyTorch's outputs for them."""

    def __init__(self, job: Job, images: Tensor) -> None:
        self.batches, self.count = job.batches(images), len(images)
        self.wanted = self.outputs(partial(outputs_of, job.model))

    def outputs(self, run: Run) -> Outputs:
        joined = []
        for parts in zip(*map(run, self.batches), strict=True):
            alike = parts[0].ndim > 0 and len({part.shape[1:] for part in parts}) == 1
            joined.append(np.concatenate(parts if alike else [part.ravel() for part in parts]))
        return joined

    def noise(self, got: Outputs) -> float:
        return max(map(_noise, got, self.wanted))

    def top1(self, got: Outputs) -> float | None:
        """For a model whose only output is a row of scores for each image."""
        logits = self.wanted[0]
        if len(got) > 1 or got[0].shape != logits.shape or logits.ndim != 2 or logits.shape[1] < 2:
            return None
        same = got[0].argmax(axis=1) == logits.argmax(axis=1)
        return float(100 * same[: self.count].mean())


class _Attempt(NamedTuple):
    artefact: Artefact
    noise: float

    @property
    def good(self) -> bool:
        return _decibels(self.noise) >= LEAST_SQNR_DB


def split(job: Job) -> tuple[Job, Tensor]:
    """The job with the images to calibrate on, and those held apart: spread evenly, in case they are sorted."""
    images = job.calibration
    assert images is not None
    if len(images) == 1:
        return job, images[:0]
    values = max(1, sum(leaf.size for leaf in leaves(job.outputs)) // len(job.example))
    count = max(1, min(len(images) // HELD_APART, MOST_HELD, MOST_HELD_VALUES // values))
    held = np.zeros(len(images), bool)
    held[np.arange(1, count + 1) * len(images) // count - 1] = True
    return job.changed(calibration=images[~held]), images[held]


def _sensitivities(job: Job, quantiser: Quantiser, artefact: Artefact) -> dict[str, float]:
    """The noise that each layer causes alone, greatest first. The images held apart have no say in it."""
    assert job.calibration is not None
    count = max(1, min(RANKING_IMAGES, RANKING_PIXELS // math.prod(job.example.shape[2:])))
    judge = _Judge(job, job.calibration[:: math.ceil(len(job.calibration) / count)])
    trials = progress(quantiser.trials(artefact), "Finding the layers that int8 harms")
    noises = {layer: judge.noise(judge.outputs(run)) for layer, run in trials}
    return dict(sorted(noises.items(), key=lambda pair: -pair[1]))


def _next_count(sensitivities: list[float], count: int, noise: float) -> int:
    """How many layers to leave in float, given the noise with `count` of them.

    Layers' noises add up, so the sum over those still in int8 must shrink by the factor that the measured noise must.
    """
    remaining = np.cumsum(sensitivities[::-1])[::-1]
    allowed = remaining[count] * 10 ** (-AIM_DB / 10) / noise
    return max(count + 1, int((remaining > allowed).sum()))


def quantise(job: Job, make: Callable[[Job], Quantiser], check_fp32: Callable[[], object]) -> Artefact:
    """`check_fp32` compares the fp32 build with PyTorch, which tells a fault in the build from the noise of int8."""
    calibrating, held = split(job)
    assert calibrating.calibration is not None
    judge = _Judge(job, held if len(held) else calibrating.calibration)

    def attempt(chosen: Sequence[str], careful: bool) -> _Attempt:
        with library_logs_silenced():
            artefact, float_layers = quantiser.build(frozenset(chosen), careful)
        got = judge.outputs(artefact.load().run)
        noise = judge.noise(got)
        agreement = Agreement(len(held), judge.top1(got), round(_decibels(noise), 1), tuple(float_layers))
        return _Attempt(artefact._replace(agreement=agreement), noise)

    with library_logs_silenced():
        quantiser = make(calibrating)
    latest = attempt([], careful=False)
    if latest.good and len(held):
        return latest.artefact
    check_fp32()
    if latest.good or not job.keep_answers:
        return latest.artefact

    remedied = attempt([], careful=True) if quantiser.has_remedy else latest
    careful = remedied.noise < latest.noise
    latest = remedied if careful else latest
    if latest.good:
        return latest.artefact

    sensitivities = _sensitivities(calibrating, quantiser, latest.artefact)
    ranked, count = list(sensitivities), 0
    for rebuild in itertools.count():
        if rebuild >= CAUTIOUS_REBUILDS:
            count *= 2
        elif count < len(ranked):
            # A near miss must not take many small steps, nor noise that the trials missed float every layer at once.
            least, most = count + math.ceil(count * rebuild / 8), 2 * count + 2 if rebuild else len(ranked) - 1
            count = min(most, max(least, _next_count(list(sensitivities.values()), count, latest.noise)))
        latest = attempt(ranked[:count], careful)
        if latest.good or count >= len(ranked):
            break
    return latest.artefact
