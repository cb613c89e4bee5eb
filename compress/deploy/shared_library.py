"""An exported C library, called from Python. Exported packages carry this file, so its imports are relative."""

import ctypes
import json
import math
import platform
import sys
import threading
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from ..data import decoding
from ..errors import UserError, check_choice
from ..tasks.answers import THRESHOLD
from .predictor import Predictor

FACTS = "model.json"
_LONGEST_STRIDE = 1 << 24


class _Frame(ctypes.Structure):
    _fields_ = (
        ("pixels", ctypes.c_void_p),
        *((name, ctypes.c_int) for name in ("width", "height", "channels", "bits")),
        ("stride", ctypes.c_ssize_t),
        ("bgr", ctypes.c_int),
    )


class _Context(ctypes.Structure):
    """The first fields of the header's."""

    _fields_ = (("input", ctypes.c_void_p), ("output", ctypes.c_void_p), ("arena", ctypes.c_void_p))


def _floats(address: int, shape: list[int]) -> np.ndarray:
    return np.ctypeslib.as_array((ctypes.c_float * math.prod(shape)).from_address(address)).reshape(shape)


class Library:
    def __init__(self, path: Path, name: str) -> None:
        code = ctypes.CDLL(str(path.resolve()))
        self.is_supported = bool(code[f"{name}_cpu_supported"]())
        self.open, self.close, self.infer, self.run, self.error_text = (
            code[f"{name}_{function}"] for function in ("open", "close", "infer", "run", "error_text")
        )
        self.run.argtypes, self.error_text.restype = [ctypes.c_void_p] * 3, ctypes.c_char_p

    def check(self, status: int) -> None:
        if status < 0:
            raise UserError(self.error_text(status).decode())


class _Memory:
    """One thread's context, with arrays that lie over its outputs."""

    def __init__(self, library: Library, shapes: list[list[int]]) -> None:
        self.context = ctypes.POINTER(_Context)()
        library.check(library.open(ctypes.byref(self.context)))
        weakref.finalize(self, library.close, self.context).atexit = False  # a daemon thread may still be using it
        address, self.outputs = self.context.contents.output, []
        for shape in shapes:
            self.outputs.append(_floats(address, shape))
            address += self.outputs[-1].nbytes


class NativePredictor(Predictor):
    """The library stretches and resizes as well, to the same bytes as Pillow. `target` names the build in use."""

    def __init__(self, facts: dict[str, Any], library: Library, target: str, threshold: float) -> None:
        super().__init__(facts, self._run, threshold)
        self.library, self.target, self._local = library, target, threading.local()

    def _memory(self) -> _Memory:
        if not hasattr(self._local, "memory"):
            self._local.memory = _Memory(self.library, list(self.facts["outputs"].values()))
        return self._local.memory

    def _run(self, inputs: np.ndarray) -> list[np.ndarray]:
        shape, memory = (1, self.channels, *self.preprocess.size), self._memory()
        if inputs.shape != shape or inputs.dtype != np.float32 or not inputs.flags.c_contiguous:
            raise UserError(f"The network takes contiguous float32 of shape {shape}.")
        self.library.run(inputs.ctypes.data, memory.context.contents.output, memory.context.contents.arena)
        return [output.copy() for output in memory.outputs]

    def _outputs(self, samples: np.ndarray) -> list[np.ndarray]:
        if samples.dtype not in (np.uint8, np.uint16):  # signed, or in the other byte order
            samples = decoding.decode(samples, self.preprocess.stretch, self.channels)
        (height, width, channels), size = samples.shape, samples.itemsize
        bgr = channels == 3 and samples.strides[2] < 0  # as frame[..., ::-1] gives it, which need not be copied
        samples = samples[..., ::-1] if bgr else samples
        has_rows = (
            samples[0].flags.c_contiguous and width * channels * size <= abs(samples.strides[0]) <= _LONGEST_STRIDE
        )
        if not (has_rows and samples.flags.aligned):
            samples = samples.copy()
        frame, memory = (
            _Frame(samples.ctypes.data, width, height, channels, 8 * size, samples.strides[0], bgr),
            self._memory(),
        )
        self.library.check(self.library.infer(memory.context, ctypes.byref(frame)))
        return memory.outputs


def load(folder: Path, threshold: float = THRESHOLD, target: str | None = None) -> NativePredictor:
    """On the first of the folder's builds that this machine runs, which is the best, or else on `target`."""
    facts = json.loads((folder / FACTS).read_text(encoding="utf-8"))
    builds = facts["builds"]
    wanted = [check_choice("target", target, builds)] if target else list(builds)
    for name in wanted:
        if builds[name]["platform"] == [sys.platform, platform.machine()]:
            library = Library(folder / builds[name]["file"], facts["name"])
            if library.is_supported:
                return NativePredictor(facts, library, name, threshold)
    raise UserError(
        f"This CPU ({platform.machine()}, {sys.platform}) runs none of the code in {folder}, which is for "
        f"{', '.join(wanted)}. Export the model again with another --target, or as ONNX."
    )
