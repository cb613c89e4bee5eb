"""Answers, drawn on the frames of a video."""

import contextlib
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

from compress.report.boxes import draw


@contextlib.contextmanager
def drawn_video(path: Path, rate: Fraction) -> Iterator[Callable[[np.ndarray, dict[str, Any]], None]]:
    """Yield a function that adds H × W × C bytes with their answer. All frames take the first one's size."""
    with av.open(str(path.resolve()), "w") as container:
        stream = container.add_stream("libx264", rate.limit_denominator(1001), {"preset": "ultrafast"})
        stream.pix_fmt = "yuv420p"

        def add(pixels: np.ndarray, answer: dict[str, Any]) -> None:
            image = Image.fromarray(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]).convert("RGB")
            whole = answer | {"box": (0, 0, *image.size)}  # a classifier's label is for all of the frame
            image = draw(image, answer.get("boxes", [whole]))
            if not stream.codec_context.is_open:  # H.264 takes only even sides
                stream.width, stream.height = (side + side % 2 for side in image.size)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(image), "rgb24")))

        yield add
        if stream.codec_context.is_open:
            container.mux(stream.encode())
