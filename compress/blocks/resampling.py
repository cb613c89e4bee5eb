"""Resizing and adaptive pooling as gathers and plain arithmetic, for compilers and exporters that lack some form.

Each function has the signature of PyTorch's own, and holds for one size of map.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _pair(value: Any) -> Sequence[Any]:
    return value if isinstance(value, Sequence) else (value, value)


def _along(axis: int, values: Tensor) -> Tensor:
    return values.view(-1, *[1] * (3 - axis))


def has_even_windows(x: Tensor, output_size: Any) -> bool:
    return not any(
        count and int(side) % int(count) for side, count in zip(x.shape[2:], _pair(output_size), strict=True)
    )


def adaptive_pool(average: bool, x: Tensor, output_size: Any, return_indices: bool = False) -> Tensor:
    """Windows of uneven lengths are laid side by side at the length of the longest, which makes it a plain pooling."""
    kernel = []
    for axis, wanted in zip((2, 3), _pair(output_size), strict=True):
        extent, count = int(x.shape[axis]), int(wanted or x.shape[axis])
        starts, ends = torch.arange(count) * extent // count, -(torch.arange(1, count + 1) * -extent // count)
        kernel.append(longest := int((ends - starts).max()))
        if extent % count:
            taps = starts[:, None] + torch.arange(longest)
            places = taps.minimum(ends[:, None] - 1).flatten()  # a short one repeats its last value
            shares = (taps < ends[:, None]) * longest / (ends - starts)[:, None]
            x = x.index_select(axis, torch.tensor(places.tolist()))
            x = x * _along(axis, torch.tensor(shares.tolist())) if average else x
    return x if kernel == [1, 1] else (F.avg_pool2d if average else F.max_pool2d)(x, kernel)


def interpolate(x: Tensor, size: Any = None, scale_factor: Any = None, **options: Any) -> Tensor:
    """Every mode weighs rows and then columns, so resizing an identity matrix gives each axis its weights."""
    for axis, side, factor in zip((2, 3), _pair(size), _pair(scale_factor), strict=True):
        extent = int(x.shape[axis])
        identity = torch.eye(extent, dtype=torch.float64)[None, None]
        target = {"scale_factor": (1.0, factor)} if side is None else {"size": (extent, int(side))}
        weights = F.interpolate(identity, **target, **options)[0, 0]  # inputs × outputs
        taps = weights.abs().topk(int(weights.count_nonzero(0).max()), dim=0).indices
        terms = [
            x.index_select(axis, torch.tensor(places)) * _along(axis, torch.tensor(shares))
            for places, shares in zip(taps.tolist(), weights.gather(0, taps).tolist(), strict=True)
        ]
        x = sum(terms[1:], terms[0])
    return x
