"""From boxes as they were annotated to boxes on the image as it is displayed."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from compress.card import Size
from compress.data.dataset import Box, Corners
from compress.data.images import Header, read_header
from compress.errors import UserError

Extent = tuple[float, float]  # height, width
OVERHANG = 1.05  # annotators let boxes run a little past the edge


def enclosing(points: Iterable[Sequence[float]]) -> Corners:
    xs, ys = zip(*points, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def clean_boxes(boxes: Iterable[Box], size: Size, notes: Counter[str]) -> tuple[Box, ...]:
    """Clip boxes to their image and drop the empty ones, counting both."""
    kept = []
    for box in boxes:
        limits = (size[1], size[0]) * 2
        left, top, right, bottom = (min(max(edge, 0), limit) for edge, limit in zip(box.corners, limits, strict=True))
        if not (right > left and bottom > top and all(map(math.isfinite, box.corners))):
            notes["boxes dropped, having no area inside the image"] += 1
            continue
        clipped = (left, top, right, bottom)
        notes["boxes clipped to the image"] += max(abs(a - b) for a, b in zip(clipped, box.corners, strict=True)) > 0.01
        kept.append(replace(box, corners=clipped))
    return tuple(kept)


def _all_inside(boxes: Sequence[Box], size: Extent) -> bool:
    return all(box.corners[2] <= OVERHANG * size[1] and box.corners[3] <= OVERHANG * size[0] for box in boxes)


def _same_shape(first: Extent, second: Extent) -> bool:
    """Whether one is the other resized, but for the rounding of the smaller one's sides."""
    small, large = sorted((first, second), key=max)
    scale = max(small) / max(large)
    return all(abs(side * scale - rounded) <= 1 for side, rounded in zip(large, small, strict=True))


def _moved(box: Box, stated: Extent, orientation: int, size: Size) -> Box:
    """From a frame of the `stated` size, through an EXIF orientation, to a frame of `size`."""
    left, top, right, bottom = box.corners
    xs, ys = (left / stated[1], right / stated[1]), (top / stated[0], bottom / stated[0])
    if orientation > 4:
        xs, ys = ys, xs
    if orientation in (2, 3, 6, 7):
        xs = 1 - xs[1], 1 - xs[0]
    if orientation in (3, 4, 7, 8):
        ys = 1 - ys[1], 1 - ys[0]
    corners = xs[0] * size[1], ys[0] * size[0], xs[1] * size[1], ys[1] * size[0]
    left, top, right, bottom = (round(edge, 6) for edge in corners)
    return replace(box, corners=(left, top, right, bottom))


def _as_displayed(boxes: Sequence[Box], stated: Extent, header: Header, notes: Counter[str]) -> Sequence[Box] | None:
    """None if the stated size does not tell where the boxes belong."""
    if not boxes or not all(side > 0 for side in stated) or stated == header.size:
        return boxes
    if not _all_inside(boxes, stated) and _all_inside(boxes, header.size):
        notes["stated sizes ignored, the boxes fitting only the image itself"] += 1
        return boxes
    if _same_shape(stated, header.size):
        notes["images resized since they were annotated, with their boxes scaled to match"] += 1
        return [_moved(box, stated, 1, header.size) for box in boxes]
    if header.orientation > 4 and _same_shape(stated, (header.size[1], header.size[0])):
        notes["images annotated without their EXIF rotation, with their boxes turned to match"] += 1
        return [_moved(box, stated, header.orientation, header.size) for box in boxes]
    return None


def placed(boxes: Sequence[Box], image: Path, stated: Extent, origin: Path, notes: Counter[str]) -> tuple[Box, ...]:
    """The boxes on `image`, to which the file `origin` gives the `stated` size, or 0 for none."""
    header = read_header(image)
    displayed = _as_displayed(boxes, stated, header, notes)
    if displayed is None:
        raise UserError(
            f"{origin} gives {image.name} a size of {stated[1]:g}×{stated[0]:g}, but it is "
            f"{header.size[1]}×{header.size[0]}: it may have been cropped, padded, stretched or turned since. "
            "Use the image that was annotated, or correct the size if the boxes are right."
        )
    return clean_boxes(displayed, header.size, notes)
