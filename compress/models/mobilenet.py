"""MobileNetV1 and V2: timm's, and the forms for 32 px images that the Ghost paper uses."""

from typing import cast

from torch import Tensor, nn

from compress.blocks.layers import ConvUnit
from compress.card import Preprocess, Size
from compress.models import zoos

# Expansion, width, repeats and stride. The second stage has stride 2 in the ImageNet form.
V2_CIFAR_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 1),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


class InvertedResidual(nn.Module):
    """Unlike the ImageNet form's, it always expands, and keeps its shortcut when the width changes."""

    def __init__(self, inputs: int, outputs: int, expansion: int, stride: int) -> None:
        super().__init__()
        hidden = inputs * expansion
        self.expand = ConvUnit(inputs, hidden, act="relu")
        self.depthwise = ConvUnit(hidden, hidden, 3, stride, groups=hidden, act="relu")
        self.project = ConvUnit(hidden, outputs)
        self.shortcut: nn.Module | None = None
        if stride == 1:
            self.shortcut = nn.Identity() if inputs == outputs else ConvUnit(inputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        y = self.project(self.depthwise(self.expand(x)))
        return y if self.shortcut is None else y + self.shortcut(x)


class CifarMobileNetV2(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        width = 32
        self.stem = ConvUnit(3, width, 3, act="relu")
        self.blocks = nn.Sequential()
        for expansion, outputs, repeats, stride in V2_CIFAR_STAGES:
            for repeat in range(repeats):
                self.blocks.append(InvertedResidual(width, outputs, expansion, 1 if repeat else stride))
                width = outputs
        self.head = ConvUnit(width, 1280, act="relu")
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.classifier = nn.Linear(1280, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.pool(self.head(self.blocks(self.stem(x)))).flatten(1))


def v1(classes: int | None, size: Size | None, form: str, pretrained: bool) -> tuple[nn.Module, Preprocess]:
    model, preprocess = zoos.from_timm("mobilenetv1_100.ra4_e3600_r224_in1k", classes, size, pretrained)
    if form == "imagenet":
        return model, preprocess
    cast(nn.Conv2d, model.conv_stem).stride = (1, 1)
    return model, preprocess.model_copy(update={"size": size or (32, 32), "crop": 1.0})


def v2(classes: int | None, size: Size | None, form: str, pretrained: bool) -> tuple[nn.Module, Preprocess]:
    if form == "imagenet":
        return zoos.from_timm("mobilenetv2_100.ra_in1k", classes, size, pretrained)
    if pretrained:
        raise zoos.no_weights("MobileNetV2's CIFAR form")
    return CifarMobileNetV2(classes or 1000), Preprocess(size=size or (32, 32))
