"""From an image file or array to bytes, as a viewer would show it.

It needs only NumPy and Pillow, and tifffile for what `bands` reads. Exported packages carry it, so its imports are
relative. Faults are raised as OSError or ValueError, which `named` turns into a message.
"""

import contextlib
import itertools
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageSequence

from ..errors import UserError, first_line
from .bands import is_beyond_pillow, read_bands
from .stretching import stretched

MAX_PIXELS = 120_000_000
MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # by the number of channels
TRANSPOSITIONS = {  # by EXIF orientation: what turns the stored pixels into the displayed ones
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PREVIEW_OR_MASK = 0b101  # the bits of a TIFF's NewSubfileType that say that it is no page of its own
Source = Path | np.ndarray | Image.Image
FAULTS = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)


@contextlib.contextmanager
def named(source: Source) -> Iterator[None]:
    try:
        yield
    except FAULTS as error:
        if isinstance(source, Path):
            raise UserError(f"Cannot read the image {source}: {first_line(error)}. Repair or remove it.") from error
        kind = f"shape {source.shape}" if isinstance(source, np.ndarray) else f"mode {source.mode}"
        raise UserError(f"Cannot read an image of {kind}: {first_line(error)}.") from error


def is_page(image: Image.Image) -> bool:
    """Whether the frame that the image is at is one in its own right."""
    return image.format != "TIFF" or not image.getexif().get(ExifTags.Base.NewSubfileType, 0) & _PREVIEW_OR_MASK


def has_more_pages(image: Image.Image) -> bool:
    if image.format == "MPO" or not getattr(image, "is_animated", False):  # a camera's JPEG with its preview
        return False
    if image.format != "TIFF":
        return True
    try:
        return any(map(is_page, itertools.islice(ImageSequence.Iterator(image), 1, None)))
    except TypeError:  # Pillow's word for a page that is cut off
        return True
    finally:
        image.seek(0)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """The image with only its header read."""
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        image = Image.open(path)
    with image:
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
        if has_more_pages(image):
            raise ValueError("it has several pages or frames, each of which needs a file of its own")
        yield image


def orientation(image: Image.Image) -> int:
    """The EXIF orientation in the header, from 1 to 8."""
    stated = Image.Image.getexif(image).get(ExifTags.Base.Orientation)  # PNG's own method would decode it all
    return int(stated) if stated in TRANSPOSITIONS else 1


def _displayed(image: Image.Image) -> Image.Image:
    turn = None if image.format == "TIFF" else TRANSPOSITIONS.get(orientation(image))  # Pillow turns a TIFF itself
    image.load()
    return image if turn is None else image.transpose(turn)


def _raw_mode(image: Image.Image) -> str:
    """Pillow's name for the layout of the samples in the file."""
    arguments = image.tile[0].args if image.tile else None  # type: ignore[attr-defined]
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _unpacked(path: Path, raw_mode: str) -> np.ndarray:
    """The file's samples, taken to be laid out as `raw_mode`."""
    with opened(path) as image:
        tiles = []
        for tile in image.tile:  # type: ignore[attr-defined]
            if tile.codec_name == "ppm":
                tiles.append(tile._replace(codec_name="raw", args=raw_mode))
            else:
                tiles.append(tile._replace(args=(raw_mode, *tile.args[1:]) if image.format == "TIFF" else raw_mode))
        image.tile = tiles  # type: ignore[attr-defined]
        return np.asarray(_displayed(image))


def _deep_colour(image: Image.Image, path: Path) -> np.ndarray | None:
    """All 16 bits of an RGB or RGBA file, or None for any other.

    Pillow keeps only the high byte of such samples. Told that they have the other byte order, it keeps the low one.
    """
    if image.mode not in ("RGB", "RGBA"):
        return None
    bands, _, depth = _raw_mode(image).partition(";")
    if image.format == "PPM" and image.tile[0].codec_name == "ppm" and image.tile[0].args[-1] > 255:  # type: ignore[attr-defined]
        depth = "16B"
    if depth not in ("16B", "16L", "16N") or bands == "RGBa":
        return None
    if bands == "LA":  # its four bytes are grey and alpha, each with the high byte first
        return np.ascontiguousarray(_unpacked(path, "RGBA")).view(">u2")[..., [0, 0, 0, 1]]
    first, second = _unpacked(path, f"{bands};16B"), _unpacked(path, f"{bands};16L")
    big_endian = depth == "16B" or (depth == "16N" and sys.byteorder == "big")
    high, low = (first, second) if big_endian else (second, first)
    return high.astype(np.uint16) << 8 | low


def _in_bytes(image: Image.Image, stretch: str) -> Image.Image:
    displayed = _displayed(image)
    if displayed.mode.startswith(("I", "F")):  # thermal values span a narrow range, which convert() would clip
        return Image.fromarray(stretched(np.asarray(displayed), stretch))
    return displayed


def _from_file(path: Path, stretch: str, channels: int) -> Image.Image:
    with opened(path) as image:
        deep = None if stretch == "min-max" else _deep_colour(image, path)
        if deep is not None:
            if deep.shape[2] == channels == 4 and deep[..., 3].max() < 0xFFFF:  # never opaque, so a band, not alpha
                return Image.fromarray(stretched(deep, stretch))
            alpha = (deep[..., 3:] >> 8).astype(np.uint8)
            return Image.fromarray(np.dstack([stretched(deep[..., :3], stretch), alpha]))
        return _in_bytes(image, stretch).copy()


def _converted(image: Image.Image, channels: int) -> np.ndarray:
    if channels not in MODES:
        raise ValueError(f"the model takes {channels} channels, and it has {len(image.getbands())}")
    if image.has_transparency_data and channels != 4:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.atleast_3d(np.asarray(image.convert(MODES[channels])))


def decode(source: Source, stretch: str = "robust", channels: int = 3) -> np.ndarray:
    """H × W × `channels` bytes: grey for 1, RGB for 3, RGBA for 4, or else the bands of a source that has as many."""
    if isinstance(source, Image.Image):
        return _converted(_in_bytes(source, stretch), channels)
    if not isinstance(source, np.ndarray):
        if not is_beyond_pillow(source):
            return _converted(_from_file(source, stretch, channels), channels)
        source = read_bands(source, channels)
    values = np.atleast_3d(source if source.dtype == np.uint8 else stretched(source, stretch))
    bands = values.shape[2]
    if bands == channels:
        return values
    if bands not in MODES or channels not in MODES:
        raise ValueError(f"the model takes {channels} channels, and it has {bands}")
    return _converted(Image.fromarray(values[..., 0] if bands == 1 else values), channels)
