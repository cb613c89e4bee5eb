"""A convolution's weights, by the input that they read."""

from dataclasses import dataclass

import numpy as np

LEVELS = 255  # the highest that a quantised activation takes, from 0


@dataclass(frozen=True)
class Statistics:
    """Of each channel of a tensor, on the calibration images."""

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray

    def of(self, channels: np.ndarray) -> "Statistics":
        return Statistics(self.low[channels], self.high[channels], self.mean[channels])


@dataclass(frozen=True)
class Part:
    """What a convolution takes from one of its inputs.

    In a layer of narrow groups, each *bundle* of outputs, which is whole vectors, takes only as many of `channels`.
    """

    channels: np.ndarray  # in rising order
    weight: np.ndarray  # outputs × kernel rows × kernel columns × `channels`, or those of the bundle
    statistics: Statistics | None = None  # of `channels`, if the layer is to be quantised
    scales: np.ndarray | None = None  # of its groups of weights, if the target pairs bytes
    bundle: int = 0

    def beside_weights(self, values: np.ndarray) -> np.ndarray:
        """A value for each of `channels`, in a shape that broadcasts against `weight`."""
        if not self.bundle:
            return values
        return values[bundled_inputs(len(values), self.bundle)][:, None, None]


def bundled_inputs(channels: int, bundle: int) -> np.ndarray:
    """The inputs that each output reads. The last bundle's are shifted inwards, so that none is partial."""
    firsts = np.minimum(np.arange(channels) // bundle * bundle, channels - bundle)
    return firsts[:, None] + np.arange(bundle)
