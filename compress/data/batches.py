"""The images in a batch from the user's own loader, which may hold labels and much else."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from compress.errors import UserError
from compress.outputs import leaves

IMAGE_KEYS = ("image", "images", "img", "imgs", "pixel_values", "input", "inputs", "x")


def _is_image(value: Any, channels: int) -> bool:
    return getattr(value, "ndim", 0) == 3 and value.shape[0] == channels


def _named(batch: Mapping[Any, Any]) -> list[Any]:
    """The values whose keys say that they are images, or else all."""
    return [batch[key] for key in IMAGE_KEYS if key in batch] or list(batch.values())


def _find(batch: Any, channels: int) -> list[Any]:
    """Images come before their labels, unless a dict names them."""
    if isinstance(batch, Mapping):
        candidates = (_find(value, channels) for value in _named(batch))
        return next(filter(None, candidates), [])
    if not isinstance(batch, tuple | list):
        is_batch = getattr(batch, "ndim", 0) == 4 and batch.shape[1] == channels
        return [batch] if is_batch else [batch[None]] if _is_image(batch, channels) else []
    if all(_is_image(item, channels) for item in batch):
        return [item[None] for item in batch]
    holds_samples = all(isinstance(item, Mapping | tuple | list) for item in batch)
    found = [_find(item, channels) for item in batch]
    if holds_samples and all(len(own) == 1 and len(own[0]) == 1 for own in found):
        return [own[0] for own in found]
    return found[0]


def _fitted(images: Tensor, height: int, width: int) -> Tensor:
    """Scaled to fit, and padded below and to the right."""
    if images.shape[2:] == (height, width):
        return images
    scale = min(height / images.shape[2], width / images.shape[3])
    rows, columns = (max(1, round(side * scale)) for side in images.shape[2:])
    scaled = F.interpolate(images, (rows, columns), mode="bilinear", antialias=True)
    return F.pad(scaled, (0, width - columns, 0, height - rows))


def images_in(batch: Any, shape: tuple[int, ...] | None = None) -> Tensor:
    """As one float32 batch. `shape` is the model's channels, height and width; by default, those of the first image."""
    if isinstance(batch, tuple) and batch and getattr(batch[0], "ndim", 0) == 3:
        batch = batch[0]  # one sample of a dataset, whose mask may look like a second image
    named = _named(batch) if isinstance(batch, Mapping) else batch
    first = next((leaf for leaf in leaves(named) if leaf.ndim in (3, 4)), None)
    if shape is None and first is not None:
        shape = tuple(first.shape[-3:])
    found = [torch.as_tensor(images) for images in _find(batch, shape[0])] if shape else []
    if not (shape and found and all(images.is_floating_point() for images in found)):
        raise UserError(
            f"Each batch must hold preprocessed images as floats, N×{shape[0] if shape else 'C'}×H×W or a list of "
            "them: alone, first in a tuple, or in a dict."
        )
    return torch.cat([_fitted(images.detach().float(), *shape[1:]) for images in found])


def stack_batches(calibration: Iterable[Any] | None, example: Tensor) -> Tensor | None:
    """Images or batches of them, as any loader gives them, as one batch of the example's size."""
    if calibration is None:
        return None
    batches = [images_in(batch, tuple(example.shape[1:])).cpu() for batch in calibration]
    if not batches:
        size = "×".join(map(str, example.shape[1:]))
        raise UserError(f"calibration must hold at least one batch, and each must be N×{size} preprocessed floats.")
    return torch.cat(batches)
