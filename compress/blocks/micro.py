"""The Micro-factorized pointwise convolution.

Li et al., "MicroNet: Improving Image Recognition with Extremely Low FLOPs", ICCV 2021.
"""

from collections.abc import Sequence

from pydantic import PositiveInt
from torch import Tensor

from compress.blocks.layers import Block, ConvUnit, shuffle


class Micro(Block):
    """Two grouped 1×1 convolutions through a narrow hidden width, with a channel shuffle between them."""

    class Arguments(Block.Arguments):
        hidden: PositiveInt
        groups: PositiveInt = 2

    def __init__(
        self,
        inputs: int,
        outputs: int,
        hidden: int,
        groups: int = 2,
        stride: Sequence[int] = (1, 1),
        act: str | None = None,
        batch_norm: bool = True,
        eps: float = 1e-5,
    ) -> None:
        super().__init__()
        self.groups = groups
        self.squeeze = ConvUnit(inputs, hidden, stride=stride, groups=groups, batch_norm=batch_norm, eps=eps)
        self.expand = ConvUnit(hidden, outputs, groups=groups, act=act, batch_norm=batch_norm, eps=eps)

    def forward(self, x: Tensor) -> Tensor:
        return self.expand(shuffle(self.squeeze(x), self.groups))
