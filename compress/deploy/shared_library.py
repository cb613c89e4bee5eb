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

from ..errors import UserError, check_choice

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


class _Memory:
    """One thread's context, with arrays that lie over its outputs."""

    def __init__(self, library: "Library") -> None:
        self.context = ctypes.POINTER(_Context)()
        library.check(library.function("open")(ctypes.byref(self.context)))
        weakref.finalize(self, library.function("close"), self.context).atexit = False  # a thread may outlive main
        address, self.outputs = self.context.contents.output, []
        for shape in library.facts["outputs"].values():
            floats = (ctypes.c_float * math.prod(shape)).from_address(address)
            self.outputs.append(np.ctypeslib.as_array(floats).reshape(shape))
            address += ctypes.sizeof(floats)


class Library:
    """The build for one target in an export's folder."""

    def __init__(self, folder: Path, facts: dict[str, Any], target: str) -> None:
        self.facts, self.target, self.file = facts, target, folder.resolve() / facts["builds"][target]["file"]
        self._code, self._local = ctypes.CDLL(str(self.file)), threading.local()
        self._infer, self._run = self.function("infer"), self.function("run")
        self._run.argtypes = [ctypes.c_void_p] * 3
        self._input_shape = 1, len(facts["preprocess"]["mean"]), *facts["preprocess"]["size"]

    def function(self, name: str) -> Any:
        return self._code[f"{self.facts['name']}_{name}"]

    def check(self, status: int) -> None:
        if status < 0:
            error_text = self.function("error_text")
            error_text.restype = ctypes.c_char_p
            raise UserError(error_text(status).decode())

    def _memory(self) -> _Memory:
        if not hasattr(self._local, "memory"):
            self._local.memory = _Memory(self)
        return self._local.memory

    def run(self, inputs: np.ndarray) -> list[np.ndarray]:
        """The network alone, for one image."""
        if inputs.shape != self._input_shape or inputs.dtype != np.float32 or not inputs.flags.c_contiguous:
            raise UserError(f"The network takes contiguous float32 of shape {self._input_shape}.")
        memory = self._memory()
        context = memory.context.contents
        self._run(inputs.ctypes.data, context.output, context.arena)
        return [output.copy() for output in memory.outputs]

    def infer(self, samples: np.ndarray) -> list[np.ndarray]:
        """From H × W × C of uint8 or uint16. This thread's next call overwrites the outputs."""
        (height, width, channels), size = samples.shape, samples.itemsize
        bgr = channels == 3 and samples.strides[2] < 0  # as frame[..., ::-1] gives it, which need not be copied
        samples = samples[..., ::-1] if bgr else samples
        has_rows = width * channels * size <= abs(samples.strides[0]) <= _LONGEST_STRIDE
        if not (has_rows and samples[0].flags.c_contiguous and samples.flags.aligned):
            samples = samples.copy()
        frame = _Frame(samples.ctypes.data, width, height, channels, 8 * size, samples.strides[0], bgr)
        memory = self._memory()
        self.check(self._infer(memory.context, ctypes.byref(frame)))
        return memory.outputs


def best_build(folder: Path, target: str | None = None) -> Library:
    """The first of the folder's builds that this machine runs, which is the best, or else that for `target`."""
    facts = json.loads((folder / FACTS).read_text(encoding="utf-8"))
    builds = facts["builds"]
    wanted = [check_choice("target", target, builds)] if target else list(builds)
    for name in wanted:
        if builds[name]["platform"] == [sys.platform, platform.machine()]:
            library = Library(folder, facts, name)
            if library.function("cpu_supported")():
                return library
    raise UserError(
        f"This CPU ({platform.machine()}, {sys.platform}) runs none of the code in {folder}, which is for "
        f"{', '.join(wanted)}. Export the model again with another --target, or as ONNX."
    )
