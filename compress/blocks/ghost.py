"""Ghost, Ghost-PE and Ghost-PC blocks.

Xu, Ding, Lv, Li and Sun, "Optimized pointwise convolution operation by Ghost blocks", doi:10.3934/era.2023161.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from compress.blocks.layers import Block, ChannelMap, ConvUnit


class Ghost(Block):
    """Half of the channels come from a 1×1 convolution, and the rest from a depthwise one over those."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        stride: Sequence[int] = (1, 1),
        act: str | None = None,
        eps: float | None = 1e-5,
        kernel: int = 1,
        index: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        half = (outputs + 1) // 2
        self.main = ConvUnit(inputs, half, stride=stride, act=act, eps=eps)
        self.cheap = ConvUnit(half, half, kernel, groups=half, act=act, eps=eps)
        # BatchNorm cancels the scale of a lone weight, so one that starts near zero gets an exploding gradient.
        nn.init.dirac_(self.cheap.conv.weight, groups=half)
        order = list(index or range(outputs))
        self.order = nn.Identity() if order == list(range(2 * half)) else ChannelMap(order)

    def halves(self, main: Tensor, cheap: Tensor) -> tuple[Tensor, Tensor]:
        return main, cheap

    def forward(self, x: Tensor) -> Tensor:
        main = self.main(x)
        return self.order(torch.cat(self.halves(main, self.cheap(main)), dim=1))

    def undecayed(self) -> list[Tensor]:
        return [self.cheap.conv.weight]


class GhostPE(Ghost):
    """For expansions: the cheap half is gated by the mean of `main`, and added to it."""

    def __init__(self, inputs: int, outputs: int, offset: float = 0.0, gated: bool = True, **options: object) -> None:
        super().__init__(inputs, outputs, **options)  # type: ignore[arg-type]
        half = self.main.conv.out_channels
        self.offset = offset
        self.gate = nn.Conv2d(half, half, 1, groups=half, bias=False) if gated else None
        if self.gate:
            nn.init.zeros_(self.gate.weight)

    def halves(self, main: Tensor, cheap: Tensor) -> tuple[Tensor, Tensor]:
        if not self.gate:
            return main, self.offset * cheap + main
        gate = self.gate(F.adaptive_avg_pool2d(main, 1))
        if self.offset:
            gate = gate + self.offset
        return main, gate * cheap + main

    def undecayed(self) -> list[Tensor]:
        return [*super().undecayed(), *([self.gate.weight] if self.gate else [])]


class GhostPC(GhostPE):
    """For projections: `cheap` is added to both halves of Ghost-PE. Inferred from the paper's prose."""

    def halves(self, main: Tensor, cheap: Tensor) -> tuple[Tensor, Tensor]:
        main, mixed = super().halves(main, cheap)
        return main + cheap, mixed + cheap
