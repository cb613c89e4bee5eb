"""Opening a compiled model and running it. Each engine needs only NumPy and its own library, so a pack ships them.

An engine is a module with `load(artefact) -> Engine`.
"""

from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

import numpy as np


class Engine(NamedTuple):
    """`run` takes contiguous float32 of the artefact's shape, checks nothing, and returns each output in order."""

    run: Callable[[np.ndarray], list[np.ndarray]]
    precision: str  # read back from what was loaded


class Artefact(NamedTuple):
    """A compiled model on disk, described in values that JSON can carry to another process."""

    engine: str  # the module that loads it
    path: str
    shape: tuple[int, ...]  # of a batch of inputs
    threads: int

    def load(self) -> Engine:
        return import_module(self.engine).load(self)
