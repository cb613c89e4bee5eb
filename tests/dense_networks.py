"""A segmenter and a detector as users write them. The benchmarks time them too."""

import torch
import torch.nn.functional as F
from torch import nn


def conv(inputs, outputs, kernel=1, stride=1, act=nn.SiLU):
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), act())


class UNet(nn.Module):
    def __init__(self, widths=(16, 32, 64, 128), classes=2, channels=3):
        super().__init__()

        def double(inputs, outputs):
            return nn.Sequential(conv(inputs, outputs, 3, act=nn.ReLU), conv(outputs, outputs, 3, act=nn.ReLU))

        narrow, wide = widths[-2::-1], widths[:0:-1]
        self.down = nn.ModuleList(map(double, (channels, *widths[:-1]), widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, 2) for pair in zip(wide, narrow, strict=True))
        self.merge = nn.ModuleList(double(2 * width, width) for width in narrow)
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x):
        skips = []
        for stage in self.down:
            x = stage(F.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for up, merge, skip in zip(self.up, self.merge, skips[-2::-1], strict=True):
            x = merge(torch.cat([skip, up(x)], 1))
        return self.head(x)


class Partial(nn.Module):
    """A cross-stage partial block: half of the channels pass through bottlenecks, and every step is kept."""

    def __init__(self, inputs, outputs, depth=1, residual=True):
        super().__init__()
        half, self.residual = outputs // 2, residual
        self.enter, self.leave = conv(inputs, outputs), conv((2 + depth) * half, outputs)
        self.steps = nn.ModuleList(nn.Sequential(conv(half, half, 3), conv(half, half, 3)) for _ in range(depth))

    def forward(self, x):
        parts = list(self.enter(x).chunk(2, 1))
        for step in self.steps:
            parts.append(parts[-1] + step(parts[-1]) if self.residual else step(parts[-1]))
        return self.leave(torch.cat(parts, 1))


class Pyramid(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.enter, self.leave = conv(width, width // 2), conv(2 * width, width)

    def forward(self, x):
        parts = [self.enter(x)]
        for _ in range(3):
            parts.append(F.max_pool2d(parts[-1], 5, 1, 2))
        return self.leave(torch.cat(parts, 1))


class Yolo(nn.Module):
    """In the style of YOLOv8. It returns N × (box centre and size, class scores) × anchors, and each level's maps."""

    BINS, STRIDES = 16, (8, 16, 32)

    def __init__(self, width=16, classes=8):
        super().__init__()
        a, b, c, d = (width << power for power in range(1, 5))
        self.classes = classes
        self.small = nn.Sequential(
            conv(3, width, 3, 2), conv(width, a, 3, 2), Partial(a, a), conv(a, b, 3, 2), Partial(b, b, 2)
        )
        self.medium = nn.Sequential(conv(b, c, 3, 2), Partial(c, c, 2))
        self.large = nn.Sequential(conv(c, d, 3, 2), Partial(d, d), Pyramid(d))
        necks = (d + c, c), (c + b, b), (b + c, c), (c + d, d)
        self.neck = nn.ModuleList(Partial(*widths, residual=False) for widths in necks)
        self.reduce = nn.ModuleList([conv(b, b, 3, 2), conv(c, c, 3, 2)])

        def heads(outputs):
            return nn.ModuleList(
                nn.Sequential(conv(each, b, 3), conv(b, b, 3), nn.Conv2d(b, outputs, 1)) for each in (b, c, d)
            )

        self.boxes, self.scores = heads(4 * self.BINS), heads(classes)
        self.expectation = nn.Conv2d(self.BINS, 1, 1, bias=False).requires_grad_(False)
        self.expectation.weight.copy_(torch.arange(self.BINS).view(1, -1, 1, 1))

    def decode(self, maps):
        centres, strides = [], []
        for level, stride in zip(maps, self.STRIDES, strict=True):
            rows, columns = torch.meshgrid(*(torch.arange(side) + 0.5 for side in level.shape[2:]), indexing="ij")
            centres.append(torch.stack([columns, rows]).flatten(1))
            strides.append(torch.full((rows.numel(),), float(stride)))
        centres, strides = torch.cat(centres, 1), torch.cat(strides)
        bins, scores = torch.cat([level.flatten(2) for level in maps], 2).split([4 * self.BINS, self.classes], 1)
        count, _, anchors = bins.shape
        sides = self.expectation(bins.view(count, 4, self.BINS, anchors).transpose(2, 1).softmax(1))
        before, after = sides.view(count, 4, anchors).chunk(2, 1)
        low, high = centres - before, centres + after
        return torch.cat([torch.cat([(low + high) / 2, high - low], 1) * strides, scores.sigmoid()], 1)

    def forward(self, x):
        small = self.small(x)
        medium = self.medium(small)
        large = self.large(medium)
        medium = self.neck[0](torch.cat([F.interpolate(large, scale_factor=2.0), medium], 1))
        small = self.neck[1](torch.cat([F.interpolate(medium, scale_factor=2.0), small], 1))
        medium = self.neck[2](torch.cat([self.reduce[0](small), medium], 1))
        large = self.neck[3](torch.cat([self.reduce[1](medium), large], 1))
        levels = zip((small, medium, large), self.boxes, self.scores, strict=True)
        maps = [torch.cat([boxes(level), scores(level)], 1) for level, boxes, scores in levels]
        return self.decode(maps), maps
