"""Putting a block in the place of a pointwise unit."""

from typing import Any, Literal, Self

from pydantic import field_validator, model_validator
from torch import nn

from compress.blocks import BLOCKS
from compress.blocks.layers import ChannelsLast
from compress.card import Edit
from compress.errors import check_choice


class Replace(Edit):
    """A block takes the place of the convolution or linear `layer`, and absorbs its BatchNorm and activation."""

    edit: Literal["replace"] = "replace"
    absorbed: tuple[str, ...]
    block: str
    arguments: dict[str, Any]

    @field_validator("arguments")
    @classmethod
    def _from_version_1(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        """Its folders say "no BatchNorm" with an `eps` of null."""
        if "eps" in arguments and arguments["eps"] is None:
            return {name: value for name, value in arguments.items() if name != "eps"} | {"batch_norm": False}
        return arguments

    @model_validator(mode="after")
    def _check(self) -> Self:
        BLOCKS[check_choice("block", self.block, BLOCKS)].Arguments.model_validate(self.arguments)
        return self

    def apply(self, model: nn.Module) -> None:
        layer = model.get_submodule(self.layer)
        block: nn.Module = BLOCKS[self.block](**self.arguments)
        if isinstance(layer, nn.Linear):
            block = ChannelsLast(block)
        for name in self.absorbed:
            model.set_submodule(name, nn.Identity(), strict=True)
        model.set_submodule(self.layer, block.to(layer.get_parameter("weight")).train(layer.training))
