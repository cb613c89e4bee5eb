"""LiteRT with XNNPACK. Its models take and return maps channels-last, and in int8 already rounded."""

from __future__ import annotations

import contextlib
import io
import os
import re
import sys
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from compress.runtimes.artefact import Artefact, Engine
from compress.runtimes.layers import weighted

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from compress.runtimes.base import Job
    from compress.runtimes.reference import Run
    from compress.runtimes.tflite_layers import Ranges

SIGNATURE, INPUT = "serving_default", "args_0"  # as the converter names them
_silencing = threading.RLock()


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """LiteRT logs straight to the file descriptor, and its quantiser draws bars. What fails raises."""
    with _silencing, Path(os.devnull).open("w") as nowhere, contextlib.redirect_stderr(io.StringIO()):
        if sys.__stderr__:
            sys.__stderr__.flush()
        original = os.dup(2)
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)


def _channels_last(images: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(images.transpose(0, 2, 3, 1))


def _to_litert(images: np.ndarray, details: dict[str, Any]) -> np.ndarray:
    step, zero = details["quantization"]
    if step:
        images = np.clip(np.rint(images / step) + zero, -128, 127).astype(np.int8)
    return _channels_last(images)


def _from_litert(output: np.ndarray, details: dict[str, Any]) -> np.ndarray:
    step, zero = details["quantization"]
    if step:
        output = (output.astype(np.float32) - zero) * step
    return np.ascontiguousarray(output.transpose(0, 3, 1, 2)) if output.ndim == 4 else np.asarray(output)


def engine(model: bytes, threads: int) -> Engine:
    local = threading.local()

    def interpreter() -> Interpreter:
        """One for each calling thread. XNNPACK is its default delegate."""
        if not hasattr(local, "interpreter"):
            with _silenced():
                opened = Interpreter(
                    model_content=model, num_threads=threads, experimental_default_delegate_latest_features=True
                )
                opened.allocate_tensors()
            local.interpreter = opened
        return local.interpreter

    (source,) = interpreter().get_input_details()
    by_name = interpreter().get_signature_runner().get_output_details()
    sinks = [by_name[f"output_{place}"] for place in range(len(by_name))]

    def invoke(prepared: np.ndarray) -> list[np.ndarray]:
        own = interpreter()
        own.set_tensor(source["index"], prepared)
        own.invoke()
        return [own.get_tensor(sink["index"]) for sink in sinks]

    def run(images: np.ndarray) -> list[np.ndarray]:
        return list(map(_from_litert, invoke(_to_litert(images, source)), sinks))

    quantised = any(tensor["quantization_parameters"]["scales"].size for tensor in interpreter().get_tensor_details())
    return Engine(run, "int8" if quantised else "fp32", lambda images: partial(invoke, _to_litert(images, source)))


def load(artefact: Artefact) -> Engine:
    return engine(Path(artefact.path).read_bytes(), artefact.threads)


def _saved(job: Job, model: bytes) -> Artefact:
    path = job.new_path(".tflite")
    path.write_bytes(model)
    return job.artefact(__name__, path)


def begin(job: Job, background: Executor) -> None:
    from compress.runtimes.tflite_source import start_converting

    start_converting(job, background)


def build(job: Job) -> Artefact:
    from compress.runtimes.tflite_source import converted

    return _saved(job, converted(job))


class Quantiser:
    """ai-edge-quantizer's static recipe. An int8 node writes int8, so a tensor in float needs its writer in float."""

    def __init__(self, job: Job) -> None:
        from compress.runtimes.tflite_layers import TfliteLayers
        from compress.runtimes.tflite_source import converted

        self.job, self.layers = job, TfliteLayers(converted(job))
        self._calibrations: dict[bool, Ranges] = {}
        self._built_with: dict[str, Ranges] = {}  # by the artefact's path
        self.has_remedy = not job.returns_maps

    def _ranges(self, careful: bool) -> Ranges:
        """Each tensor's extremes. `careful` takes their moving average, which a few outliers do not widen."""
        from ai_edge_quantizer import calibrator, recipe, recipe_manager
        from ai_edge_quantizer.utils import qsv_utils

        if careful not in self._calibrations:
            assert self.job.calibration is not None
            feeds = [{INPUT: _channels_last(batch)} for batch in self.job.batches(self.job.calibration)]
            everything = recipe_manager.RecipeManager()
            everything.load_quantization_recipe(recipe.static_wi8_ai8())
            with _silenced():
                observer = calibrator.Calibrator(
                    self.layers.content,
                    num_threads=1,
                    mode=calibrator.CalibrationMode.CALIBRATION_PROFILER_BASED,
                    qsv_update_func=qsv_utils.moving_average_update if careful else qsv_utils.min_max_update,
                )
                observer.calibrate({SIGNATURE: feeds}, everything)
            self._calibrations[careful] = {
                tensor: (min(seen["min"].item(), 0.0), max(seen["max"].item(), 0.0))
                for tensor, seen in observer.get_model_qsvs().items()
            }
        return self._calibrations[careful]

    def build(self, float_layers: frozenset[str], careful: bool = False) -> tuple[Artefact, list[str]]:
        from ai_edge_quantizer import qtyping, quantizer, recipe

        spared = self.layers.touching(float_layers, writers=True)
        if self.layers.spares_all(spared):
            return build(self.job), weighted(spared)
        tool = quantizer.Quantizer(self.layers.content, recipe.static_wi8_ai8())
        leave_in_float = partial(tool.update_quantization_recipe, algorithm_key=quantizer.AlgorithmName.NO_QUANTIZE)
        # XNNPACK has it only in float. LiteRT's own int8 kernel makes MobileNetV3 four times as slow.
        leave_in_float(".*", qtyping.TFLOperationName.HARD_SWISH)
        # A recipe knows a node by the tensors that it writes, each followed by a semicolon.
        if tensors := self.layers.tensors_of(float_layers).union(*(node.outputs for node in spared)):
            any_of_them = "|".join(map(re.escape, sorted(tensors)))
            leave_in_float(f"(^|;)({any_of_them});", qtyping.TFLOperationName.ALL_SUPPORTED)
        ranges = self._ranges(careful)
        limits = self.layers.limits(ranges, spared)
        with _silenced():
            model = tool.quantize(limits, enable_progress_report=False).quantized_model
        artefact = _saved(self.job, bytes(model))
        self._built_with[artefact.path] = ranges
        return artefact, weighted(spared)

    def trials(self, artefact: Artefact) -> Iterator[tuple[str, Run]]:
        for layer in list(self.layers.tensors):
            yield layer, engine(self.layers.rounded(layer, self._built_with[artefact.path]), self.job.threads).run
