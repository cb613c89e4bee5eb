"""Answers, drawn on the frames of a video."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

from compress.report.boxes import draw

MOST_WAITING = 4  # frames, which are encoded while the model sees the next
LEAST_LABELLED_SIDE = 192  # of a frame that gets one label, and no boxes for it to hide


def _drawn(pixels: np.ndarray, answer: dict[str, Any]) -> Image.Image:
    image = Image.fromarray(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]).convert("RGB")
    if "boxes" in answer:
        return draw(image, answer["boxes"])
    return draw(image, [answer | {"box": (0, 0, *image.size)}], least_side=LEAST_LABELLED_SIDE)


@contextlib.contextmanager
def drawn_video(path: Path, rate: Fraction) -> Iterator[Callable[[np.ndarray, dict[str, Any]], None]]:
    """Yield a function that adds H × W × C bytes with their answer. All frames take the first one's size."""
    with av.open(str(path.resolve()), "w") as container, ThreadPoolExecutor(1) as encoder:
        stream = container.add_stream("libx264", rate.limit_denominator(1001), {"preset": "ultrafast"})
        stream.pix_fmt = "yuv420p"
        waiting: deque[Future[None]] = deque()

        def encode(image: Image.Image) -> None:
            if not stream.codec_context.is_open:  # H.264 takes only even sides
                stream.width, stream.height = (side + side % 2 for side in image.size)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(image), "rgb24")))

        def add(pixels: np.ndarray, answer: dict[str, Any]) -> None:
            waiting.append(encoder.submit(encode, _drawn(pixels, answer)))
            if len(waiting) > MOST_WAITING:
                waiting.popleft().result()

        yield add
        for frame in waiting:
            frame.result()
        if stream.codec_context.is_open:
            container.mux(stream.encode())
