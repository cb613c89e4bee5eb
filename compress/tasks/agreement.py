"""How closely one model's outputs follow another's, whatever they mean.

Agreement is the share of the original's variance that the other model reproduces, as in R². Three things keep the part
of an output that matters from being hidden by the rest:

- Each channel is standardised, so that a box in pixels counts no more than a logit. Probabilities share one scale
  instead, because a class that never occurs has nothing but noise to standardise.
- The positions of an image are ranked by their strongest channel in either model, and weighted by 1 / rank. The ten
  strongest then count about as much as the next hundred, and as the next thousand: a few objects, missed or invented,
  are not lost in the background.
- Each output is judged apart, and its probabilities apart from its other channels. The worst part gives the score.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from compress.errors import UserError
from compress.outputs import leaves

LEAST_SPREAD = 1e-4  # of a channel's magnitude: below it, a channel is constant but for rounding


def _by_position(output: Tensor) -> Tensor:
    """Images × positions × channels. A classifier's classes count as positions, so its best guesses weigh most."""
    if output.ndim <= 2:
        return output.reshape(len(output), -1, 1)
    # Anchors outnumber their channels. In five axes, the channels come after the anchors, rows and columns.
    channels_last = output.ndim > 4 or (output.ndim == 3 and output.shape[2] < output.shape[1])
    return (output if channels_last else output.movedim(1, -1)).flatten(1, -2)


def _tensors(outputs: Any) -> list[Tensor]:
    tensors = [torch.as_tensor(leaf) for leaf in leaves(outputs)]
    return [tensor.float() for tensor in tensors if tensor.ndim and tensor.numel()]


def shapes_of(outputs: Any) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in _tensors(outputs)]


@dataclass(frozen=True)
class _Scale:
    """Of each channel of one output."""

    mean: Tensor
    deviation: Tensor
    parts: Tensor  # channels × parts, with a 1 where a channel belongs to a part

    @classmethod
    def of(cls, output: Tensor) -> "_Scale":
        values = _by_position(output).flatten(0, 1)
        variance, mean = torch.var_mean(values, dim=0, correction=0)
        is_probability = (values.amin(dim=0) >= 0) & (values.amax(dim=0) <= 1)
        variance = torch.where(is_probability, variance[is_probability].mean(), variance)
        deviation = variance.sqrt().maximum(LEAST_SPREAD * mean.abs()).clamp(min=1e-12)
        parts = torch.stack([part for part in (is_probability, ~is_probability) if part.any()], dim=1)
        return cls(mean, deviation, parts.float())

    def sums(self, found: Tensor, wanted: Tensor) -> Tensor:
        mean, deviation, parts = (each.to(found.device) for each in (self.mean, self.deviation, self.parts))
        found, wanted = ((_by_position(each) - mean) / deviation for each in (found, wanted.to(found.device)))
        strength = found.detach().maximum(wanted).amax(dim=2)
        rank = 1 + strength.argsort(dim=1, descending=True).argsort(dim=1)
        weight = (1 / rank)[..., None]
        error = (weight * (found - wanted).square()).sum(dim=1)
        variance = (weight * wanted.square()).sum(dim=1)
        return (torch.stack([error, variance], dim=1)[..., None] * parts).sum(dim=2).mT


class Agreement:
    """With the model that gave `outputs`, for a few typical images. They set the scale of each channel."""

    def __init__(self, outputs: Any) -> None:
        self.scales = [_Scale.of(tensor) for tensor in _tensors(outputs)]
        if not self.scales:
            raise UserError("The model returns no tensor to compare. Make its forward() return its outputs.")

    def sums(self, found: Any, wanted: Any) -> Tensor:
        """Images × parts × (squared error, the original's variance), both weighted."""
        if shapes_of(found) != shapes_of(wanted):
            raise UserError(
                f"The model returns {shapes_of(found)} and the original returns {shapes_of(wanted)}, so neither can "
                "stand for the other. Use models with the same outputs."
            )
        if len(_tensors(found)) != len(self.scales):
            raise UserError("The model returns separate outputs for each image. Stack them, with the batch first.")
        triples = zip(self.scales, _tensors(found), _tensors(wanted), strict=True)
        parts = [scale.sums(own, theirs) for scale, own, theirs in triples]
        images = max(map(len, parts), key=[len(part) for part in parts].count)
        return torch.cat([part for part in parts if len(part) == images], dim=1)  # not a table of anchors, say


def missed(sums: Tensor) -> Tensor:
    """For each part, the share of the original's variance that is not reproduced."""
    error, variance = sums.sum(dim=0).unbind(dim=1)
    return error / variance.clamp(min=1e-3 * len(sums))


def points(sums: Tensor) -> float:
    """From 0 to 100, which the original scores, whatever the rounding of its arithmetic."""
    worst = float(missed(sums).nan_to_num(1).max().clamp(max=1))
    return round(100 * (1 - worst), 4)
