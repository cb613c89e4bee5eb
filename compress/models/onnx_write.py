"""A module as an ONNX graph, by the TorchScript exporter: one second for MobileNetV2, where the default takes ten."""

import io
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from compress.blocks import resampling
from compress.blocks.layers import shuffle
from compress.card import card_of
from compress.errors import UserError, first_line
from compress.models.onnx_metadata import metadata_for
from compress.models.probe import run_once
from compress.outputs import leaves, names

OPSET = 17
INPUT = "images"
ADAPTIVE_POOLS = F.adaptive_avg_pool2d, F.adaptive_max_pool2d
OTHER_MODES = "area", "nearest-exact"  # of resizing, than those that the exporter has


def _conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """With "same" padding in numbers, since ONNX Runtime refuses that word in a dilated convolution."""
    if padding == "same":
        gaps = np.broadcast_to(dilation, 2).tolist()
        rows, columns = (gap * (int(side) - 1) for gap, side in zip(gaps, weight.shape[2:], strict=True))
        padding = rows // 2, columns // 2
        if rows % 2 or columns % 2:  # PyTorch puts the odd one at the end
            input = F.pad(input, (0, columns % 2, 0, rows % 2))
    return torch.conv2d(input, weight, bias, stride, padding, dilation, groups)


class _Rewrites(TorchFunctionMode):
    """Calls that the exporter cannot take as they are written."""

    def __init__(self, batch: int | None) -> None:
        super().__init__()
        self.batch = batch

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.channel_shuffle:  # it has no rule for this
            func = shuffle
        elif func is torch.conv2d:
            func = _conv2d
        elif func in ADAPTIVE_POOLS and args[0].ndim == 4 and not resampling.has_even_windows(*args[:2]):
            func = partial(resampling.adaptive_pool, func is F.adaptive_avg_pool2d)
        elif func is F.interpolate and args[0].ndim == 4 and (kwargs["mode"] in OTHER_MODES or kwargs["antialias"]):
            func = resampling.interpolate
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


def to_onnx(
    model: nn.Module, example: Tensor, *, any_batch: bool = False, any_size: bool = False, fold: bool = True
) -> onnx.ModelProto:
    """Its metadata holds the preprocessing and the class names. `fold` merges BatchNorm into the convolutions."""
    outputs, buffer = run_once(model, example), io.BytesIO()
    axes = {name: {0: "batch"} if any_batch else {} for name in (INPUT, *names(outputs))}
    if any_size:
        axes[INPUT] |= {2: "height", 3: "width"}
    options: dict[str, Any] = {"input_names": [INPUT], "output_names": names(outputs), "dynamic_axes": axes}
    options |= {"dynamo": False, "opset_version": OPSET, "do_constant_folding": fold}
    rewrites = _Rewrites(len(example) if any_batch else None)
    inner = model.module if isinstance(model, nn.DataParallel) else model  # the exporter refuses the wrapper
    quiet = patch("torch._C._jit_onnx_log", create=True)  # no option stops a failure from printing the whole graph
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"), quiet, rewrites, _flattened(inner):
            torch.onnx.export(inner, (example.clone(),), buffer, **options)  # type: ignore[arg-type]
    except RuntimeError as error:
        raise UserError(f"This model cannot be exported to ONNX: {first_line(error)}.") from error
    proto = onnx.load_from_string(buffer.getvalue())
    onnx.helper.set_model_props(proto, metadata_for(card_of(model), outputs))
    return proto
