"""OpenVINO, tuned for latency, and kept from choosing bf16 on CPUs that have it."""

import sys
import threading

import numpy as np

from compress.engines import Artefact, Engine

# OpenVINO and NNCF report usage through this package unless it cannot be imported.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino as ov  # noqa: E402


def load(artefact: Artefact) -> Engine:
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "NUM_STREAMS": 1,
        "INFERENCE_NUM_THREADS": artefact.threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,  # the timing worker pins the whole process
    }
    model, local = ov.Core().compile_model(artefact.path, "CPU", settings), threading.local()

    def run(images: np.ndarray) -> list[np.ndarray]:
        if not hasattr(local, "request"):
            local.request = model.create_infer_request()
        return list(local.request.infer(images, share_inputs=True).to_tuple())

    used = {op.get_rt_info()["runtimePrecision"].astype(str) for op in model.get_runtime_model().get_ops()}
    names = {"u8": "int8", "i8": "int8", "bf16": "bf16", "f16": "fp16"}
    return Engine(run, "+".join(sorted({names[name] for name in used if name in names})) or "fp32")
