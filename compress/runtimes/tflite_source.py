"""The .tflite model that LiteRT runs, through a cache on disk."""

import hashlib
import shutil
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils
from torch import nn

from compress.cache import cached, is_cached
from compress.card import card_of
from compress.console import working
from compress.launcher import Launcher
from compress.models.onnx_metadata import CARD, CARD_FIELDS
from compress.models.onnx_write import INPUT
from compress.runtimes import eager
from compress.runtimes.artefact import Artefact
from compress.runtimes.base import Job, Unsupported
from compress.runtimes.folding import folded
from compress.runtimes.onnx_source import onnx_digest
from compress.runtimes.reference import outputs_of

SOURCES = [Path(__file__).with_name(name) for name in ("tflite_converter.py", "folding.py")]
LIBRARIES = ("torch", "litert-torch", "litert-converter")
CACHE_BYTES = 1 << 30
CONVERTER_IMPORTS = ("litert_torch", "torch.export._trace", "timm", eager.__name__)
IDLE_SECONDS = 120.0  # after which the converter's imports, of most of a gigabyte, are let go

# It has a process of its own, since it starts JAX's threads, changes PyTorch's settings, and may abort.
_converter = Launcher(f"{__package__}.tflite_converter", CONVERTER_IMPORTS, {"JAX_PLATFORMS": "cpu"}, IDLE_SECONDS)


def _simplified(job: Job) -> nn.Module:
    """The converter folds BatchNorm too, but only once it has spent most of its time on tracing and lowering it."""
    try:
        model = folded(job.model, job.example)
        job.reference.check(partial(outputs_of, model), "litert")
    except Exception:  # it cannot be traced, or its code asks more of a BatchNorm than of what takes its place
        return job.model
    return model


def _conversion(job: Job) -> Callable[[], Path]:
    """The slow part, which any thread may call: it touches nothing of the job's."""
    pickled, out = eager.write_pickle(_simplified(job), job.new_path(".pickle")), job.new_path(".tflite")

    def run() -> Path:
        status, last_line = _converter.run(pickled, out, *job.example.shape)
        if status:
            raise RuntimeError(last_line if status > 0 else "its converter crashed")
        return out

    return run


def _convert(job: Job) -> Path:
    with working("Converting for LiteRT"):
        return job.products.pop("converting").result() if "converting" in job.products else _conversion(job)()


def _cache_name(job: Job) -> str | None:
    """The cache knows a model by its ONNX graph, which holds what its code does and its weights."""
    if operators := getattr(job.model, "unsupported", None):
        raise Unsupported(f"litert cannot take this ONNX file's {operators}. Use onnxruntime or openvino.")
    if not (digest := onnx_digest(job)):
        return None
    makers = *(source.read_text(encoding="utf-8") for source in SOURCES), *map(version, LIBRARIES)
    return hashlib.sha256(repr((digest, makers)).encode()).hexdigest()


def start_converting(job: Job, background: Executor) -> None:
    if not ((name := _cache_name(job)) and is_cached("litert", name)):
        job.products["converting"] = background.submit(_conversion(job))


def converted(job: Job) -> bytes:
    if "tflite" not in job.products:
        if name := _cache_name(job):
            job.products["tflite"] = cached("litert", name, lambda path: shutil.move(_convert(job), path), CACHE_BYTES)
        else:
            job.products["tflite"] = _convert(job).read_bytes()
    return job.products["tflite"]


def described(job: Job, artefact: Artefact) -> bytes:
    """For an export: with the model's own names in its signature, and its preprocessing and classes as metadata."""
    model = flatbuffer_utils.read_model_from_bytearray(Path(artefact.path).read_bytes())
    (signature,) = model.signatureDefs
    signature.inputs[0].name = INPUT
    for output in signature.outputs:
        output.name = job.reference.names[int(output.name.removeprefix(b"output_"))]
    card = card_of(job.model).model_dump_json(include=CARD_FIELDS)
    model.buffers.append(schema.BufferT(data=np.frombuffer(card.encode(), np.uint8)))
    model.metadata = [*(model.metadata or ()), schema.MetadataT(name=CARD, buffer=len(model.buffers) - 1)]
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))
