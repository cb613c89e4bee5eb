"""OpenVINO, quantised by NNCF with its defaults."""

from compress.console import library_logs_silenced
from compress.engines import Artefact
from compress.engines import ov as engine
from compress.runtimes.base import Job


def build(job: Job, precision: str) -> Artefact:
    model, path = engine.ov.Core().read_model(job.onnx), job.folder / f"{precision}.xml"
    if precision == "int8":
        with library_logs_silenced():
            import nncf

            batches = job.calibration_batches()
            model = nncf.quantize(model, nncf.Dataset(batches), subset_size=len(batches))
    engine.ov.save_model(model, path, compress_to_fp16=False)
    return job.artefact(engine.__name__, path)
