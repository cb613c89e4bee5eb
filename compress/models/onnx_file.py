"""Opening an ONNX file as a model, which is checked against ONNX Runtime's outputs for the same file."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
import torch
from torch import Tensor, nn

from compress.card import DEFAULT_SIZE, MAX_CHANNELS, MAX_SIZE, Size, Source, card_of, default_preprocess, set_card
from compress.errors import UserError, first_line
from compress.models.channels import normalised
from compress.models.onnx_graph import Node, read_graph, session_of
from compress.models.onnx_metadata import read_card, read_layout
from compress.models.onnx_module import NOT_COVERED, Dimensions, OnnxModel
from compress.models.onnx_patterns import regrouped
from compress.models.probe import agree, noise
from compress.models.weights import fingerprint
from compress.outputs import leaves

MAX_FIXED_VALUES = 1 << 28  # in an input whose batch and size the file fixes
WHOLE_GRAPH = "graph as a whole"


def _read(path: Path) -> onnx.ModelProto:
    """onnx refuses external data that is not a plain file in the model's own folder."""
    if not path.is_file():
        raise UserError(f"{path} is not a file. Check the path.")
    try:
        proto = onnx.load(path, format="protobuf")
        if proto.graph.sparse_initializer:
            raise ValueError("it has sparse weights")
        onnx.checker.check_model(proto)
        return onnx.inliner.inline_local_functions(proto) if proto.functions else proto
    except Exception as error:  # protobuf and onnx raise whatever a damaged file leads them to
        raise UserError(f"{path} is damaged, or is not an ONNX model: {first_line(error)[:300]}.") from error


def _image_input(proto: onnx.ModelProto, path: Path) -> tuple[str, Dimensions]:
    weights = {tensor.name for tensor in proto.graph.initializer}
    inputs = [value for value in proto.graph.input if value.name not in weights]
    if len(inputs) != 1:
        raise UserError(f"{path} has {len(inputs)} inputs. Export a model whose only input is a batch of images.")
    kind = inputs[0].type.tensor_type
    shape = tuple(side.dim_value if side.dim_value > 0 else None for side in kind.shape.dim)
    if kind.elem_type != onnx.TensorProto.FLOAT or len(shape) != 4 or (shape[3] in (1, 3) and shape[1] not in (1, 3)):
        found = onnx.helper.printable_type(inputs[0].type), "×".join(str(side or "any") for side in shape)
        raise UserError(f"{path} takes {' of '.join(found)}. Export it for float32 batch×channels×height×width.")
    batch, channels, height, width = (side or 1 for side in shape)
    if channels > MAX_CHANNELS or max(height, width) > MAX_SIZE or batch * channels * height * width > MAX_FIXED_VALUES:
        raise UserError(f"{path} takes an input of {batch}×{channels}×{height}×{width}, which is too large.")
    return inputs[0].name, shape


def _converted(proto: onnx.ModelProto, images: Tensor, *interface: Any) -> tuple[OnnxModel, list[Tensor]]:
    nodes, constants = read_graph(proto)
    model = OnnxModel(regrouped(nodes, constants, [value.name for value in proto.graph.output]), constants, *interface)
    return model, model.rehearse(images)


def _checked_module(proto: onnx.ModelProto, content: bytes, images: Tensor, path: Path, *interface: Any) -> OnnxModel:
    """The converted graph if it is right. Otherwise, a module that hands the whole graph to ONNX Runtime."""
    name, _, outputs, _ = interface
    try:
        wanted = [torch.from_numpy(array) for array in session_of(content).run(None, {name: images.numpy()})]
    except Exception as error:  # ONNX Runtime's exceptions have no base of their own
        size, cause = "×".join(map(str, images.shape)), first_line(error).rpartition(" : ")[2][:300]
        raise UserError(f"ONNX Runtime cannot run {path} on a {size} input: {cause}.") from error
    with contextlib.suppress(Exception):
        model, found = _converted(proto, images, *interface)
        # ONNX Runtime rounds in other places when it fuses a quantised graph, so that one can only be close.
        quantised = any(node.operator.endswith("QuantizeLinear") for node in model.nodes)
        if agree(found, wanted, tolerance=0.25 if quantised else 1e-3):
            return model
    return OnnxModel([Node(WHOLE_GRAPH, (name,), tuple(outputs), alone=content, foreign=True)], {}, *interface)


@torch.no_grad()
def _takes_any_batch(model: OnnxModel, images: Tensor) -> bool:
    """Whether a graph made for one batch size gives one more image the answer that it gives it within the batch."""
    wanted = leaves(model(images))
    try:
        found = leaves(model(torch.cat([images, images[:1]])))
    except NOT_COVERED:
        return False
    wanted = [own[None] if own.ndim < other.ndim else own for own, other in zip(wanted, found, strict=True)]  # squeezed
    extended = [
        own if own.shape == other.shape else torch.cat([own, own[:1]]) for own, other in zip(wanted, found, strict=True)
    ]
    grew = any(own.shape != other.shape for own, other in zip(wanted, found, strict=True))
    return grew and agree(found, extended, tolerance=0.25 if model.unsupported else 1e-3)


def _settled(given: Sequence[int | None], fixed: Dimensions, default: Sequence[int], path: Path) -> list[int]:
    if any(asked and side and asked != side for asked, side in zip(given, fixed, strict=True)):
        takes = "×".join(str(side or "any") for side in fixed)
        raise UserError(f"{path} takes only {takes} images. Drop --size and --channels, or export it again.")
    return [side or asked or usual for asked, side, usual in zip(given, fixed, default, strict=True)]


def open_onnx(path: Path, size: Size | None = None, channels: int | None = None) -> OnnxModel:
    """`size` and `channels` settle the sides that the file leaves open."""
    proto = _read(path)
    name, shape = _image_input(proto, path)
    metadata, outputs = {entry.key: entry.value for entry in proto.metadata_props}, [o.name for o in proto.graph.output]
    card, layout = read_card(metadata, path), read_layout(metadata, len(outputs), path)
    recorded = card.preprocess or default_preprocess(DEFAULT_SIZE)
    channels, *sides = _settled(
        (channels, *(size or (None, None))), shape[1:], (recorded.channels, *recorded.size), path
    )

    images, content = noise(shape[0] or 1, channels, *sides), proto.SerializeToString()
    model = _checked_module(proto, content, images, path, name, shape, outputs, layout).eval()
    model.in_pieces = shape[0] is not None and not _takes_any_batch(model, images)
    model.content, model.digest = content, fingerprint(model)
    preprocess = normalised(recorded.model_copy(update={"size": tuple(sides)}), channels, None, None)
    changes = {"source": Source(name=path.name), "preprocess": preprocess, "trained": "all"}
    set_card(model, card.model_copy(update=changes))
    return model


def original_proto(model: nn.Module, shape: Sequence[int | None] | None = None) -> onnx.ModelProto | None:
    """The user's own file, if it still holds this model and takes inputs of `shape`, in which None means any."""
    if not isinstance(model, OnnxModel) or model.content is None or card_of(model).edits:
        return None
    fits = shape is None or all(own in (None, side) for own, side in zip(model.shape, shape, strict=True))
    return onnx.load_from_string(model.content) if fits and fingerprint(model) == model.digest else None
