"""Augmentation of a whole batch at once, on the batch's device. Random numbers come from the CPU."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from compress.card import Size


def uniform(generator: Generator, low: float, high: float, *shape: int) -> Tensor:
    return torch.empty(shape).uniform_(low, high, generator=generator)


@dataclass(frozen=True)
class Views:
    """One view of each image: a point p of the canvas lands at (p - centre) × scale + size / 2. Points are (x, y)."""

    size: Size
    centre: Tensor  # N × 2
    scale: Tensor  # N × 2, with a negative x for a mirror image

    @staticmethod
    def random_scale(generator: Generator, count: int, zoom: tuple[float, float], mirror: bool) -> Tensor:
        low, high = torch.tensor(zoom).log().tolist()
        scale = uniform(generator, low, high, count, 1).exp().repeat(1, 2)
        if mirror:
            scale[:, 0] *= torch.where(uniform(generator, 0, 1, count) < 0.5, -1, 1)
        return scale

    def images(self, canvases: Tensor) -> Tensor:
        """Black where a view leaves its canvas."""
        extent = torch.tensor(self.size[::-1])
        # Whole-pixel corners keep an unzoomed view as sharp as the images that the model is scored on.
        canvas = torch.tensor(canvases.shape[:1:-1])
        theta = torch.cat(
            [torch.diag_embed(extent / self.scale / canvas), (2 * self._snapped() / canvas - 1)[..., None]], dim=2
        )
        grid = F.affine_grid(theta.to(canvases.device), [len(canvases), 1, *self.size], align_corners=False)
        return F.grid_sample(canvases, grid, align_corners=False)

    def boxes(self, corners: Tensor) -> Tensor:
        """N × M × 4 corners, moved into the views but not clipped to them."""
        points = corners.unflatten(-1, (2, 2)) - self._snapped()[:, None, None]
        points = points * self.scale[:, None, None] + torch.tensor(self.size[::-1]) / 2
        return torch.cat([points.amin(dim=2), points.amax(dim=2)], dim=-1)

    def _snapped(self) -> Tensor:
        half = torch.tensor(self.size[::-1]) / 2
        return (self.centre - half).round() + half


def jitter(images: Tensor, strength: float, generator: Generator) -> Tensor:
    """Random saturation, contrast and brightness for images from 0 to 255."""
    if not strength:
        return images
    factors = uniform(generator, 1 - strength, 1 + strength, 3, len(images), 1, 1, 1).to(images.device)
    grey = images.mean(dim=1, keepdim=True)
    images = grey.lerp(images, factors[0])
    return grey.mean(dim=(2, 3), keepdim=True).lerp(images, factors[1]).mul_(factors[2]).clamp_(0, 255)
