"""Finding image files and reading them, with a message that names any that cannot be read."""

import os
import re
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from compress.card import Size
from compress.data import bands, decoding
from compress.errors import UserError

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


def _links_to_folder(link: Path, wanted: bool) -> bool:
    """A dead link is an error, unless it is named like a file of some other kind."""
    if not link.exists() and (wanted or not re.fullmatch(r"\.[A-Za-z]\w{0,7}", link.suffix)):
        raise UserError(f"{link} is a link to {link.readlink()}, which is missing. Mend or remove it.")
    return link.is_dir()


def find_files(folder: Path, suffixes: Collection[str] = SUFFIXES) -> list[Path]:
    """The files with these suffixes, in any letter case, anywhere below `folder`.

    Links are followed, but never back up the tree, and no folder is read twice.
    """
    found, visited, waiting = [], set(), deque([folder])
    top, endings = folder.resolve(), tuple(suffixes)
    while waiting:
        current = waiting.popleft()
        real = current.resolve()
        if real in visited:
            continue
        visited.add(real)
        for entry in _entries(current):
            wanted = entry.name.lower().endswith(endings)
            if entry.is_symlink() and _links_to_folder(link := current / entry.name, wanted):
                leads_up = real.is_relative_to(link.resolve()) or top.is_relative_to(link.resolve())
                if not leads_up:
                    waiting.append(link)  # last, so that a folder is found under its own name if it has one here
            elif entry.is_dir(follow_symlinks=False):
                waiting.appendleft(current / entry.name)
            elif wanted and entry.is_file():
                found.append(current / entry.name)
    return sorted(found)


@dataclass(frozen=True)
class Header:
    size: Size  # as displayed
    orientation: int  # EXIF's, from 1 to 8. From 5 on, the stored rows are displayed as columns.


def read_header(path: Path) -> Header:
    with decoding.named(path):
        if bands.is_beyond_pillow(path):
            return Header(bands.size_of(path), 1)
        with decoding.opened(path) as image:
            orientation, (width, height) = decoding.orientation(image), image.size
            turned = orientation > 4 and image.format != "TIFF"  # Pillow gives a TIFF's size as displayed
    return Header((width, height) if turned else (height, width), orientation)


def displayed_size(path: Path) -> Size:
    return read_header(path).size


def read_pixels(source: decoding.Source, stretch: str = "robust", channels: int = 3) -> np.ndarray:
    """H × W × `channels` bytes. `stretch` is the rule for deeper samples."""
    with decoding.named(source):
        return decoding.decode(source, stretch, channels)


def read_image(source: decoding.Source, stretch: str = "robust") -> Image.Image:
    """8-bit RGB, as a viewer would show it."""
    return Image.fromarray(read_pixels(source, stretch))
