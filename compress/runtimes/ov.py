"""OpenVINO, tuned for latency, and kept from choosing bf16 on CPUs that have it. NNCF makes its int8."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from compress.runtimes.artefact import Artefact, Engine
from compress.runtimes.layers import weighted

# OpenVINO and NNCF report usage through this package unless it cannot be imported.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino as ov  # noqa: E402

if TYPE_CHECKING:
    from compress.runtimes.base import Job
    from compress.runtimes.reference import Run

WEIGHTED = ("Convolution", "Deconvolution", "FullyConnected", "MatMul")


def _precision(model: ov.CompiledModel) -> str:
    """Of the layers with weights. Others may hold masks, which are bytes too."""
    facts = [op.get_rt_info() for op in model.get_runtime_model().get_ops()]
    used = {each["runtimePrecision"].astype(str) for each in facts if each["layerType"].astype(str) in WEIGHTED}
    names = {"u8": "int8", "i8": "int8", "bf16": "bf16", "f16": "fp16"}
    return "+".join(sorted({names[name] for name in used if name in names})) or "fp32"


def load(artefact: Artefact) -> Engine:
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "NUM_STREAMS": 1,
        "INFERENCE_NUM_THREADS": artefact.threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,  # the timing worker pins the whole process
        "CACHE_DIR": artefact.cache or "",
    }
    model, local = ov.Core().compile_model(artefact.path, "CPU", settings), threading.local()

    def run(images: np.ndarray) -> list[np.ndarray]:
        if not hasattr(local, "request"):
            local.request = model.create_infer_request()
        return list(local.request.infer(images, share_inputs=True).to_tuple())

    return Engine(run, _precision(model))


def _saved(job: Job, model: ov.Model) -> Artefact:
    path = job.new_path(".xml")
    ov.save_model(model, path, compress_to_fp16=False)
    return job.artefact(__name__, path)._replace(cache=str(path.resolve().parent / "cache"))


def build(job: Job) -> Artefact:
    return _saved(job, ov.Core().read_model(job.onnx))


def _operators_writing(model: ov.Model, tensors: set[str]) -> list[str]:
    """Those that the ONNX nodes with these outputs became. Only a node's last operator has its tensor's name."""
    chosen: set[str] = set()
    for op in reversed(model.get_ordered_ops()):
        names = {name for output in op.outputs() for name in output.get_names()}
        readers = {
            port.get_node().get_friendly_name() for output in op.outputs() for port in output.get_target_inputs()
        }
        if op.get_type_name() not in ("Constant", "Result") and (names & tensors if names else readers & chosen):
            chosen.add(op.get_friendly_name())
    return sorted(chosen)


class Quantiser:
    """NNCF's defaults, which include its bias correction."""

    has_remedy = True

    def __init__(self, job: Job) -> None:
        from compress.runtimes.onnx_layers import OnnxLayers, quantisable

        self.job, self.source = job, quantisable(job)
        self.layers = OnnxLayers(self.source)

    def build(self, float_layers: frozenset[str], careful: bool = False) -> tuple[Artefact, list[str]]:
        """`careful` gives activations a zero point, which hard-swish and SiLU need to use all 256 levels."""
        import nncf

        job, spared = self.job, self.layers.touching(float_layers, writers=False)
        assert job.calibration is not None
        if self.layers.spares_all(spared):
            return build(job), weighted(spared)
        model, batches = ov.Core().read_model(self.source), job.batches(job.calibration)
        ignored = _operators_writing(model, {tensor for node in spared for tensor in node.outputs})
        overflow_fix = nncf.OverflowFix.ENABLE if job.may_saturate else nncf.OverflowFix.DISABLE
        model = nncf.quantize(
            model,
            nncf.Dataset(batches),
            subset_size=len(batches),
            preset=nncf.QuantizationPreset.MIXED if careful else nncf.QuantizationPreset.PERFORMANCE,
            ignored_scope=nncf.Scope(names=ignored, validate=False),
            advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=overflow_fix),
        )
        return _saved(job, model), weighted(spared)

    def trials(self, artefact: Artefact) -> Iterator[tuple[str, Run]]:
        from compress.runtimes.onnx_layers import Grid

        grids: dict[str, Grid] = {}
        for op in ov.Core().read_model(artefact.path).get_ops():
            if op.get_type_name() == "FakeQuantize":
                source, low, high, *_ = op.input_values()
                grid = Grid(
                    low.get_node().get_data().copy(), high.get_node().get_data().copy(), op.get_attributes()["levels"]
                )
                grids |= dict.fromkeys(source.get_names(), grid)
        return self.layers.trials(self.job, grids, floor=0.01)  # NNCF's fix_zero_filters
