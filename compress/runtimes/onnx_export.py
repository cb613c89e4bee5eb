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


class _SpeltOutShuffle(TorchFunctionMode):
    """The exporter has no rule for nn.ChannelShuffle."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (shuffle if func is torch.channel_shuffle else func)(*args, **kwargs or {})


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
        with warnings.catch_warnings(action="ignore"), _SpeltOutShuffle(), _flattened(model):
            torch.onnx.export(model, (example,), buffer, dynamo=False, opset_version=OPSET, dynamic_axes=axes, **names)  # type: ignore[arg-type]
    except RuntimeError as error:
        raise UserError(f"This model cannot be exported to ONNX: {first_line(error)}.") from error
    proto = onnx.load_from_string(buffer.getvalue())
    card = card_of(model).model_dump_json(include=METADATA)
    onnx.helper.set_model_props(proto, {"compress": card})
    path.write_bytes(proto.SerializeToString())
