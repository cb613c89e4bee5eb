from pathlib import Path

import numpy as np
import pytest
import timm.data
import torch
from PIL import Image, ImageOps
from torchvision.models import MobileNet_V2_Weights

from compress import UserError
from compress.card import Preprocess
from compress.data.pixels import Pixels
from tests.helpers import picture

RANDOM = np.random.default_rng(0)
IMAGES = [RANDOM.integers(0, 256, (*size, 3), np.uint8) for size in RANDOM.integers(9, 120, (25, 2))]


def inputs(sources, **settings):
    return Pixels.decode(sources, Preprocess(**settings)).inputs(torch.arange(len(sources)))


@pytest.mark.parametrize("fit", ["crop", "squash", "border"])
@pytest.mark.parametrize(("size", "crop"), [((32, 32), 0.875), ((31, 31), 0.9), ((24, 40), 0.95), ((32, 32), 1.15)])
def test_inputs_are_timms_own(fit, size, crop):
    mode = "center" if fit == "crop" else fit
    transform = timm.data.create_transform((3, *size), crop_pct=crop, crop_mode=mode, interpolation="bicubic")
    wanted = torch.stack([transform(Image.fromarray(image)) for image in IMAGES])
    torch.testing.assert_close(inputs(IMAGES, size=size, fit=fit, crop=crop, interpolation="bicubic"), wanted)


def test_inputs_are_torchvisions_own():
    transform = MobileNet_V2_Weights.IMAGENET1K_V1.transforms()
    wanted = torch.stack([transform(Image.fromarray(image)) for image in IMAGES[:6]])
    torch.testing.assert_close(inputs(IMAGES[:6], size=(224, 224), crop=224 / 256), wanted)


def test_fit_resizes_and_crops_in_one_step():
    got = inputs(IMAGES, size=(32, 32), crop=0.9, resize="fit", mean=(0,) * 3, std=(1 / 255,) * 3)
    wanted = [np.asarray(ImageOps.fit(Image.fromarray(image), (35, 35), Image.Resampling.BILINEAR)) for image in IMAGES]
    np.testing.assert_allclose(got.permute(0, 2, 3, 1), np.stack(wanted)[:, 1:33, 1:33], atol=1e-3)


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        (Path("a.png"), [81]),  # 0.299 R + 0.587 G + 0.114 B
        (Path("a.png"), [200, 30, 30, 255]),
        (np.full((5, 7, 4), (10, 20, 30, 0), np.uint8), [10, 20, 30, 0]),
        (np.full((5, 7, 6), range(6), np.uint8), [0, 1, 2, 3, 4, 5]),
    ],
)
def test_any_number_of_channels(source, wanted):
    picture(Path("a.png"))
    got = inputs([source], size=(8, 8), mean=(0,) * len(wanted), std=(1 / 255,) * len(wanted))
    assert got.shape == (1, len(wanted), 8, 8) and got[0, :, 4, 4].tolist() == pytest.approx(wanted)


@pytest.mark.parametrize("source", [Path("a.png"), np.zeros((5, 7, 6), np.uint8)])
def test_bands_that_an_image_lacks_are_not_made_up(source):
    picture(Path("a.png"))
    with pytest.raises(UserError, match="5 channels"):
        inputs([source], size=(8, 8), mean=(0,) * 5, std=(1,) * 5)
