"""Finding image files and reading them, with a message that names any that cannot be read."""

import contextlib
import os
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError

from compress.card import Size
from compress.data import decoding
from compress.errors import UserError, first_line

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"}
SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")


def is_junk(name: str) -> bool:
    return name.startswith((".", *SYSTEM_FOLDERS))


def subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_junk(path.name) and path.is_dir())


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted((entry for entry in entries if not is_junk(entry.name)), key=lambda entry: entry.name)
    except OSError as error:
        raise UserError(f"Cannot list the folder {folder}: {error.strerror}.") from error


def find_files(folder: Path, suffixes: Collection[str] = SUFFIXES) -> list[Path]:
    """The files with these suffixes, in any letter case, anywhere below `folder`.

    Links are followed, but never back up the tree, and no folder is read twice.
    """
    found, visited, waiting = [], set(), deque([folder])
    top = folder.resolve()
    while waiting:
        current = waiting.popleft()
        real = current.resolve()
        if real in visited:
            continue
        visited.add(real)
        for entry in _entries(current):
            path = current / entry.name
            wanted = path.suffix.lower() in suffixes
            if entry.is_symlink() and not path.exists():
                if wanted or not path.suffix:  # which may have been a folder
                    raise UserError(f"{path} is a link to {path.readlink()}, which is missing. Mend or remove it.")
            elif entry.is_dir() and entry.is_symlink():
                if not any(place.is_relative_to(path.resolve()) for place in (real, top)):
                    waiting.append(path)  # last, so that a folder is found under its own name if it has one here
            elif entry.is_dir():
                waiting.appendleft(path)
            elif wanted and entry.is_file():
                found.append(path)
    return sorted(found)


@contextlib.contextmanager
def _named(source: Path | np.ndarray) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        if isinstance(source, np.ndarray):
            raise UserError(f"Cannot read an image of shape {source.shape}: {first_line(error)}.") from error
        cause = first_line(error)
        if isinstance(error, UnidentifiedImageError) and source.suffix.lower() in (".tif", ".tiff"):
            cause = "it is damaged, or holds doubles, float colours or many bands, which can be read only from an .npz"
        raise UserError(f"Cannot read the image {source}: {cause}. Repair or remove it.") from error


@dataclass(frozen=True)
class Header:
    size: Size  # as displayed
    orientation: int  # EXIF's, from 1 to 8. From 5 on, the stored rows are displayed as columns.


def read_header(path: Path) -> Header:
    with _named(path), decoding.opened(path) as image:
        orientation = decoding.orientation(image)
        turned = orientation > 4 and image.format != "TIFF"  # Pillow gives a TIFF's size as displayed
        return Header((image.width, image.height) if turned else (image.height, image.width), orientation)


def displayed_size(path: Path) -> Size:
    return read_header(path).size


def read_pixels(source: Path | np.ndarray, stretch: str = "robust", channels: int = 3) -> np.ndarray:
    """H × W × `channels` bytes. `stretch` is the rule for deeper samples."""
    with _named(source):
        return decoding.decode(source, stretch, channels)


def read_image(source: Path | np.ndarray, stretch: str = "robust") -> Image.Image:
    """8-bit RGB, as a viewer would show it."""
    return Image.fromarray(read_pixels(source, stretch))
