"""ONNX Runtime. Quantisation follows the advice for CPUs in the documentation of its `quantize_static`."""

from types import SimpleNamespace

from compress.console import library_logs_silenced
from compress.engines import Artefact, ort
from compress.runtimes.base import Job
from compress.timing.machine import instruction_sets


def build(job: Job, precision: str) -> Artefact:
    if precision == "fp32":
        return job.artefact(ort.__name__, job.onnx)
    from onnxruntime.quantization import QuantFormat, QuantType, quant_pre_process, quantize_static

    path, sets = job.folder / "int8.onnx", instruction_sets()
    feeds = ({"images": batch} for batch in job.calibration_batches())
    with library_logs_silenced():
        quant_pre_process(job.onnx, path, skip_symbolic_shape=True)  # the shapes are fixed already
        quantize_static(
            path,
            path,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            QuantFormat.QDQ,
            per_channel=True,
            activation_type=QuantType.QUInt8 if "SSE2" in sets else QuantType.QInt8,
            weight_type=QuantType.QInt8,
            reduce_range="SSE2" in sets and "AVX512VNNI" not in sets,  # or sums of products could saturate
        )
    return job.artefact(ort.__name__, path)
