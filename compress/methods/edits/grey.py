"""A first layer for grey images."""

from typing import Literal

from torch import Tensor, nn

from compress.card import Edit
from compress.methods.edits.select import Select

GREEN = 1  # the nearest of the three to a colour image's brightness


def _green_alone(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0][:, GREEN : GREEN + 1]


class Grey(Edit):
    """`layer` still gets three colours, and reads one."""

    edit: Literal["grey"] = "grey"

    def apply(self, model: nn.Module) -> None:
        Select(layer=self.layer, inputs=(GREEN,)).apply(model)
        model.get_submodule(self.layer).register_forward_pre_hook(_green_alone)
