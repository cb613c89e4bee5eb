"""ONNX, OpenVINO and LiteRT files. Each states its preprocessing, and may take in a detector's decoding."""

import json
from pathlib import Path

import numpy as np
import onnx

from compress import runtimes
from compress.console import say
from compress.deploy import graph_decoding
from compress.deploy.description import KEY, record
from compress.deploy.shared_library import FACTS
from compress.files import check_free, staged, write_bytes
from compress.runtimes.artefact import Artefact
from compress.runtimes.base import Job, Unsupported
from compress.runtimes.building import failures_refused
from compress.runtimes.onnx_source import write_onnx


def _record(job: Job, decoder: Job | None) -> str:
    return json.dumps(record(job) | {"decoded": decoder is not None}, indent=1)


def _for_any_batch(job: Job) -> Path | None:
    """An ONNX file with an open batch size, if it matches PyTorch at another size than it was traced at."""
    if not job.reference.larger_batch:
        return None
    try:
        with failures_refused("onnxruntime"):
            path = write_onnx(job, any_batch=True)
            run = runtimes.build(job, "onnxruntime", "fp32")._replace(path=str(path)).load().run
            job.reference.check(run, "onnxruntime")
            return None if job.reference.difference(run, *job.reference.larger_batch) else path
    except Unsupported:
        return None


def write_onnx_file(job: Job, artefact: Artefact, decoder: Job | None, out: Path) -> None:
    path = None if artefact.agreement else _for_any_batch(job)
    if not path:
        say(f"This file takes batches of exactly {len(job.example)}.")
    proto = onnx.load(path or artefact.path)
    if decoder:
        fixed = runtimes.build(decoder, "onnxruntime", "fp32").path
        graph_decoding.join_onnx(proto, onnx.load(write_onnx(decoder, any_batch=True) if path else fixed))
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    onnx.helper.set_model_props(proto, metadata | {KEY: _record(job, decoder)})
    write_bytes(out, proto.SerializeToString())


def write_openvino(job: Job, artefact: Artefact, decoder: Job | None, out: Path) -> None:
    """NAME.xml with NAME.bin beside it, or else a folder that holds model.xml, model.bin and model.json."""
    from compress.runtimes.ov import ov

    model, facts = ov.Core().read_model(artefact.path), _record(job, decoder)
    if decoder:
        graph_decoding.join_openvino(model, ov.Core().read_model(runtimes.build(decoder, "openvino", "fp32").path))
    model.set_rt_info(facts, KEY)
    if out.suffix.lower() == ".xml":
        check_free(out.with_suffix(".bin"))
        with staged(out) as graph, staged(out.with_suffix(".bin")) as weights:
            ov.serialize(model, graph, weights)
        return
    with staged(out) as scratch:
        scratch.mkdir()
        ov.serialize(model, scratch / "model.xml", scratch / "model.bin")
        (scratch / FACTS).write_text(facts, encoding="utf-8")


def write_litert(job: Job, artefact: Artefact, decoder: Job | None, out: Path) -> None:
    from ai_edge_litert import schema_py_generated as schema
    from ai_edge_litert.tools import flatbuffer_utils

    from compress.runtimes.tflite_source import described

    model = flatbuffer_utils.read_model_from_bytearray(described(job, artefact))
    if decoder:
        graph_decoding.join_litert(model, Path(runtimes.build(decoder, "litert", "fp32").path))
    model.buffers.append(schema.BufferT(data=np.frombuffer(_record(job, decoder).encode(), np.uint8)))
    model.metadata.append(schema.MetadataT(name=KEY, buffer=len(model.buffers) - 1))
    write_bytes(out, bytes(flatbuffer_utils.convert_object_to_bytearray(model)))
    say(f"This file takes batches of exactly {len(job.example)}, channels-last.")
