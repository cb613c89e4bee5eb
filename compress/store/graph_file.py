"""The ONNX graph by which a folder opens when no name rebuilds its network. It holds no code."""

import contextlib
from pathlib import Path

import torch
from torch import nn

from compress.card import Card, example_for, preprocess_of
from compress.errors import UserError
from compress.graph.trace import trace
from compress.models.onnx_file import open_onnx, original_proto
from compress.models.onnx_write import to_onnx
from compress.models.probe import agree, noise, run_once

OTHER_SIZES = ((32, 64), (1, 3))  # added to the height and the width, to see whether a graph holds at any size


def _other_inputs(model: nn.Module) -> list[torch.Tensor]:
    preprocess, inputs = preprocess_of(model), []
    for taller, wider in OTHER_SIZES:
        images = noise(1, preprocess.channels, preprocess.size[0] + taller, preprocess.size[1] + wider)
        with contextlib.suppress(UserError):
            run_once(model, images)
            inputs.append(images)
    return inputs


def _write_checked(model: nn.Module, path: Path, other_inputs: list[torch.Tensor]) -> None:
    example = example_for(model)
    path.write_bytes(to_onnx(model, example, any_size=bool(other_inputs), fold=False).SerializeToString())
    reopened = open_onnx(path)
    if other_inputs and reopened.unsupported:
        raise UserError(f"At any size, its ONNX graph needs {reopened.unsupported}.")
    for images in (noise(2, *example.shape[1:], seed=1), *other_inputs):
        if not agree(run_once(reopened, images), run_once(model, images)):
            raise UserError("Its ONNX graph gives other outputs than it does.")


def write_graph(model: nn.Module, path: Path) -> None:
    """For any size if the graph proves right at others, and else for the recorded one. `model` is in float32."""
    if proto := original_proto(model):
        path.write_bytes(proto.SerializeToString())
        return
    trace(model, example_for(model))  # refuses a model that branches on values: the exporter would keep one branch
    if other_inputs := _other_inputs(model):
        with contextlib.suppress(UserError):
            return _write_checked(model, path, other_inputs)
    _write_checked(model, path, [])


def read_graph(path: Path, card: Card) -> nn.Module:
    assert card.preprocess
    model = open_onnx(path, card.preprocess.size, card.preprocess.channels)
    if not model.unsupported:
        model.content = None  # the other runtimes do better with an export that is made for them
    return model
