"""From 16-bit or float samples to bytes. It needs only NumPy.

A thermal frame fills a narrow part of its type's range, so each image is stretched over its own. "min-max" takes that
range from the extreme pixels, which lets one hot pixel flatten the scene. Percentiles would flatten a small target
instead, since it is rarer than any of them. So "robust" asks that an extreme be shared by two neighbouring pixels:
optics spread even a point over several, and a defect of the sensor stands alone.
"""

import numpy as np


def _neighbours(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The darkest and the brightest of each pixel's 8 neighbours in its channel. NaN where none has a value."""
    height, width = values.shape[:2]
    padded = np.pad(values, [(1, 1), (1, 1)] + [(0, 0)] * (values.ndim - 2), constant_values=np.nan)
    darkest, brightest = np.full_like(values, np.nan), np.full_like(values, np.nan)
    for top, left in ((0, 0), (0, 1), (0, 2), (1, 0), (1, 2), (2, 0), (2, 1), (2, 2)):
        shifted = padded[top : top + height, left : left + width]
        np.fmin(darkest, shifted, out=darkest)
        np.fmax(brightest, shifted, out=brightest)
    return darkest, brightest


def _finite(samples: np.ndarray) -> np.ndarray:
    """As floats, with NaN for whatever is not finite."""
    with np.errstate(over="ignore"):
        values = samples.astype(np.float32)
    values[np.isinf(values)] = np.nan
    if np.isnan(values).all():
        raise ValueError("none of its pixels is a finite number")
    return values


def gaps_filled(samples: np.ndarray) -> np.ndarray:
    """A pixel that is not finite takes its darkest neighbour's value, or else the darkest of the image."""
    values = _finite(samples)
    filled = np.where(np.isnan(values), _neighbours(values)[0], values)
    return np.nan_to_num(filled, nan=np.nanmin(values))


def _repaired(values: np.ndarray) -> tuple[np.ndarray, float, float]:
    """The image without its defects, and the range that neighbouring pixels agree on."""
    darkest, brightest = _neighbours(values)
    clamped = np.clip(values, darkest, brightest)
    if min(values.shape[:2]) < 3 or np.isnan(clamped).all():  # too few neighbours to judge by
        return values, np.nanmin(values), np.nanmax(values)
    low, high = np.nanmin(clamped), np.nanmax(clamped)
    span = high - low
    defective = (values < low - span) | (values > high + span)  # a target's peak lies nearer, and only saturates
    return np.where(np.isnan(values), darkest, np.where(defective, clamped, values)), low, high


def stretched(samples: np.ndarray, rule: str) -> np.ndarray:
    """H × W or H × W × C samples as bytes. All channels share one range, which keeps their colours."""
    values = _finite(samples)
    values, low, high = _repaired(values) if rule == "robust" else (values, np.nanmin(values), np.nanmax(values))
    levels = (values - low) * (255 / ((high - low) or 1))
    return np.rint(np.nan_to_num(levels).clip(0, 255)).astype(np.uint8)
