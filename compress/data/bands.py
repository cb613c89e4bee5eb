"""The TIFF files of science and remote sensing, which Pillow cannot read whole: many bands, planes, or doubles."""

import contextlib
import itertools
import struct
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

MAX_SAMPLES = 480_000_000
RGB = 2  # TIFF's photometric interpretation


def is_beyond_pillow(path: Path) -> bool:
    if path.suffix.lower() not in (".tif", ".tiff"):
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(path)
    except UnidentifiedImageError:
        return True
    with image:
        tags = image.getexif() if image.format == "TIFF" else {}
        bands = tags.get(ExifTags.Base.SamplesPerPixel, 1)
        in_planes = bands > 1 and tags.get(ExifTags.Base.PlanarConfiguration) == 2
        is_deep = np.max(tags.get(ExifTags.Base.BitsPerSample, 8)) > 8
        return bands > len(image.getbands()) or bool(in_planes and is_deep)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        import tifffile

        with tifffile.TiffFile(path) as file:
            yield file
    except (struct.error, zlib.error, LookupError, ImportError) as error:  # the last is for a codec that is missing
        raise ValueError(str(error)) from error


def _pages(file: Any) -> Iterator[Any]:
    """But for previews and masks."""
    for page in (each.aspage() for each in file.pages):
        if page.is_reduced or page.is_mask:
            continue
        if page.size > MAX_SAMPLES:
            raise ValueError(f"it has more than {MAX_SAMPLES:,} samples")
        is_plain = page.dtype is not None and page.dtype.kind in "uif" and page.imagedepth == 1
        if not is_plain or page.tags.valueof("Orientation", 1) != 1:
            raise ValueError("its bands must be upright, flat and of real numbers")
        yield page


def _only_page(file: Any) -> Any:
    pages = list(_pages(file))
    if len(pages) != 1:
        raise ValueError(f"it has {len(pages)} pages, and each image needs a file of its own")
    return pages[0]


def _is_cut_off(file: Any) -> bool:
    """Whether the last page that was found points to another, which tifffile only logs."""
    file.filehandle.seek(file.pages.next_page_offset)
    return file.filehandle.read(file.tiff.offsetsize) != bytes(file.tiff.offsetsize)


def _samples(page: Any, channels: int) -> np.ndarray:
    samples = page.asarray()
    samples = np.moveaxis(samples, 0, -1) if page.axes.startswith("S") else np.atleast_3d(samples)
    if page.photometric == RGB and channels in (1, 3):
        return samples[..., :3]
    if samples.shape[2] not in (1, 3, channels):
        raise ValueError(f"the model takes {channels} channels, and it has {samples.shape[2]} bands")
    return samples


def has_more_pages(path: Path) -> bool:
    with _opened(path) as file:
        found = len(list(itertools.islice(_pages(file), 2)))
        return found > 1 or (found == 1 and _is_cut_off(file))


def size_of(path: Path) -> tuple[int, int]:
    with _opened(path) as file:
        page = _only_page(file)
        return page.imagelength, page.imagewidth


def read_bands(path: Path, channels: int) -> np.ndarray:
    """H × W × bands. A model that takes colours gets those of an RGB file, without the bands after them."""
    with _opened(path) as file:
        return _samples(_only_page(file), channels)


def read_pages(path: Path, channels: int) -> Iterator[np.ndarray]:
    """As `read_bands`, for each page in turn."""
    with _opened(path) as file:
        for page in _pages(file):
            yield _samples(page, channels)
        if _is_cut_off(file):
            raise ValueError("the next page is missing")
