import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageOps

from compress import UserError
from compress.card import Preprocess
from compress.data import decoding, pixels
from compress.data.images import displayed_size, find_files, read_image, read_pixels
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
    monkeypatch.setattr(decoding, "MAX_PIXELS", 1000)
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


@pytest.mark.parametrize("name", ["a.png", "a.tiff", "a.webp"])
@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_has_the_size_and_pixels_that_pillow_displays(name, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)).save(name, exif=exif, lossless=True)
    with Image.open(name) as image:
        wanted = np.asarray(ImageOps.exif_transpose(image))
    assert displayed_size(Path(name)) == wanted.shape[:2] == ((6, 4) if 5 <= orientation <= 8 else (4, 6))
    np.testing.assert_array_equal(read_image(Path(name)), wanted)


def scene():
    rows, columns = np.mgrid[:32, :40]
    return 7000 + 30 * rows + 20 * columns + np.random.default_rng(0).normal(0, 5, rows.shape)


@pytest.mark.parametrize(
    ("name", "dtype", "defects"),
    [("a.png", np.uint16, (65535, 0, 16383)), ("a.tiff", np.float32, (np.nan, np.inf, -9999))],
)
def test_defective_pixels_change_nothing(name, dtype, defects):
    clean = scene().astype(dtype)
    faulty, places = clean.copy(), ([5, 5, 31], [7, 8, 0])
    faulty[places] = defects
    Image.fromarray(faulty).save(name)
    difference = np.abs(read_pixels(Path(name), channels=1).astype(int) - read_pixels(clean, channels=1))[..., 0]
    assert difference[places].max() < 10
    difference[places] = 0
    assert not difference.any()


@pytest.mark.parametrize("target", [[[1, 1]], np.ones((2, 2)), np.outer([0.25, 1, 0.25], [0.25, 1, 0.25])])
def test_a_small_hot_target_keeps_its_contrast(target):
    frame, target = np.random.default_rng(0).normal(7000, 5, (256, 320)), np.array(target)
    frame[100 : 100 + len(target), 50 : 50 + target.shape[1]] += 2000 * target
    frame[7, 7] = 65535
    levels = read_pixels(frame.astype(np.uint16), channels=1)
    assert levels[99:104, 49:54].max() == 255 and levels[:90].max() < 30


def test_min_max_spans_the_extreme_pixels():
    frame = np.full((3, 3), 2000, np.uint16)
    frame[0] = 1000, 1400, 6100
    assert read_pixels(frame, "min-max", 1)[:2, :, 0].tolist() == [[0, 20, 255], [50, 50, 50]]


def write_png(path, samples):
    def chunk(kind, content):
        return struct.pack(">I4s", len(content), kind) + content + struct.pack(">I", zlib.crc32(kind + content))

    height, width, bands = samples.shape
    header = struct.pack(">2I5B", width, height, 16, {2: 4, 3: 2, 4: 6}[bands], 0, 0, 0)
    rows = samples.astype(">u2").view(np.uint8).reshape(height, -1)
    above = np.vstack([np.zeros_like(rows[:1]), rows[:-1]])
    filtered = np.hstack([np.full((height, 1), 2, np.uint8), rows - above])  # filter 2 is "up"
    chunks = chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(filtered.tobytes())), chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


DEEP_WRITERS = {
    "rgb.png": write_png,
    "rgba.png": lambda path, rgb: write_png(path, np.dstack([rgb, np.full(rgb.shape[:2], 65535)])),
    "little.tif": lambda path, rgb: tifffile.imwrite(path, rgb, rowsperstrip=5),
    "big.tif": lambda path, rgb: tifffile.imwrite(path, rgb, byteorder=">", tile=(16, 16)),
    "deflated.tif": lambda path, rgb: tifffile.imwrite(path, rgb, byteorder=">", compression="zlib", predictor=True),
    "a.ppm": lambda path, rgb: path.write_bytes(b"P6 40 32 65535\n" + rgb.astype(">u2").tobytes()),
}


@pytest.mark.parametrize("name", DEEP_WRITERS)
def test_sixteen_bit_colour_keeps_its_depth(name):
    rgb = np.dstack([scene(), scene() + 100, scene()[::-1]]).astype(np.uint16)
    DEEP_WRITERS[name](Path(name), rgb)
    np.testing.assert_array_equal(read_pixels(Path(name)), read_pixels(rgb))
    np.testing.assert_allclose(read_pixels(rgb), (rgb - rgb.min()) / np.ptp(rgb) * 255, atol=5)
    np.testing.assert_allclose(read_pixels(Path(name), "min-max"), rgb >> 8, atol=name.endswith("ppm"))


@pytest.mark.parametrize(
    ("bands", "dtype", "photometric", "planarconfig"),
    [
        (1, np.float64, "minisblack", None),
        (3, np.float32, "rgb", "contig"),
        (3, np.uint16, "rgb", "separate"),
        (4, np.uint16, "rgb", "contig"),
        (4, np.uint16, "minisblack", "contig"),
        (6, np.uint16, "minisblack", "separate"),
    ],
)
def test_scientific_tiffs_read_as_their_arrays_do(bands, dtype, photometric, planarconfig):
    samples = np.dstack([scene() + 50 * band for band in range(bands)]).astype(dtype)
    stored = samples.transpose(2, 0, 1) if planarconfig == "separate" else samples.squeeze()
    tifffile.imwrite("a.tif", stored, photometric=photometric, planarconfig=planarconfig)
    assert displayed_size(Path("a.tif")) == (32, 40)
    np.testing.assert_array_equal(read_pixels(Path("a.tif"), channels=bands), read_pixels(samples, channels=bands))


def test_sixteen_bit_grey_with_alpha():
    grey = scene().astype(np.uint16)
    write_png(Path("a.png"), np.dstack([grey, np.full(grey.shape, 65535)]))
    np.testing.assert_array_equal(read_pixels(Path("a.png")), read_pixels(grey))


def test_what_cannot_be_read_whole_is_refused():
    pages = [Image.new("L", (4, 4), level) for level in (0, 99)]
    for name in ("pages.tiff", "frames.gif", "preview.mpo"):
        pages[0].save(name, save_all=True, append_images=pages[1:])
    Image.fromarray(np.full((4, 4), np.nan, np.float32)).save("nan.tiff")
    tifffile.imwrite("doubles.tif", np.zeros((30, 8, 8)))
    Path("cut.tif").write_bytes(Path("doubles.tif").read_bytes()[:30])
    for name, cause in {
        "pages.tiff": "pages",
        "frames.gif": "frames",
        "nan.tiff": "finite",
        "doubles.tif": "pages",
        "cut.tif": "Repair",
    }.items():
        with pytest.raises(UserError, match=f"{name}: .*{cause}"):
            read_image(Path(name))
    assert read_image(Path("preview.mpo")).size == (4, 4)


def test_links_are_followed_but_no_folder_is_read_twice():
    for path in ("set/b/1.png", "outside/2.png", "beside.png"):
        picture(Path(path))
    links = {"a": "b", "b/up": "..", "b/top": "../..", "c": "../outside", "c/back": "../set", "d": "../outside"}
    for link, target in links.items():
        Path("set", link).symlink_to(target)
    assert find_files(Path("set")) == [Path("set/b/1.png"), Path("set/c/2.png")]
    Path("set/gone").symlink_to("unmounted")
    with pytest.raises(UserError, match="gone is a link to unmounted"):
        find_files(Path("set"))
