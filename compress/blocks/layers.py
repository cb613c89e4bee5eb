"""The parts that blocks and networks are made of."""

from collections.abc import Callable, Sequence

import torch
from pydantic import BaseModel, Field, PositiveInt, field_validator
from torch import Tensor, nn

from compress.errors import check_choice

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "hardswish": nn.Hardswish,
    "hardsigmoid": nn.Hardsigmoid,
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
}


class Block(nn.Module):
    """Stands in for a whole pointwise unit. Its own 1×1 convolutions are never swapped again."""

    class Arguments(BaseModel, extra="forbid", allow_inf_nan=False):
        """What a model folder may pass to the constructor. A block adds its own to those of the unit."""

        inputs: PositiveInt
        outputs: PositiveInt
        stride: tuple[PositiveInt, PositiveInt] = (1, 1)
        act: str | None = None
        batch_norm: bool = True
        eps: float = Field(default=1e-5, gt=0)

        @field_validator("act")
        @classmethod
        def _known(cls, act: str | None) -> str | None:
            return act and check_choice("activation", act, ACTIVATIONS)

    def undecayed(self) -> list[Tensor]:
        """The convolution weights that weight decay must leave alone."""
        return []


class ConvUnit(nn.Module):
    """A convolution, its BatchNorm and its activation. Without BatchNorm, the convolution has a bias."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int = 1,
        stride: int | Sequence[int] = 1,
        groups: int = 1,
        act: str | None = None,
        batch_norm: bool = True,
        eps: float = 1e-5,
    ) -> None:
        super().__init__()
        steps = (stride, stride) if isinstance(stride, int) else (stride[0], stride[1])
        self.conv = nn.Conv2d(inputs, outputs, kernel, steps, kernel // 2, groups=groups, bias=not batch_norm)
        self.norm = nn.BatchNorm2d(outputs, eps) if batch_norm else nn.Identity()
        self.act = ACTIVATIONS[act]() if act else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.norm(self.conv(x)))


class ChannelMap(nn.Module):
    """Output channel i is input channel `index[i]`."""

    index: Tensor

    def __init__(self, index: Sequence[int]) -> None:
        super().__init__()
        self.sources = list(index)  # as plain numbers too, which can be edited on any device
        self.register_buffer("index", torch.tensor(index), persistent=False)  # the model's card records it

    def select(self, inputs: Sequence[int] | None, outputs: Sequence[int] | None) -> None:
        """Keep these outputs, of a map that keeps these of its channels."""
        if outputs is not None:
            self.sources = [self.sources[output] for output in outputs]
        if inputs is not None:
            places = {old: new for new, old in enumerate(inputs)}
            self.sources = [places[source] for source in self.sources]
        self.index = self.index.new_tensor(self.sources)

    def forward(self, x: Tensor) -> Tensor:
        return x.index_select(1, self.index)


class ChannelsLast(nn.Module):
    """Runs a block on N×H×W×C maps, where a linear layer was the pointwise convolution."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, x: Tensor) -> Tensor:
        # A linear layer's output is contiguous, and the code after it may rely on that.
        return self.block(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).contiguous()


def shuffle(x: Tensor, groups: int) -> Tensor:
    """ShuffleNet's channel shuffle, spelt with reshapes because ONNX has no operator for it."""
    batch, _, height, width = x.size()
    return x.view(batch, groups, -1, height, width).transpose(1, 2).reshape(batch, -1, height, width)
