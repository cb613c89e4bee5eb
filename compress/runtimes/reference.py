"""What PyTorch computes on inputs that no exporter or tracer has seen, and whether something built computes the same.

Tracing records one run. Whatever it cannot see into becomes a constant, which is right for the example alone.
"""

import contextlib
import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from compress.graph.copying import copy_model
from compress.outputs import leaves, names
from compress.runtimes import Unsupported

Outputs = list[np.ndarray]
Run = Callable[[np.ndarray], Outputs]

TOLERANCE = 5e-4  # of an output's largest value. Most networks are within 1e-5, but some with attention reach 1e-4
APPROXIMATION = 1e-6  # libraries' sigmoid and tanh are off by up to this much, however small their result
TIES = 1e-3  # the share of a discrete output, such as an argmax, that may fall the other way
ROUNDING = 1e-6  # a relative change in the input that stands for summing in another order
INT8_ROUNDING = 1e-2
NOISE_MARGIN = 16  # how many times fp32's own noise a difference may be
PROBES = ((2.0, 1.0), (0.5, -0.5))  # the deviation and the mean of each, in deviations of the example


def _excess(got: np.ndarray, wanted: np.ndarray) -> float:
    """The difference, in units of what is tolerated. Nothing is asked where PyTorch itself has no finite value."""
    if got.shape != wanted.shape:
        return math.inf
    finite = np.isfinite(wanted)
    got, wanted = got[finite].astype(np.float64), wanted[finite].astype(np.float64)
    if not wanted.size:
        return 0.0
    differences = np.where(np.isfinite(got), np.abs(got - wanted), math.inf)
    tolerance = TOLERANCE * np.abs(wanted).max() + APPROXIMATION
    discrete = np.abs(wanted).max() < 2**16 and (wanted == wanted.round()).all()
    return float((differences > tolerance).mean() / TIES if discrete else differences.max() / tolerance)


def _jittered(images: np.ndarray, amount: float) -> np.ndarray:
    return images * (1 + amount * np.random.default_rng(0).standard_normal(images.shape, np.float32))


@torch.no_grad()
def outputs_of(model: nn.Module, images: np.ndarray) -> Outputs:
    return [leaf.detach().numpy() for leaf in leaves(model(torch.tensor(images)))]


class Reference:
    def __init__(self, model: nn.Module, example: Tensor, outputs: object, *, quantised: bool = False) -> None:
        """A model that is `quantised` already is rounded in other places by each runtime."""
        self.rounding = INT8_ROUNDING if quantised else ROUNDING
        self.model, self.example, self.names = model, example.numpy(), names(outputs)

    def _attempt(self, images: np.ndarray) -> Outputs | None:
        """None if the model refuses them: it may assert a range of values, or be written for one batch size."""
        with contextlib.suppress(AssertionError, IndexError, RuntimeError, ValueError):
            return outputs_of(self.model, images)
        return None

    @cached_property
    def probes(self) -> list[tuple[np.ndarray, Outputs]]:
        """Batches of the example's shape with other values, means and scales, and the model's outputs for each."""
        random, unit = np.random.default_rng(1), float(self.example.std()) or 1.0
        batches: list[np.ndarray] = [
            unit * (deviation * random.standard_normal(self.example.shape, np.float32) + mean)
            for deviation, mean in PROBES
        ]
        probes = [(images, wanted) for images in batches if (wanted := self._attempt(images))]
        if not probes:
            within = random.uniform(self.example.min(), self.example.max(), self.example.shape).astype(np.float32)
            probes = [(within, outputs_of(self.model, within))]
        return probes

    @cached_property
    def larger_batch(self) -> tuple[np.ndarray, Outputs] | None:
        """The first probe and one image of the last, if the model takes them together."""
        images = np.concatenate([self.probes[0][0], self.probes[-1][0][:1]])
        wanted = self._attempt(images)
        return (images, wanted) if wanted else None

    @cached_property
    def separable(self) -> bool:
        """Whether each output has a row for each image, which depends on that image alone."""
        size = len(self.example)
        if any(output.shape[:1] != (size,) for output in self.probes[0][1]):
            return False

        def in_two_batches(images: np.ndarray) -> Outputs:
            first, second = (outputs_of(self.model, batch) for batch in (images[:size], images[1:]))
            return [np.concatenate([head, tail[-1:]]) for head, tail in zip(first, second, strict=True)]

        try:
            return not self.larger_batch or not self.difference(in_two_batches, *self.larger_batch)
        except ValueError:  # the shapes depend on the images
            return False

    def _noise(self, images: np.ndarray, wanted: Outputs) -> list[float]:
        """How far each output moves through rounding alone, which in an ill-conditioned network is far."""
        others = [self._attempt(_jittered(images, self.rounding)) or wanted]
        with contextlib.suppress(Exception):  # not every model can run in float64
            others.append(outputs_of(copy_model(self.model).double(), images.astype(np.float64)))
        return [max(_excess(other[place], own) for other in others) for place, own in enumerate(wanted)]

    def _beyond_noise(self, run: Run, images: np.ndarray, wanted: Outputs) -> str | None:
        got = run(images.copy())
        if len(got) != len(wanted):
            return f"it has {len(got)} outputs where PyTorch has {len(wanted)}"
        excesses = list(map(_excess, got, wanted))
        if max(excesses) <= 1:
            return None
        for place, noise in enumerate(self._noise(images, wanted)):
            if excesses[place] > 1 + NOISE_MARGIN * noise:
                name, own, theirs = self.names[min(place, len(self.names) - 1)], got[place], wanted[place]
                if own.shape != theirs.shape:
                    return f"'{name}' has the shape {own.shape} where PyTorch's has {theirs.shape}"
                finite = np.isfinite(theirs)
                gap, largest = np.abs(own[finite] * 1.0 - theirs[finite]).max(), np.abs(theirs[finite] * 1.0).max()
                return f"'{name}' is off by {gap:.2g}, in values of up to {largest:.2g}"
        return None

    def difference(self, run: Run, images: np.ndarray, wanted: Outputs) -> str | None:
        """A fault shows on nearby images too. A value that happened to lie on a threshold does not."""
        found = self._beyond_noise(run, images, wanted)
        if not found:
            return None
        nearby = _jittered(images, 1e-3)
        again = self._attempt(nearby)
        return found if not again or self._beyond_noise(run, nearby, again) else None

    def check(self, run: Run, runtime: str) -> None:
        for images, wanted in self.probes:
            if not (found := self.difference(run, images, wanted)):
                continue
            if self.difference(run, self.example, outputs_of(self.model, self.example)):
                cause = (
                    "It differs on the example too, so an operator or an in-place write is computed otherwise there. "
                    "Use another runtime."
                )
            else:
                cause = (
                    "It matches on the example, so a step that tracing cannot follow has kept its value from there. "
                    "Look for a Python branch on a tensor, .item(), .data, NumPy or a TorchScript function, and write "
                    "that step with plain tensor operations."
                )
            raise Unsupported(f"The model built for {runtime} does not match PyTorch on a new input: {found}. {cause}")
