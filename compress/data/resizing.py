"""From an image's bytes to a canvas, whose centre is the network's input. It needs only NumPy and Pillow.

The canvas keeps the margin that the centre crop cuts off, so that training can shift and zoom into it.
"""

from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageOps

if TYPE_CHECKING:
    from compress.card import Preprocess, Size

MAX_ELONGATION = 100  # an image that is longer for its width is cropped before it is resized, to spare memory


def scaled_size(preprocess: "Preprocess") -> "Size":
    """What an image is resized to cover, fill or fit inside."""
    height, width = preprocess.size
    return int(height / preprocess.crop), int(width / preprocess.crop)


def canvas_size(preprocess: "Preprocess") -> "Size":
    (height, width), scaled = preprocess.size, scaled_size(preprocess)
    return max(height, scaled[0]), max(width, scaled[1])


def letterbox_scale(size: "Size", canvas: "Size") -> float:
    return min(canvas[0] / size[0], canvas[1] / size[1])


def _centred(outer: int, inner: int) -> int:
    """Where torchvision's centre crop starts. It is negative where that pads."""
    return round((outer - inner) / 2) if outer >= inner else -((inner - outer) // 2)


def input_corner(preprocess: "Preprocess") -> tuple[int, int]:
    """The row and the column of the canvas at which the network's input starts."""
    sides = zip(canvas_size(preprocess), preprocess.size, strict=True)
    top, left = (
        _centred(outer, inner) if preprocess.resize == "zoo" else (outer - inner) // 2 for outer, inner in sides
    )
    return top, left


def _resized_size(size: "Size", preprocess: "Preprocess") -> "Size":
    """Rounded as timm and torchvision round it, since one pixel more or less shifts every sample."""
    (height, width), target = size, scaled_size(preprocess)
    if preprocess.fit == "squash":
        return target
    if preprocess.fit == "letterbox":
        scale = letterbox_scale(size, target)
        return max(1, round(height * scale)), max(1, round(width * scale))
    if preprocess.fit == "crop" and target[0] == target[1]:
        short = min(size)
        return int(target[0] * height / short), int(target[0] * width / short)
    ratios = height / target[0], width / target[1]
    ratio = max(ratios) if preprocess.fit == "border" else min(ratios)
    return max(1, round(height / ratio)), max(1, round(width / ratio))


def _on_canvas(image: Image.Image, preprocess: "Preprocess", mean: tuple[float, ...]) -> Image.Image:
    height, width = canvas_size(preprocess)
    method = Image.Resampling[preprocess.interpolation.upper()]
    elongated = max(image.size) > MAX_ELONGATION * min(image.size)
    if preprocess.fit == "crop" and (preprocess.resize == "fit" or elongated):
        return ImageOps.fit(image, (width, height), method)
    resized = image.resize(_resized_size((image.height, image.width), preprocess)[::-1], method)
    background = tuple(round(255 * value) for value in mean) if preprocess.fit == "border" else 0
    canvas = Image.new(image.mode, (width, height), background)
    if preprocess.fit == "letterbox":
        if preprocess.padding == "edge":
            margins = [(0, height - resized.height), (0, width - resized.width), (0, 0)]
            pixels = np.asarray(resized)
            return Image.fromarray(np.pad(pixels, margins[: pixels.ndim], "edge"))
        canvas.paste(resized)  # at the top left
        return canvas
    top, left = input_corner(preprocess)
    cropped_top, cropped_left = (
        _centred(resized.height, preprocess.size[0]),
        _centred(resized.width, preprocess.size[1]),
    )
    canvas.paste(resized, (left - cropped_left, top - cropped_top))
    return canvas


def to_canvas(pixels: np.ndarray, preprocess: "Preprocess") -> np.ndarray:
    """H × W × C bytes, at the size of the canvas."""
    if pixels.shape[2] == 3:
        return np.asarray(_on_canvas(Image.fromarray(pixels), preprocess, preprocess.mean))
    # Band by band, because Pillow would weigh the others by a fourth, which it takes for alpha.
    bands = zip(pixels.transpose(2, 0, 1), preprocess.mean, strict=True)
    return np.dstack([np.asarray(_on_canvas(Image.fromarray(band), preprocess, (mean,))) for band, mean in bands])


def to_input(pixels: np.ndarray, preprocess: "Preprocess") -> np.ndarray:
    """1 × C × H × W floats: what the network sees of an image's bytes, as `Pixels.inputs` gives it for a whole set."""
    (height, width), (top, left) = preprocess.size, input_corner(preprocess)
    planes = to_canvas(pixels, preprocess)[top : top + height, left : left + width].transpose(2, 0, 1)
    mean, std = (np.array(each, np.float32)[:, None, None] * 255 for each in (preprocess.mean, preprocess.std))
    return np.ascontiguousarray((planes - mean) / std)[None]
