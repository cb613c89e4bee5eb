"""Generated images, for demos that need no download: thermal-looking scenes to detect in, and figures to classify."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from compress.data.dataset import Box, Dataset, Sample

SIZE = 64
SHAPES = ("cross", "disc", "ring")
SCENES = 800
PICTURES = 3000
# Each outline is the distance of its corners from the centre, going round at equal angles.
OUTLINES = {"circle": [0.9] * 24, "triangle": [1.1] * 3, "square": [1.0] * 4, "star": [1.1, 0.45] * 5}
STYLES = ("solid", "hollow", "dotted")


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


def _corners(outline: str, centre: np.ndarray, radius: float, turn: float) -> list[tuple[float, float]]:
    distances = radius * np.array(OUTLINES[outline])
    angles = turn + np.linspace(0, 2 * np.pi, len(distances), endpoint=False)
    return list(zip(centre[0] + distances * np.cos(angles), centre[1] + distances * np.sin(angles), strict=True))


def _picture(number: int) -> Sample:
    """One bright figure, turned and placed at random, over coloured clouds and stray lines."""
    random = np.random.default_rng(number)
    outline, style = str(random.choice(list(OUTLINES))), str(random.choice(STYLES))
    clouds = Image.fromarray(random.integers(0, 120, (4, 4, 3), np.uint8))
    image = clouds.resize((SIZE, SIZE), Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(image)
    stray, colour, dark = (tuple(random.integers(low, low + 96, 3).tolist()) for low in (100, 160, 0))
    draw.line(random.integers(0, SIZE, 6).tolist(), stray)
    radius = random.uniform(19, 26)
    centre = random.uniform(radius, SIZE - radius, 2)
    corners = _corners(outline, centre, radius, random.uniform(0, 2 * np.pi))
    draw.polygon(corners, None if style == "hollow" else colour, colour, 4)
    if style == "dotted":
        draw.ellipse([*centre - radius / 3, *centre + radius / 3], dark)
    noisy = np.asarray(image) + random.normal(0, 8, (SIZE, SIZE, 3))
    return Sample(f"shapes-{number}", noisy.clip(0, 255).astype(np.uint8), f"{style} {outline}")


def pictures() -> Dataset:
    classes = sorted(f"{style} {outline}" for style in STYLES for outline in OUTLINES)
    return Dataset("shapes", "classify", classes, {"train": list(map(_picture, range(PICTURES)))}, size=(SIZE, SIZE))
