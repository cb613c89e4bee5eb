"""Ghost, Ghost-PE and Ghost-PC blocks.

Xu, Ding, Lv, Li and Sun, "Optimized pointwise convolution operation by Ghost blocks", doi:10.3934/era.2023161.
"""

from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt
from torch import Tensor, nn

from compress.blocks.layers import Block, ChannelMap, ConvUnit


class Ghost(Block):
    """Half of the channels come from a 1×1 convolution, and the rest from a depthwise one over those."""

    class Arguments(Block.Arguments):
        kernel: Literal[1, 3, 5] = 1
        index: list[NonNegativeInt] | None = None

    def __init__(
        self,
        inputs: int,
        outputs: int,
        stride: Sequence[int] = (1, 1),
        act: str | None = None,
        batch_norm: bool = True,
        eps: float = 1e-5,
        kernel: int = 1,
        index: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        half = (outputs + 1) // 2
        self.main = ConvUnit(inputs, half, stride=stride, act=act, batch_norm=batch_norm, eps=eps)
        self.cheap = ConvUnit(half, half, kernel, groups=half, act=act, batch_norm=batch_norm, eps=eps)
        order = list(index or range(outputs))
        if sorted(order) != list(range(outputs)):
            raise ValueError(f"a block's index must hold each of its {outputs} channels once")
        self.order = nn.Identity() if order == list(range(2 * half)) else ChannelMap(order)
        self.gate: nn.Conv2d | None = None
        self.offset, self.bounded = 0.0, False
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Only what starts otherwise than in PyTorch's own layers."""
        # BatchNorm cancels the scale of a lone weight, so one that starts near zero gets an exploding gradient.
        nn.init.dirac_(self.cheap.conv.weight, groups=self.cheap.conv.groups)
        if self.gate:
            nn.init.zeros_(self.gate.weight)

    @staticmethod
    def mix(main: Tensor, cheap: Tensor, gate: Tensor | float) -> tuple[Tensor, Tensor]:
        """The halves of the output. It must be linear in each argument: the training kernels are made from it."""
        return main, cheap

    def _gate(self, main: Tensor) -> Tensor | float:
        if not self.gate:
            return self.offset
        mean = F.adaptive_avg_pool2d(main, 1)
        gate = self.gate(mean.tanh() if self.bounded else mean)
        return gate + self.offset if self.offset else gate

    def forward(self, x: Tensor) -> Tensor:
        main = self.main(x)
        return self.order(torch.cat(self.mix(main, self.cheap(main), self._gate(main)), dim=1))

    def undecayed(self) -> list[Tensor]:
        return [self.cheap.conv.weight, *([self.gate.weight] if self.gate else [])]


class GhostPE(Ghost):
    """For expansions: the cheap half is gated by the mean of `main`, and added to it.

    The paper's gate makes the block quadratic in its input. Without BatchNorm to keep that small, a chain of blocks
    overflows, so a `bounded` gate takes the tanh of the mean.
    """

    class Arguments(Ghost.Arguments):
        offset: float = 0.0
        gated: bool = True
        bounded: bool = False

    def __init__(
        self, inputs: int, outputs: int, offset: float = 0.0, gated: bool = True, bounded: bool = False, **options: Any
    ) -> None:
        super().__init__(inputs, outputs, **options)
        half = self.main.conv.out_channels
        self.offset, self.bounded = offset, bounded
        if gated:
            self.gate = nn.Conv2d(half, half, 1, groups=half, bias=False)
            self.reset_parameters()

    @staticmethod
    def mix(main: Tensor, cheap: Tensor, gate: Tensor | float) -> tuple[Tensor, Tensor]:
        return main, gate * cheap + main


class GhostPC(GhostPE):
    """For projections: `cheap` is added to both halves of Ghost-PE. Inferred from the paper's prose."""

    @staticmethod
    def mix(main: Tensor, cheap: Tensor, gate: Tensor | float) -> tuple[Tensor, Tensor]:
        main, mixed = GhostPE.mix(main, cheap, gate)
        return main + cheap, mixed + cheap
