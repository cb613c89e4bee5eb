"""Removing and reordering channels."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeInt
from torch import nn

from compress.card import MAX_CLASSES, Edit
from compress.graph.selection import keep, selector_for


def _each_once(channels: tuple[int, ...]) -> tuple[int, ...]:
    if len(set(channels)) < len(channels):
        raise ValueError("a channel is named twice")
    return channels


def _each_once_or_a_new_head(channels: tuple[int, ...]) -> tuple[int, ...]:
    """An output layer for other classes starts with a copy of its first filter for each."""
    copies = channels.count(0)
    if copies > MAX_CLASSES:
        raise ValueError(f"an output layer has at most {MAX_CLASSES:,} classes")
    _each_once(channels[max(0, copies - 1) :])
    return channels


Indices = Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)]
Channels = Annotated[Indices, AfterValidator(_each_once)]
Width = NonNegativeInt | tuple[NonNegativeInt, ...]


class Select(Edit):
    """`layer` keeps these of its input and output channels, in this order. None keeps all."""

    edit: Literal["select"] = "select"
    inputs: Channels | None = None
    outputs: Annotated[Indices, AfterValidator(_each_once_or_a_new_head)] | None = None

    def apply(self, model: nn.Module) -> None:
        layer = model.get_submodule(self.layer)
        selector = selector_for(layer)
        if selector is None:
            raise TypeError(f"'{self.layer}' is a {type(layer).__name__}, which has no channels to select")
        linear_layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
        if self.inputs and hasattr(model, "reset_classifier") and [layer] == linear_layers[-1:]:
            for name in ("num_features", "head_hidden_size"):  # timm builds a new classifier from these
                if getattr(model, name, None) == layer.in_features:
                    setattr(model, name, len(self.inputs))
        selector(layer, self.inputs, self.outputs)


class SelectTensors(Edit):
    """Parameters and buffers that `layer` applies in its own code, such as a layer scale, keep these channels."""

    edit: Literal["select-tensors"] = "select-tensors"
    axes: dict[str, NonNegativeInt]  # by the tensor's name
    channels: Channels

    def apply(self, model: nn.Module) -> None:
        for name, axis in self.axes.items():
            keep(model.get_submodule(self.layer), [name], axis, self.channels)


class SetWidths(Edit):
    """Attributes by which `layer` splits, slices or reshapes its maps take new values."""

    edit: Literal["set-widths"] = "set-widths"
    widths: dict[str, Width]

    def apply(self, model: nn.Module) -> None:
        layer = model.get_submodule(self.layer)
        for name, width in self.widths.items():
            if name not in width_attributes(layer):
                raise AttributeError(f"'{self.layer}' has no width called '{name}'")
            setattr(layer, name, type(getattr(layer, name))(width))


def width_attributes(module: nn.Module) -> dict[str, Width]:
    """The attributes that could be widths: whole numbers, and lists or tuples of them."""
    found: dict[str, Width] = {}
    for name, value in vars(module).items():
        if type(value) is int:
            found[name] = value
        elif type(value) in (list, tuple) and value and all(type(item) is int for item in value):
            found[name] = tuple(value)
    return found
