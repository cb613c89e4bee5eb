"""A compiled model on disk, and what opening it gives. Only NumPy is needed here, so a pack ships it."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import NamedTuple

import numpy as np


class Engine(NamedTuple):
    """`run` takes contiguous float32 of the artefact's shape, checks nothing, and returns each output in order."""

    run: Callable[[np.ndarray], list[np.ndarray]]
    precision: str  # read back from what was loaded
    prepare: Callable[[np.ndarray], Callable[[], object]] | None = None  # for a runtime with a layout of its own

    def timed_call(self, images: np.ndarray) -> Callable[[], object]:
        """A run on these images, from and to the layout and type in which the runtime's own users hold them."""
        return self.prepare(images) if self.prepare else partial(self.run, images)


class Agreement(NamedTuple):
    """How well an int8 model keeps the answers of the fp32 model."""

    images: int  # held apart from the calibration; 0 if there was only one, which then served for both
    top1: float | None  # the percentage of them that keep their label, if the output is logits
    sqnr_db: float  # the signal-to-quantisation-noise ratio of the worst output
    float_layers: tuple[str, ...] = ()  # those left in float to get there

    def __str__(self) -> str:
        images = f"{self.images} images held apart" if self.images else "the one calibration image"
        labels = "" if self.top1 is None else f"{self.top1:.0f}% keep fp32's label, "
        count = len(self.float_layers)
        return f"on {images}, {labels}SQNR {self.sqnr_db:.1f} dB, {count} layer{'s' * (count != 1)} left in float"


class Artefact(NamedTuple):
    """A compiled model on disk, described in values that JSON can carry to another process."""

    engine: str  # the module whose `load(artefact)` returns an Engine
    path: str
    shape: tuple[int, ...]  # of a batch of inputs
    threads: int
    agreement: Agreement | None = None  # for int8
    cache: str | None = None  # a folder in which loading it may keep work for the next time

    def load(self) -> Engine:
        return import_module(self.engine).load(self)
