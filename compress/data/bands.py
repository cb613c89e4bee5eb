"""The TIFF files of science and remote sensing, which Pillow cannot read whole: many bands, planes, or doubles."""

import contextlib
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
def _page(path: Path) -> Iterator[Any]:
    import tifffile

    try:
        with tifffile.TiffFile(path) as file:
            pages = [page for page in file.pages if not (page.aspage().is_reduced or page.aspage().is_mask)]
            if len(pages) != 1:
                raise ValueError(f"it has {len(pages)} pages, and each image needs a file of its own")
            page = pages[0].aspage()
            if page.size > MAX_SAMPLES:
                raise ValueError(f"it has more than {MAX_SAMPLES:,} samples")
            is_plain = page.dtype is not None and page.dtype.kind in "uif" and page.imagedepth == 1
            if not is_plain or page.tags.valueof("Orientation", 1) != 1:
                raise ValueError("its bands must be upright, flat and of real numbers")
            yield page
    except (struct.error, zlib.error, LookupError, ImportError) as error:  # the last is for a codec that is missing
        raise ValueError(str(error)) from error


def size_of(path: Path) -> tuple[int, int]:
    with _page(path) as page:
        return page.imagelength, page.imagewidth


def read_bands(path: Path, channels: int) -> np.ndarray:
    """H × W × bands. A model that takes colours gets those of an RGB file, without the bands after them."""
    with _page(path) as page:
        samples = page.asarray()
        samples = np.moveaxis(samples, 0, -1) if page.axes.startswith("S") else np.atleast_3d(samples)
        if page.photometric == RGB and channels in (1, 3):
            return samples[..., :3]
        if samples.shape[2] not in (1, 3, channels):
            raise ValueError(f"the model takes {channels} channels, and it has {samples.shape[2]} bands")
        return samples
