"""ONNX Runtime, with every graph optimisation on."""

import os

from compress.engines import Artefact, Engine

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the library loads

import onnxruntime as ort


def load(artefact: Artefact) -> Engine:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads, options.inter_op_num_threads = artefact.threads, 1
    options.log_severity_level = 3
    # Threads spin between operators, but not between calls, where they would slow whatever is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = ort.InferenceSession(artefact.path, options, ["CPUExecutionProvider"])
    name, quantised = session.get_inputs()[0].name, session.get_modelmeta().producer_name == "onnx.quantize"
    return Engine(lambda images: session.run(None, {name: images}), "int8" if quantised else "fp32")
