"""Generated thermal-looking scenes, for a detection demo that needs no download."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from compress.data.dataset import Box, Dataset, Sample

SIZE = 64
SHAPES = ("cross", "disc", "ring")
SCENES = 800


def _scene(number: int) -> Sample:
    """Warm shapes, each in its own quarter, over noisy clouds."""
    random = np.random.default_rng(number)
    clouds = Image.fromarray(random.integers(20, 110, (4, 4), np.uint8))
    image = clouds.resize((SIZE, SIZE), Image.Resampling.BICUBIC)
    draw, boxes = ImageDraw.Draw(image), []
    for quarter in random.permutation(4)[: random.integers(1, 4)]:
        shape, heat = SHAPES[random.integers(len(SHAPES))], int(random.integers(170, 256))
        width, height = random.integers(12, 25, 2).tolist()
        left = int(quarter % 2 * SIZE // 2 + random.integers(SIZE // 2 - width))
        top = int(quarter // 2 * SIZE // 2 + random.integers(SIZE // 2 - height))
        right, bottom = left + width - 1, top + height - 1
        if shape == "cross":
            draw.line((left, top + height // 2, right, top + height // 2), heat, 3)
            draw.line((left + width // 2, top, left + width // 2, bottom), heat, 3)
        else:
            draw.ellipse((left, top, right, bottom), heat if shape == "disc" else None, heat, 2)
        boxes.append(Box(shape, (left, top, right + 1, bottom + 1)))
    noisy = np.asarray(image.filter(ImageFilter.GaussianBlur(0.6))) + random.normal(0, 4, (SIZE, SIZE))
    return Sample(f"synthetic-{number}", noisy.clip(0, 255).astype(np.uint8), boxes=tuple(boxes))


def scenes() -> Dataset:
    return Dataset("synthetic", "detect", list(SHAPES), {"train": list(map(_scene, range(SCENES)))}, size=(SIZE, SIZE))
