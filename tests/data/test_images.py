from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from compress import UserError
from compress.card import Preprocess
from compress.data import images, pixels
from compress.data.images import displayed_size, read_image
from compress.data.pixels import Pixels
from tests.helpers import picture


@pytest.mark.parametrize("name", ["deep.png", "deep.tiff"])
def test_sixteen_bit_images_keep_their_contrast(name):
    Image.fromarray(np.array([[7000, 7500, 9000]], np.uint16)).save(name)
    assert np.asarray(read_image(Path(name)))[0, :, 0].tolist() == [0, 64, 255]


def test_exif_orientation_is_applied():
    image, exif = Image.new("RGB", (40, 20)), Image.Exif()
    image.paste("white", (0, 0, 20, 20))
    exif[0x0112] = 6
    image.save("turned.jpg", exif=exif)
    shown = np.asarray(read_image(Path("turned.jpg")))
    assert shown.shape[:2] == displayed_size(Path("turned.jpg")) == (40, 20)
    assert shown[5].min() > 200 > shown[35].max()


@pytest.mark.parametrize(("mode", "name"), [("L", "a.png"), ("P", "a.png"), ("RGBA", "a.png"), ("CMYK", "a.JPG")])
def test_every_mode_reads_as_displayed(mode, name):
    Image.new("RGB", (8, 8), (102, 102, 102)).convert(mode).save(name)
    np.testing.assert_allclose(read_image(Path(name)), np.full((8, 8, 3), 102), atol=2)


def test_a_truncated_or_enormous_image_is_named(monkeypatch):
    path = picture(Path("cut.png"))
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    with pytest.raises(UserError, match=r"cut.png.*more than 1,000 pixels"):
        read_image(path)
    picture(path, size=(30, 30)).write_bytes(path.read_bytes()[:60])
    with pytest.raises(UserError, match="cut.png"):
        Pixels.decode([path], Preprocess(size=(8, 8)))


def test_a_set_larger_than_memory_gives_the_same_inputs(monkeypatch):
    sources = list(np.random.default_rng(0).integers(0, 256, (5, 12, 9, 3), np.uint8))
    held = Pixels.decode(sources, Preprocess(size=(8, 8)))
    monkeypatch.setattr(pixels, "MEMORY_BYTES", 100)
    paged = Pixels.decode(sources, Preprocess(size=(8, 8)))
    assert isinstance(paged.canvases, np.memmap) and paged.inputs(torch.arange(5)).equal(held.inputs(torch.arange(5)))
