"""TCPD, a centre-point detector for infrared images.

Miao, Zhang and Li, "Real-time infrared target detection based on center points",
doi:10.11972/j.issn.1001-9014.2021.06.021. The layers were recovered from the paper's counts: see docs/detection.md.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from compress.blocks.layers import ConvUnit, shuffle
from compress.card import Preprocess, Size
from compress.errors import UserError
from compress.models import zoos

FORMS = ("full", "no-ffm", "no-bsm")
SIDE_STEP = 32  # the backbone's stride, which must divide each side of the input
PRIOR = 0.01  # the score that an untrained map starts at, so that the background does not swamp the focal loss


def upsample(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2.0, mode="bilinear", align_corners=False)


class Backbone(nn.Module):
    """The paper's feature extraction module: ShuffleNetV2 without its last convolution."""

    def __init__(self, shufflenet: nn.Module) -> None:
        super().__init__()
        self.stem = nn.Sequential(shufflenet.get_submodule("conv1"), shufflenet.get_submodule("maxpool"))
        self.stages = nn.ModuleList(shufflenet.get_submodule(f"stage{number}") for number in (2, 3, 4))

    def forward(self, x: Tensor) -> list[Tensor]:
        """The features at strides 4, 8, 16 and 32."""
        features = [self.stem(x)]
        for stage in self.stages:
            features.append(stage(features[-1]))
        return features


class Halve(nn.Module):
    """The paper's Block3: one half of the channels is transformed and added to the other."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            ConvUnit(width, width, act="relu"),
            ConvUnit(width, width, 3, groups=width),
            ConvUnit(width, width, act="relu"),
        )

    def forward(self, x: Tensor) -> Tensor:
        kept, changed = x.chunk(2, dim=1)
        return shuffle(kept + self.branch(changed), 2)


class Suppress(nn.Module):
    """The paper's background suppression module: a mask, trained to find the foreground, gates the features."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mask = nn.Sequential(
            ConvUnit(width, width, 5, groups=width, act="relu"), ConvUnit(width, width, act="relu")
        )
        self.gate = ConvUnit(width, width, act="sigmoid")
        self.foreground = nn.Conv2d(width, 1, 1)


class TCPD(nn.Module):
    """Returns N × (classes + 4) × H/4 × W/4: centre logits, then box width, height and x, y offset in cells."""

    swap_scope = "backbone"

    def __init__(self, shufflenet: nn.Module, widths: tuple[int, int], classes: int, form: str = "full") -> None:
        super().__init__()
        self.backbone = Backbone(shufflenet)
        self.fuse = nn.ModuleList([Halve(widths[1]), Halve(widths[0]), ConvUnit(widths[0], 24, 3, act="relu")])
        self.lateral = form != "no-ffm"
        self.suppress = None if form == "no-bsm" else Suppress(24)
        self.head = nn.Conv2d(24, classes + 4, 3, padding=1)
        with torch.no_grad():
            self.head.weight.normal_(std=0.01)
            self.head.get_parameter("bias").copy_(torch.tensor([-math.log(1 / PRIOR - 1)] * classes + [4, 4, 0.5, 0.5]))
            if self.suppress:
                self.suppress.foreground.get_parameter("bias").fill_(-math.log(1 / PRIOR - 1))

    @torch.no_grad()
    def expect_boxes(self, extent: Tensor) -> None:
        """Start from boxes of this width and height, in cells."""
        self.head.get_parameter("bias")[-4:-2] = extent

    def _maps_and_mask(self, x: Tensor) -> tuple[Tensor, Tensor]:
        *laterals, x = self.backbone(x)
        for step, lateral in zip(self.fuse, reversed(laterals), strict=True):
            x = upsample(step(x))
            if self.lateral:
                x = x + lateral
        if not self.suppress:
            return self.head(x), x
        mask = self.suppress.mask(x)
        return self.head(x * self.suppress.gate(mask)), mask

    def forward(self, x: Tensor) -> Tensor:
        return self._maps_and_mask(x)[0]

    def training_outputs(self, x: Tensor) -> tuple[Tensor, ...]:
        """The maps and, if the model has that head, the foreground logits that only the loss uses."""
        maps, mask = self._maps_and_mask(x)
        return (maps, self.suppress.foreground(mask)) if self.suppress else (maps,)


def build(
    shufflenet: str, widths: tuple[int, int], classes: int | None, size: Size | None, form: str, pretrained: bool
) -> tuple[nn.Module, Preprocess]:
    size = size or (384, 384)
    if size[0] % SIDE_STEP or size[1] % SIDE_STEP:
        near = "x".join(str(SIDE_STEP * max(1, round(side / SIDE_STEP))) for side in size)
        raise UserError(
            f"TCPD needs sides that are multiples of {SIDE_STEP}, not {size[0]}x{size[1]}. Try --size {near}."
        )
    backbone, _ = zoos.from_torchvision(shufflenet, None, size, pretrained)
    return TCPD(backbone, widths, classes or 5, form), Preprocess(size=size, fit="letterbox", padding="edge")
