"""The ONNX graph that the peers run: the user's own file if the model is one, and otherwise an export."""

import hashlib
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx
import torch
from onnx import numpy_helper

from compress.blocks import layers, resampling
from compress.cache import cached
from compress.card import card_of
from compress.errors import UserError
from compress.graph.digest import computation_digest
from compress.models import onnx_write
from compress.models.onnx_file import original_proto
from compress.models.onnx_metadata import metadata_for
from compress.models.onnx_write import to_onnx

if TYPE_CHECKING:
    from compress.runtimes.base import Job

CACHE_BYTES = 1 << 29
TINY = 1e-20  # a weight this small changes no output, but its products can be denormal, which CPUs are slow on


def is_quantised(model: object) -> bool:
    """Whether the model is an ONNX file that is in int8 already."""
    return "quantizelinear" in (getattr(model, "unsupported", None) or "").lower()


def _fit_to(proto: onnx.ModelProto, shape: Sequence[int | None]) -> None:
    """Make a user's file as easy to optimise as an export: constant weights, none denormal, and these input sides."""
    graph, weights = proto.graph, {tensor.name for tensor in proto.graph.initializer}
    for value in [value for value in graph.input if value.name in weights]:
        graph.input.remove(value)
    proto.ir_version = max(proto.ir_version, 4)  # before which every weight had to be an input
    for side, size in zip(graph.input[0].type.tensor_type.shape.dim, shape, strict=True):
        if size:
            side.dim_value = size
    for tensor in graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and len(tensor.dims) > 1:
            values = numpy_helper.to_array(tensor)
            tensor.CopyFrom(numpy_helper.from_array(np.where(np.abs(values) < TINY, 0, values), tensor.name))


def _name_nodes(proto: onnx.ModelProto) -> None:
    """int8 leaves nodes in float by name, and ONNX does not require them to have one."""
    taken = {""}
    for number, node in enumerate(proto.graph.node):
        while node.name in taken:
            node.name = f"{node.name or node.op_type}_{number}"
        taken.add(node.name)


def _exported(job: "Job") -> onnx.ModelProto:
    """For the example's shape, through the cache. What is built from it is compared with PyTorch all the same."""
    if (digest := computation_digest(job.model, job.example)) is None:
        return to_onnx(job.model, job.example)

    def export(path: str) -> None:
        Path(path).write_bytes(to_onnx(job.model, job.example).SerializeToString())

    makers = torch.__version__, *(inspect.getsource(module) for module in (onnx_write, resampling, layers))
    name = hashlib.sha256(repr((digest, makers)).encode()).hexdigest()
    proto = onnx.load_from_string(cached("onnx", name, export, CACHE_BYTES))
    onnx.helper.set_model_props(proto, metadata_for(card_of(job.model), job.outputs))
    return proto


def write_onnx(job: "Job", *, any_batch: bool) -> Path:
    """Its metadata holds the preprocessing and the class names."""
    shape = (None if any_batch else len(job.example), *job.example.shape[1:])
    if proto := original_proto(job.given, shape):
        _fit_to(proto, shape)
        own = {entry.key: entry.value for entry in proto.metadata_props}
        precision = {"compress.precision": "int8"} if is_quantised(job.given) else {}
        onnx.helper.set_model_props(proto, own | metadata_for(card_of(job.model), job.outputs) | precision)
    else:
        proto = to_onnx(job.model, job.example, any_batch=True) if any_batch else _exported(job)
    _name_nodes(proto)
    path = job.new_path(".onnx")
    path.write_bytes(proto.SerializeToString())
    return path


def onnx_digest(job: "Job") -> str | None:
    """Of the job's graph and weights, whatever its card says. None for a model that ONNX cannot hold."""
    if "digest" not in job.products:
        try:
            job.products["digest"] = hashlib.sha256(onnx.load(job.onnx).graph.SerializeToString()).hexdigest()
        except UserError:
            job.products["digest"] = None
    return job.products["digest"]
