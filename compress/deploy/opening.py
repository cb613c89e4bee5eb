"""Exports as models, so that the very file that ships can be scored and timed."""

import contextlib
import json
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import platformdirs
from pydantic import TypeAdapter

from compress import runtimes
from compress.card import IMITATE, Source, Trained, set_card
from compress.deploy import library_engine, shared_library
from compress.deploy.description import KEY
from compress.deploy.shared_library import FACTS
from compress.errors import UserError, first_line
from compress.files import parse
from compress.graph.counts import Counts
from compress.models.onnx_metadata import CARD, read_card
from compress.runtimes.artefact import Artefact
from compress.runtimes.exported import ExportedModel, digest
from compress.store.folder import WEIGHTS


def _model(path: Path, runtime: str, engine: str, file: Path, facts: dict[str, Any]) -> ExportedModel:
    """`facts` are from `description.record`. Exports of version 0.2 have only the card's."""
    names = facts["class_names"] if facts.get("named", True) else None
    card = read_card({CARD: json.dumps(facts | {"task": facts["task"] or IMITATE, "class_names": names})}, path)
    if card.preprocess is None:
        raise UserError(f"{path} was exported with no preprocessing on record, so its input is not known.")
    shape = int(facts.get("batch", 1)), card.preprocess.channels, *card.preprocess.size
    artefact = Artefact(engine, str(file), shape, int(facts.get("threads", 1)))
    counts = TypeAdapter(Counts).validate_python(facts.get("counts") or Counts(0, 0, {}, ("every one",)))
    model = ExportedModel(runtime, artefact, runtimes.files_of(artefact), counts, bool(facts.get("decoded")))
    trained: Trained = TypeAdapter(Trained).validate_python(facts.get("trained", "all"))
    known = {"source": Source(name=path.resolve().name), "trained": trained, "precision": model.precision}
    set_card(model, card.model_copy(update=known))
    return model


def _receipt(library: Path) -> Path:
    return platformdirs.user_cache_path("compress") / "exports" / digest(library).hex()


def remember_as_own(folder: Path) -> None:
    """A shared library is code. Those that this user exported open without --trust-code."""
    with contextlib.suppress(OSError):  # a read-only home costs that option, and nothing else
        for receipt in map(_receipt, folder.glob("*.so")):
            receipt.parent.mkdir(parents=True, exist_ok=True)
            receipt.touch()


@contextlib.contextmanager
def _faults_named(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # each runtime raises its own for a damaged file
        raise UserError(f"{path} is damaged, or is not an export of compress: {first_line(error)[:300]}.") from error


def _onnx_facts(path: Path) -> dict[str, Any]:
    metadata = onnx.load(path, format="protobuf", load_external_data=False).metadata_props
    return json.loads({entry.key: entry.value for entry in metadata}[KEY])


def is_export(path: Path) -> bool:
    """But for an ONNX file without decoding, which opens as a model in full."""
    if path.is_dir():
        has_code = (path / "model.xml").is_file() or any(path.glob("*.so")) or any(path.glob("lib*.a"))
        return has_code and not (path / WEIGHTS).exists()
    if path.suffix.lower() == ".onnx":
        with contextlib.suppress(Exception):  # opening it as a model says what is wrong
            return bool(_onnx_facts(path)["decoded"])
    return path.suffix.lower() in (".xml", ".tflite") and path.is_file()


def _library(folder: Path, trust_code: bool) -> ExportedModel:
    facts = parse(folder / FACTS, json.loads)
    files = [folder / build["file"] for build in facts["builds"].values()]
    if not all(file.is_file() for file in files) or not facts["preprocess"]:
        raise UserError(f"{folder} opens only with its shared library and its preprocessing. Export it again.")
    if not (trust_code or all(_receipt(file).exists() for file in files)):
        raise UserError(f"{folder} holds machine code that was not exported here. If you trust it, pass --trust-code.")
    file = shared_library.best_build(folder).file
    return _model(folder, "native", library_engine.__name__, file, facts)


def _openvino(path: Path) -> ExportedModel:
    from compress.runtimes import ov

    graph = path / "model.xml" if path.is_dir() else path
    if path.is_dir():
        facts = parse(path / FACTS, json.loads)
    else:
        facts = json.loads(ov.ov.Core().read_model(graph).get_rt_info(KEY).astype(str))
    return _model(path, "openvino", ov.__name__, graph, facts)


def _litert(path: Path) -> ExportedModel:
    runtimes.require("litert")
    from ai_edge_litert.tools import flatbuffer_utils

    from compress.runtimes import litert

    model = flatbuffer_utils.read_model_from_bytearray(path.read_bytes())
    facts = json.loads(bytes(model.buffers[{each.name: each.buffer for each in model.metadata}[KEY.encode()]].data))
    names = [*facts["outputs"], "boxes"]
    for output in model.signatureDefs[0].outputs:  # the runtime knows them by the converter's names
        output.name = f"output_{names.index(output.name.decode())}"
    scratch = tempfile.TemporaryDirectory()
    flatbuffer_utils.write_model(model, renamed := f"{scratch.name}/model.tflite")
    opened = _model(path, "litert", litert.__name__, Path(renamed), facts)
    weakref.finalize(opened, scratch.cleanup)
    return opened


def open_export(path: Path, trust_code: bool = False) -> ExportedModel:
    path, suffix = path.absolute(), "" if path.is_dir() else path.suffix.lower()
    with _faults_named(path):
        if suffix == ".onnx":
            return _model(path, "onnxruntime", "compress.runtimes.ort", path, _onnx_facts(path))
        if suffix == ".tflite":
            return _litert(path)
        return _openvino(path) if suffix or (path / "model.xml").is_file() else _library(path, trust_code)
