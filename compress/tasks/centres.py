"""Boxes as centre points: TCPD's targets, and the decoding that inverts them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from compress.card import Size
from compress.tasks.answers import BOX_CHANNELS, STRIDE, peaks

MAX_DETECTIONS = 100
OBJECTS_AT_ONCE = 128  # each takes a whole map while its kernel is drawn, and a crowded batch has thousands
FOREGROUND_ALPHA, FOREGROUND_SIGMAS = 0.95, 3
MIN_SIGMA = 0.4  # in cells; a narrower kernel would punish a neighbouring cell as much as a distant one


@dataclass(frozen=True)
class Targets:
    """For a batch of N images that holds K objects. Lengths are in cells, and points are (x, y)."""

    centres: Tensor  # N × classes × H × W, exactly 1 at each object's cell
    foreground: Tensor  # N × 1 × H × W
    image: Tensor  # K: which image each object is in
    cell: Tensor  # K × 2: the floor of its centre
    offset: Tensor  # K × 2: its centre, less the cell
    extent: Tensor  # K × 2: its width and height


def _sigma(extent: Tensor, alpha: float) -> Tensor:
    return (alpha * extent / 6).clamp(min=MIN_SIGMA)


def foreground_cells(extents: Tensor) -> Tensor:
    """The area of each object's ellipse, for K × 2 widths and heights in pixels."""
    return math.pi * (FOREGROUND_SIGMAS * _sigma(extents / STRIDE, FOREGROUND_ALPHA)).prod(dim=1)


def _distances(cell: Tensor, extent: Tensor, alpha: float, size: Size) -> Tensor:
    """K × H × W squared distances from each object's cell, in units of its kernel's σ."""
    sigma = _sigma(extent, alpha)
    x, y = (
        ((torch.arange(side, device=cell.device) - cell[:, axis, None]) / sigma[:, axis, None]).square()
        for axis, side in enumerate(size[::-1])
    )
    return y[:, :, None] + x[:, None, :]


def _overlay(planes: Tensor, maps: Tensor, plane: Tensor) -> None:
    """Raise each plane to the maximum of the maps that fall on it."""
    planes.scatter_reduce_(0, plane[:, None, None].expand_as(maps), maps, "amax")


def encode(corners: Tensor, labels: Tensor, classes: int, size: Size, alpha: float = 0.75) -> Targets:
    """Targets for N × M × 4 corners inside inputs of `size` pixels. A label of -1 marks an unused slot."""
    count, cells = len(corners), (size[0] // STRIDE, size[1] // STRIDE)
    image, slot = torch.nonzero(labels >= 0, as_tuple=True)
    low, high = (corners[image, slot] / STRIDE).split(2, dim=1)
    centre, extent = (low + high) / 2, high - low
    cell = centre.floor()
    centres, foreground = centre.new_zeros(count * classes, *cells), centre.new_zeros(count, *cells)
    for start in range(0, len(image), OBJECTS_AT_ONCE):
        some = slice(start, start + OBJECTS_AT_ONCE)
        distances = _distances(cell[some], extent[some], alpha, cells).clamp(max=100)  # further out lie slow denormals
        ellipses = _distances(cell[some], extent[some], FOREGROUND_ALPHA, cells) <= FOREGROUND_SIGMAS**2
        _overlay(centres, torch.exp(-distances / 2), image[some] * classes + labels[image[some], slot[some]])
        _overlay(foreground, ellipses.to(foreground.dtype), image[some])
    return Targets(centres.view(count, classes, *cells), foreground[:, None], image, cell.long(), centre - cell, extent)


def boxes_at(maps: Tensor, image: Tensor, cell: Tensor) -> Tensor:
    """The corners, in cells, that the maps predict at these cells."""
    extent, offset = maps[image, -4:, cell[..., 1], cell[..., 0]].split(2, dim=-1)
    half = extent.abs() / 2
    return torch.cat([cell + offset - half, cell + offset + half], dim=-1)


def most_peaks(maps: Tensor, score: float) -> int:
    """The most detections above `score` in any one image."""
    return max(len(peaks(image, score)) for image in maps.numpy(force=True))


def decode(maps: Tensor, limit: int = MAX_DETECTIONS) -> Tensor:
    """TCPD's output as N × limit × (left, top, right, bottom, score, class), in input pixels and best first.

    A detection is a 3×3 local maximum of a centre map. Rows beyond the last of those have a score of 0.
    """
    maps = torch.as_tensor(maps)
    rows = torch.zeros(len(maps), min(limit, maps[0, :-BOX_CHANNELS].numel()), 6)
    for own, image in zip(rows.numpy(), maps.float().numpy(force=True), strict=True):
        found = peaks(image, limit=limit)
        own[: len(found)] = found
    return rows.to(maps.device)
