"""Generated thermal-looking street scenes, with many small objects in each frame and classes of very unequal counts."""

import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

HEIGHT, WIDTH = 512, 640
FRAMES = {"train": 600, "val": 120, "test": 120}
CLASSES = {  # each one's share of the objects, and its width over its height
    "car": (0.55, 1.5),
    "person": (0.33, 0.45),
    "sign": (0.08, 1.0),
    "bus": (0.025, 1.8),
    "cyclist": (0.015, 0.6),
}
OBJECTS = (8, 40)  # in a frame
SIDES = (12, 80)  # the longer one, in pixels


def _draw(pen: ImageDraw.ImageDraw, name: str, box: tuple[int, int, int, int], heat: int) -> None:
    left, top, width, height = box

    def part(x0: float, y0: float, x1: float, y1: float) -> tuple[float, ...]:
        return left + x0 * (width - 1), top + y0 * (height - 1), left + x1 * (width - 1), top + y1 * (height - 1)

    if name == "sign":
        pen.ellipse(part(0, 0, 1, 1), heat // 2, heat, max(1, width // 8))
    elif name in ("car", "bus"):
        pen.rectangle(part(0, 0.4, 1, 0.8), heat * 3 // 4)
        pen.rectangle(part(0.25, 0, 0.75, 0.4) if name == "car" else part(0, 0, 1, 0.4), heat // 2)
        for x in (0.1, 0.7):
            pen.ellipse(part(x, 0.7, x + 0.2, 1), heat)
    else:
        pen.ellipse(part(0.25, 0, 0.75, 0.2), heat)
        pen.rectangle(part(0.1, 0.2, 0.9, 0.6), heat * 7 // 8)
        for x in (0, 0.6):
            if name == "person":
                pen.rectangle(part(x, 0.6, x + 0.4, 1), heat * 3 // 4)
            else:
                pen.ellipse(part(x, 0.6, x + 0.4, 1), None, heat)


def _scene(random: np.random.Generator) -> tuple[Image.Image, list[tuple[int, tuple[int, int, int, int]]]]:
    """With the class and the left, top, width and height of each object. They gather along a horizon, and overlap."""
    clouds = Image.fromarray(random.integers(20, 110, (12, 15), np.uint8))
    image = clouds.resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC)
    pen, objects = ImageDraw.Draw(image), []
    for _ in range(30):  # walls and windows
        x, y, across, down = random.integers((0, 0, 6, 6), (WIDTH, HEIGHT, 90, 90)).tolist()
        pen.rectangle((x, y, x + across, y + down), int(random.integers(20, 170)))
    shares, aspects = zip(*CLASSES.values(), strict=True)
    for side in sorted(np.exp(random.uniform(*np.log(SIDES), random.integers(*OBJECTS))), reverse=True):
        label = int(random.choice(len(CLASSES), p=shares))
        aspect = aspects[label] * random.uniform(0.85, 1.15)
        width, height = round(side * min(1, aspect)), round(side / max(1, aspect))
        top = int(np.clip(random.normal(HEIGHT / 2, HEIGHT / 6), 0, HEIGHT - height))
        box = int(random.integers(WIDTH - width)), top, width, height
        _draw(pen, list(CLASSES)[label], box, int(random.integers(150, 256)))
        objects.append((label, box))
    noisy = np.asarray(image.filter(ImageFilter.GaussianBlur(0.9))) + random.normal(0, 5, (HEIGHT, WIDTH))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8)), objects


def write(folder: Path) -> Path:
    """In COCO's layout, and the same each time."""
    random = np.random.default_rng(0)
    for split, count in FRAMES.items():
        (folder / split).mkdir(parents=True)
        images, annotations = [], []
        for number in range(count):
            image, objects = _scene(random)
            image.save(folder / split / f"{number}.jpg", quality=90)
            images.append({"id": number, "file_name": f"{number}.jpg", "height": HEIGHT, "width": WIDTH})
            annotations += [{"image_id": number, "category_id": label, "bbox": box} for label, box in objects]
        categories = [{"id": label, "name": name} for label, name in enumerate(CLASSES)]
        content = {"images": images, "annotations": annotations, "categories": categories}
        (folder / split / "_annotations.coco.json").write_text(json.dumps(content))
    return folder
