"""Finding image files, and reading them as a viewer would show them."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from compress.card import Size
from compress.errors import UserError, first_line

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"}
MAX_PIXELS = 120_000_000


def is_junk(name: str) -> bool:
    return name.startswith((".", "__MACOSX"))


def subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not is_junk(path.name))


def find_files(folder: Path, suffixes: set[str] = SUFFIXES) -> list[Path]:
    """The files with these suffixes, in any letter case, anywhere below `folder`."""
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not is_junk(name)]
        paths = (Path(parent, name) for name in names if not is_junk(name))
        found += [path for path in paths if path.suffix.lower() in suffixes]
    return sorted(found)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(path)
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"Cannot read the image {path}: {first_line(error)}. Repair or remove it.") from error


def displayed_size(path: Path) -> Size:
    """Height and width after EXIF rotation, from the file's header."""
    with _opened(path) as image:
        turned = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1) > 4  # PNG's own method decodes it all
        return (image.width, image.height) if turned else (image.height, image.width)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # 16-bit thermal values span a narrow range, which convert() would clip
        values = np.asarray(image, dtype=np.float32)
        image = Image.fromarray(np.rint((values - values.min()) * (255 / (np.ptp(values) or 1))).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def read_image(source: Path | np.ndarray) -> Image.Image:
    """8-bit RGB. A deeper image is stretched from its own minimum to its own maximum."""
    if isinstance(source, np.ndarray):
        return _to_rgb(Image.fromarray(source))
    with _opened(source) as image:
        return _to_rgb(ImageOps.exif_transpose(image))
