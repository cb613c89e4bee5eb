"""Removing a block."""

from typing import Literal

from torch import nn

from compress.card import Edit


class Remove(Edit):
    """The module `layer` gives out what it is given."""

    edit: Literal["remove"] = "remove"

    def apply(self, model: nn.Module) -> None:
        training = model.get_submodule(self.layer).training
        model.set_submodule(self.layer, nn.Identity().train(training), strict=True)
