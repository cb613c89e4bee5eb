"""Small networks with what real ones contain. Each `MIDDLES` entry takes and gives 32 channels."""

import torch
import torch.nn.functional as F
from timm.layers import BlurPool2d, EcaModule, EvoNorm2dS0, LayerNorm2d, MixedConv2d, ScaledStdConv2d
from timm.models.convnext import ConvNeXtBlock
from timm.models.ghostnet import GhostModule
from torch import nn
from torchvision.ops import FrozenBatchNorm2d


def unit(inputs, outputs, kernel=1, stride=1, act=nn.ReLU):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), act())


class Code(nn.Module):
    """`function(self, x)`, with these attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


class C2f(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.half_width = half = outputs // 2
        self.first, self.last = unit(inputs, 2 * half, act=nn.SiLU), unit(3 * half, outputs, act=nn.SiLU)
        self.branch = nn.Sequential(unit(half, half, 3, act=nn.SiLU), unit(half, half, 3, act=nn.SiLU))

    def forward(self, x):
        kept, changed = self.first(x).split((self.half_width, self.half_width), 1)
        return self.last(torch.cat([kept, changed, changed + self.branch(changed)], 1))


class Yolo(nn.Module):
    """Two scales, whose heads are decoded into boxes and scores."""

    def __init__(self, classes=3, bins=8):
        super().__init__()
        self.classes, self.bins = classes, bins
        self.stages = nn.ModuleList(nn.Sequential(unit(width, 32, 3, 2), C2f(32, 32)) for width in (3, 32))
        self.heads = nn.ModuleList(
            nn.Sequential(unit(32, 32, 3), nn.Conv2d(32, 4 * bins + classes, 1)) for _ in self.stages
        )

    def forward(self, x):
        maps = [head(x := stage(x)) for stage, head in zip(self.stages, self.heads, strict=True)]
        boxes, scores = torch.cat([each.flatten(2) for each in maps], 2).split((4 * self.bins, self.classes), 1)
        shares = boxes.view(len(x), 4, self.bins, -1).softmax(2)
        distances = (shares * torch.arange(self.bins).view(-1, 1)).sum(2)
        return torch.cat([distances, scores.sigmoid()], 1), maps


class UNet(nn.Module):
    def __init__(self, channels=1):
        super().__init__()
        self.down, self.bottom = unit(channels, 32, 3), nn.Sequential(nn.MaxPool2d(2), unit(32, 64), unit(64, 64, 3))
        self.up, self.merge = nn.ConvTranspose2d(64, 32, 2, 2), unit(64, 32, 3)
        self.head = nn.Conv2d(32, 2, 1)

    def forward(self, x):
        skip = self.down(x)
        return {"mask": self.head(self.merge(torch.cat([skip, self.up(self.bottom(skip))], 1)))}


def _uneven(self, x):
    narrow, wide = x.split(self.sizes, 1)
    return torch.cat([self.conv(narrow), wide], 1)


def _sliced(self, x):
    return torch.cat([self.conv(x[:, : self.bound]), x[:, self.bound :]], 1)


def _prelu(slopes):
    prelu = nn.PReLU(slopes)
    nn.init.uniform_(prelu.weight)
    return prelu


def _frozen():
    norm = FrozenBatchNorm2d(32)
    norm.weight.uniform_(0.5, 2), norm.running_mean.normal_()
    return norm


def _blend(self, x):
    paths = torch.stack([x, self.conv(x)], 1)
    return (paths * paths.mean((3, 4), keepdim=True).softmax(1)).sum(1)


# Pruning through these leaves the other channels exactly as they were.
MIDDLES = {
    "activations": lambda: nn.Sequential(nn.LeakyReLU(), nn.Mish(), nn.ELU(), nn.Softplus(), nn.Hardshrink(0.1)),
    "prelu": lambda: nn.Sequential(nn.BatchNorm2d(32), _prelu(32), _prelu(1)),
    "instance norm": lambda: nn.Sequential(nn.InstanceNorm2d(32, affine=True), nn.GroupNorm(32, 32)),
    "frozen norm": _frozen,
    "transposed": lambda: nn.ConvTranspose2d(32, 32, 3, 2, 1, 1),
    "transposed in groups": lambda: nn.ConvTranspose2d(32, 32, 2, 2, groups=2),
    "transposed depthwise": lambda: nn.ConvTranspose2d(32, 32, 4, 2, 1, groups=32),
    "pixel shuffle": lambda: nn.Sequential(nn.Conv2d(32, 128, 1), nn.PixelShuffle(2)),
    "pixel unshuffle": lambda: nn.Sequential(nn.PixelUnshuffle(2), nn.Conv2d(128, 32, 1)),
    "reflection": lambda: nn.Conv2d(32, 32, 3, padding=1, padding_mode="reflect"),
    "blur": lambda: BlurPool2d(32),
    "layer scale": lambda: Code(lambda self, x: x * self.gamma.view(1, -1, 1, 1), gamma=nn.Parameter(torch.rand(32))),
    "uneven split": lambda: Code(_uneven, sizes=[12, 20], conv=nn.Conv2d(12, 12, 3, padding=1)),
    "uneven slices": lambda: Code(_sliced, bound=20, conv=nn.Conv2d(20, 20, 3, padding=1)),
    "mixed kernels": lambda: MixedConv2d(32, 32, [3, 5, 7], depthwise=True),
    "ghost module": lambda: nn.Sequential(GhostModule(32, 63), nn.Conv2d(63, 32, 1)),
    "c2f": lambda: C2f(32, 32),
    "stacked paths": lambda: Code(_blend, conv=nn.Conv2d(32, 32, 1)),
    "called twice": lambda: Code(lambda self, x: self.conv(self.conv(x).relu()), conv=nn.Conv2d(32, 32, 1)),
    "channels last": lambda: Code(lambda self, x: self.fc(x.movedim(1, 3)).movedim(3, 1), fc=nn.Linear(32, 32)),
}
# These take a statistic across channels, which changes with those that are left.
MIXING = {
    "group norm": lambda: nn.GroupNorm(4, 32),
    "layer norm": lambda: LayerNorm2d(32),
    "eca": lambda: EcaModule(32),
    "convnext": lambda: ConvNeXtBlock(32, ls_init_value=1.0),
    "convnext v2": lambda: ConvNeXtBlock(32, use_grn=True),
    "standardised weights": lambda: ScaledStdConv2d(32, 32, 3),
    "spatial attention": lambda: Code(lambda self, x: x * F.sigmoid(x.amax(1, keepdim=True)).expand_as(x)),
    "evonorm": lambda: EvoNorm2dS0(32, groups=4),
    "groups that equal a width by chance": lambda: nn.Sequential(
        EvoNorm2dS0(32, groups=32), nn.Conv2d(32, 16, 1), EvoNorm2dS0(16, groups=4), nn.Conv2d(16, 32, 1)
    ),
}
