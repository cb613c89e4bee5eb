"""A smaller input."""

from dataclasses import dataclass
from typing import Any, Literal

import torch.nn.functional as F
from torch import Tensor, nn

from compress.card import Edit, Side, Size, card_of, preprocess_of, update_card


def reduced(images: Tensor, size: Size) -> Tensor:
    return F.interpolate(images, size, mode="bilinear", align_corners=False)


def takes_batches_of(model: nn.Module, parent: nn.Module) -> bool:
    """A resized detector does not: its maps and its boxes are smaller too."""
    return card_of(model).task != "detect" or preprocess_of(model).size == preprocess_of(parent).size


@dataclass(frozen=True)
class _Reduce:
    before: Size
    after: Size

    def __call__(self, model: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if not inputs or not isinstance(inputs[0], Tensor) or tuple(inputs[0].shape[-2:]) != self.before:
            return None
        return reduced(inputs[0], self.after), *inputs[1:]


class Resize(Edit):
    """The model's input size becomes `after`.

    If it `reduces` a batch of the size `before` by itself, the loaders of the model that it came from still serve it.
    """

    edit: Literal["resize"] = "resize"
    layer: Literal[""] = ""
    before: tuple[Side, Side]
    after: tuple[Side, Side]
    reduces: bool = True

    def apply(self, model: nn.Module) -> None:
        if self.reduces:
            model.register_forward_pre_hook(_Reduce(self.before, self.after))
        if preprocess := card_of(model).preprocess:
            update_card(model, preprocess=preprocess.model_copy(update={"size": self.after}))
