"""Detections, drawn on their images."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont

from compress.console import printable
from compress.report.style import PAGE, Picture, styled

LEAST_SIDE = 512  # smaller images are enlarged, so that labels do not hide them
PRINTED_UNITS = 160  # of line width across a scene, which puts its labels at about 7 points in a figure
TALLEST_SCENE = 2.5  # inches
FOUND, TRUE = "#E69F00", "#56B4E9"


class Scene(NamedTuple):
    image: Image.Image
    centres: np.ndarray
    foreground: np.ndarray | None


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(f"{mpl.get_data_path()}/fonts/ttf/DejaVuSans.ttf", size)


def draw(
    image: Image.Image,
    boxes: Sequence[dict[str, Any]],
    truths: Sequence[Sequence[float]] = (),
    least_side: int = LEAST_SIDE,
    for_print: bool = False,
) -> Image.Image:
    zoom = -(-least_side // max(image.size))
    image = image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)
    unit = round(max(image.size) / PRINTED_UNITS) if for_print else max(image.size) // LEAST_SIDE + 1
    pen, font = ImageDraw.Draw(image), _font(10 * unit)
    for corners in truths:
        pen.rectangle([edge * zoom for edge in corners], outline=TRUE, width=unit)
    taken: list[tuple[float, float]] = []
    for box in boxes:
        left, top, right, bottom = (edge * zoom for edge in box["box"])
        text = f"{printable(box['label'])} {box['score']:.2f}"
        length, line = font.getlength(text), 13 * unit
        corner = max(0, min(left, image.width - length)), max(0, top - line)
        while any(abs(corner[0] - x) < length and abs(corner[1] - y) < line for x, y in taken):
            corner = corner[0], max(corner[1] + line, bottom)
        taken.append(corner)
        pen.rectangle((left, top, right, bottom), outline=FOUND, width=unit)
        pen.text(corner, text, FOUND, font, stroke_width=unit if for_print else 1, stroke_fill="black")
    return image


@styled
def beside_maps(caption: str, scenes: Sequence[Scene]) -> Picture:
    headings = ["found (orange),\nlabelled (blue)", "centre map"]
    if scenes[0].foreground is not None:
        headings.append("foreground map")
    rows, columns = scenes[0].centres.shape
    height = min(PAGE / len(scenes) * rows / columns, TALLEST_SCENE)
    figure = Figure((PAGE, height * len(headings)), layout="constrained")
    grid = figure.subplots(len(headings), len(scenes), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for column, scene in zip(grid.T, scenes, strict=True):
        for axes, content in zip(column, scene, strict=False):
            axes.imshow(content, cmap="magma", vmin=0, vmax=1)
            axes.set_frame_on(False)
    for axes, heading in zip(grid[:, 0], headings, strict=True):
        axes.set_ylabel(heading)
    return Picture.of("samples", caption, figure, vector=False)
