"""The native runtime's compiled models: object code and weights in an .npz, and the calls into that code."""

import ctypes
import itertools
import json
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

ALIGNMENT = 64
ENTRY = "network"
Function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)  # of the input, the output, the weights and the arena


def aligned(size: int) -> np.ndarray:
    memory = np.zeros(size + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size]


def _address(array: np.ndarray) -> int:
    """In half the time of `array.ctypes.data`, which a small model would notice."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array.data)) if array.flags.writeable else array.ctypes.data


def output_bounds(shapes: Iterable[Sequence[int]]) -> list[int]:
    """An image's outputs lie one after another in one buffer of floats. Where each starts, and where the last ends."""
    return [0, *itertools.accumulate(map(math.prod, shapes))]


class Bundle(NamedTuple):
    objects: list[bytes]  # the driver and the kernels
    runtime: bytes  # the allocator and, for several threads, Halide's pool
    weights: bytes
    facts: dict[str, Any]  # output_shapes (of one image), arena_bytes and precision

    def write(self, path: Path) -> None:
        parts = [json.dumps(self.facts).encode(), self.weights, self.runtime, *self.objects]
        np.savez(path, *(np.frombuffer(part, np.uint8) for part in parts))

    @classmethod
    def read(cls, path: str) -> "Bundle":
        with np.load(path) as file:
            facts, weights, runtime, *objects = (part.tobytes() for part in file.values())
        return cls(objects, runtime, weights, json.loads(facts))


class Executable:
    """Each calling thread has its own arena. `library` holds the linked code, which is unloaded with it."""

    def __init__(self, bundle: Bundle, library: object, entry: Callable[..., None]) -> None:
        self.library, self.entry, self.facts = library, entry, bundle.facts
        self.weights = aligned(len(bundle.weights))
        self.weights[:] = np.frombuffer(bundle.weights, np.uint8)
        self._local = threading.local()
        shapes = self.facts["output_shapes"]
        bounds = output_bounds(shapes)
        self.output_size = bounds[-1]
        self._outputs = [
            (slice(*span), tuple(shape)) for span, shape in zip(itertools.pairwise(bounds), shapes, strict=True)
        ]

    def memory(self) -> tuple[int, int]:
        """The addresses of the weights and of this thread's arena."""
        if not hasattr(self._local, "arena"):
            self._local.arena = aligned(self.facts["arena_bytes"])
            self._local.addresses = self.weights.ctypes.data, self._local.arena.ctypes.data
        return self._local.addresses

    def __call__(self, images: np.ndarray) -> list[np.ndarray]:
        count = len(images)
        results = np.empty((count, self.output_size), np.float32)
        source, sink, memory = _address(images), _address(results), self.memory()
        for image in range(count):
            self.entry(source + image * (images.nbytes // count), sink + image * (results.nbytes // count), *memory)
        outputs = [results[:, span].reshape(count, *shape) for span, shape in self._outputs]
        for place in self.facts.get("unbatched", ()):  # as after squeeze(), which drops a batch axis of 1
            outputs[place] = outputs[place][0, ...]
        return outputs
