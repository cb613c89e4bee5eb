"""Small models of the kinds that users bring, as factories."""

import torch
from torch import nn
from torchvision.models import detection, segmentation

from tests.dense_networks import UNet, Yolo, conv
from tests.weights import lively


class Heads(nn.Module):
    """SSD before its decoding and non-maximum suppression."""

    def __init__(self, detector):
        super().__init__()
        self.backbone, self.head = detector.backbone, detector.head

    def forward(self, images):
        return self.head(list(self.backbone(images).values()))


def _alive(model, channels=3, side=64):
    return lively(model, torch.zeros(1, channels, side, side))


def unet():
    return _alive(UNet((16, 32)))


def yolo():
    return _alive(Yolo(8, 3))


def deeplab():
    return _alive(segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None, num_classes=3, aux_loss=False))


def ssdlite():
    return _alive(Heads(detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=3)), side=96)


def grey():
    layers = conv(1, 32, 3, 2, nn.LeakyReLU), conv(32, 48, 3, 2, nn.LeakyReLU), nn.AdaptiveAvgPool2d(1)
    return _alive(nn.Sequential(*layers, nn.Flatten(), nn.Linear(48, 4)), 1)
