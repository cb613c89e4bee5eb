"""The .tflite model that LiteRT runs, through a cache on disk."""

import hashlib
import os
import subprocess
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

from compress.cache import cached
from compress.card import card_of
from compress.console import say
from compress.models.onnx_metadata import CARD, CARD_FIELDS
from compress.models.onnx_write import INPUT
from compress.runtimes import eager
from compress.runtimes.artefact import Artefact
from compress.runtimes.base import Job, Unsupported
from compress.runtimes.onnx_source import onnx_digest

CONVERTER = Path(__file__).with_name("tflite_converter.py")
LIBRARIES = ("torch", "litert-torch", "litert-converter")
CACHE_BYTES = 1 << 30


def _convert(job: Job, out: str) -> None:
    """In a process of its own: the converter starts JAX's threads, changes PyTorch's settings, and may abort."""
    say("Converting for LiteRT, which is slow the first time for each model.")
    paths = os.pathsep.join(filter(None, (str(CONVERTER.absolute().parents[2]), os.environ.get("PYTHONPATH"))))
    pickled, shape = eager.build(job).path, map(str, job.example.shape)
    done = subprocess.run(
        [sys.executable, "-P", "-m", f"{__package__}.{CONVERTER.stem}", pickled, out, *shape],
        env={**os.environ, "PYTHONPATH": paths, "JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] if done.returncode > 0 else "its converter crashed"
        raise RuntimeError(cause)


def converted(job: Job) -> bytes:
    """The cache knows a model by its ONNX graph, which holds what its code does and its weights."""
    if "tflite" not in job.products:
        if operators := getattr(job.model, "unsupported", None):
            raise Unsupported(f"litert cannot take this ONNX file's {operators}. Use onnxruntime or openvino.")
        if not (digest := onnx_digest(job)):
            _convert(job, str(path := job.new_path(".tflite")))
            job.products["tflite"] = path.read_bytes()
        else:
            makers = CONVERTER.read_text(encoding="utf-8"), *map(version, LIBRARIES)
            name = hashlib.sha256(repr((digest, makers)).encode()).hexdigest()
            job.products["tflite"] = cached("litert", name, partial(_convert, job), CACHE_BYTES)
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
