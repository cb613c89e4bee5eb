"""A user's own model file."""

from torch import nn


def tiny():
    def unit(inputs, outputs, kernel=1, **options):
        conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False, **options)
        return conv, nn.BatchNorm2d(outputs), nn.ReLU()

    layers = *unit(3, 16, 3, stride=2), *unit(16, 64), *unit(64, 64, 3, groups=64), *unit(64, 32), *unit(32, 64)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 3))


class Viewing(nn.Module):
    """Flattens a map with view(), which channels-last tensors refuse."""

    def __init__(self):
        super().__init__()
        self.maps, self.classifier = tiny()[:9], nn.Linear(64 * 8 * 8, 3)

    def forward(self, x):
        return self.classifier(self.maps(x).view(len(x), -1))
