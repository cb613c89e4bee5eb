"""ONNX Runtime, with every graph optimisation on. int8 follows the advice for CPUs in `quantize_static`'s manual."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

from compress.machine import instruction_sets
from compress.runtimes.artefact import Artefact, Engine
from compress.runtimes.layers import weighted

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the library loads

import onnxruntime as ort

if TYPE_CHECKING:
    from compress.runtimes.base import Job
    from compress.runtimes.reference import Run


def engine(model: str | bytes, threads: int) -> Engine:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.log_severity_level = 4  # what fails raises, and is reported from there
    # Threads spin between operators, but not between calls, where they would slow whatever is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = ort.InferenceSession(model, options, ["CPUExecutionProvider"])
    name, facts = session.get_inputs()[0].name, session.get_modelmeta()
    quantised = facts.producer_name == "onnx.quantize" or facts.custom_metadata_map.get("compress.precision") == "int8"
    return Engine(lambda images: session.run(None, {name: images}), "int8" if quantised else "fp32")


def load(artefact: Artefact) -> Engine:
    return engine(artefact.path, artefact.threads)


def build(job: Job) -> Artefact:
    return job.artefact(__name__, job.onnx)


class Quantiser:
    """Static QDQ with weights by channel. An int8 node writes int8, so a tensor in float needs its writer in float."""

    def __init__(self, job: Job) -> None:
        from onnxruntime.quantization import quant_pre_process

        from compress.runtimes.onnx_layers import OnnxLayers, quantisable

        self.job, self.source = job, job.new_path(".onnx")
        quant_pre_process(quantisable(job), self.source, skip_symbolic_shape=True)  # the shapes are fixed already
        self.layers, self._range_files = OnnxLayers(self.source), dict[bool, Path]()
        self.has_remedy = not job.returns_maps

    def _ranges(self, careful: bool) -> Path:
        """Each tensor's extremes. `careful` takes their mean over the images, which a few outliers do not widen."""
        from onnxruntime.quantization import MinMaxCalibrater, save_tensors_data

        if careful not in self._range_files:
            job, name = self.job, self.layers.model.graph.input[0].name
            assert job.calibration is not None
            observed, path = str(job.new_path(".onnx")), job.new_path(".json")
            calibrator = MinMaxCalibrater(self.source, augmented_model_path=observed, moving_average=careful)
            calibrator.augment_graph()
            options = ort.SessionOptions()
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            # In its default order, it would keep every activation until the end, and take their extremes only then.
            options.execution_order, options.log_severity_level = ort.ExecutionOrder.PRIORITY_BASED, 4
            calibrator.infer_session = ort.InferenceSession(observed, options, ["CPUExecutionProvider"])
            feeds = ({name: batch} for batch in job.batches(job.calibration))
            calibrator.collect_data(SimpleNamespace(get_next=lambda: next(feeds, None)))
            save_tensors_data(calibrator.compute_data(), path)
            self._range_files[careful] = path
        return self._range_files[careful]

    def build(self, float_layers: frozenset[str], careful: bool = False) -> tuple[Artefact, list[str]]:
        from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

        job, spared = self.job, self.layers.touching(float_layers, writers=True)
        if self.layers.spares_all(spared):
            return build(job), weighted(spared)
        path = job.new_path(".onnx")
        quantize_static(
            self.source,
            path,
            calibration_cache_path=self._ranges(careful),
            quant_format=QuantFormat.QDQ,
            per_channel=True,
            activation_type=QuantType.QUInt8 if job.portable or "SSE2" in instruction_sets() else QuantType.QInt8,
            weight_type=QuantType.QInt8,
            reduce_range=job.may_saturate,
            nodes_to_exclude=[node.name for node in spared],
        )
        return job.artefact(__name__, path), weighted(spared)

    def trials(self, artefact: Artefact) -> Iterator[tuple[str, Run]]:
        from compress.runtimes.onnx_layers import grids_of

        return self.layers.trials(self.job, grids_of(artefact.path))
