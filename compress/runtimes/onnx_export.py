"""ONNX files, by the TorchScript exporter: it takes one second for MobileNetV2, where the default one takes ten."""

import io
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from compress.blocks.layers import shuffle
from compress.card import card_of
from compress.errors import UserError, first_line
from compress.outputs import leaves

OPSET = 17
METADATA = {"task", "preprocess", "class_names"}  # what an exported model carries of its card


class _Rewrites(TorchFunctionMode):
    """Calls that the exporter cannot take as they are written."""

    def __init__(self, batch: int | None) -> None:
        super().__init__()
        self.batch = batch

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.channel_shuffle:  # it has no rule for this
            func = shuffle
        elif func in (Tensor.view, Tensor.reshape, torch.reshape) and len(args) > 1:
            # In x.view(len(x), -1) the batch size is a plain number, which would be written into the file.
            x, sizes = args[0], args[1] if isinstance(args[1], tuple | list) else args[1:]
            if x.ndim and sizes and type(sizes[0]) is int and sizes[0] == self.batch == len(x):
                args = x, (x.size(0), *sizes[1:])
        return func(*args, **kwargs or {})


def _flattened(model: nn.Module) -> AbstractContextManager[object]:
    """A hook, since a wrapper would put its own name into that of every node. TorchScript takes no hooks."""
    if isinstance(model, torch.jit.ScriptModule):
        return nullcontext()
    return model.register_forward_hook(lambda module, inputs, outputs: tuple(leaves(outputs)))


def export_onnx(model: nn.Module, example: Tensor, outputs: list[str], path: Path, *, any_batch: bool) -> None:
    """The file's metadata holds the preprocessing and the class names."""
    import onnx

    buffer, axes = io.BytesIO(), {name: {0: "batch"} for name in ("images", *outputs)} if any_batch else None
    names = {"input_names": ["images"], "output_names": outputs}
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            _Rewrites(len(example) if any_batch else None),
            _flattened(model),
        ):
            torch.onnx.export(
                model, (example.clone(),), buffer, dynamo=False, opset_version=OPSET, dynamic_axes=axes, **names
            )  # type: ignore[arg-type]
    except RuntimeError as error:
        raise UserError(f"This model cannot be exported to ONNX: {first_line(error)}.") from error
    proto = onnx.load_from_string(buffer.getvalue())
    for number, node in enumerate(proto.graph.node):  # int8 leaves nodes in float by name
        node.name = node.name or f"{node.op_type}_{number}"
    card = card_of(model).model_dump_json(include=METADATA)
    onnx.helper.set_model_props(proto, {"compress": card})
    path.write_bytes(proto.SerializeToString())
