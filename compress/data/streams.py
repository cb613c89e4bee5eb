"""Videos and images of several pages, one frame at a time."""

import contextlib
import itertools
import struct
import warnings
import zlib
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from compress.data import bands, decoding
from compress.errors import UserError, first_line

if TYPE_CHECKING:
    from av.container import InputContainer

VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".wmv", ".asf", ".flv", ".ogv", ".3gp", ".mxf", ".nut"),
    *(".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".h264", ".264", ".h265", ".hevc", ".mjpeg", ".mjpg", ".y4m"),
}
DEFAULT_RATE = Fraction(25)
SLACK = 1.5  # frames by which a whole video may end before its header says


class Frame(NamedTuple):
    pixels: np.ndarray
    seconds: float | None  # from the start of a video


class CutShort(UserError):
    """The frames so far were read, and the rest cannot be. The message gives only the cause."""


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


@contextlib.contextmanager
def _video(path: Path) -> Iterator["InputContainer"]:
    import av

    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(path.open("rb"))
            # A playlist under a video's name must not lead to other files, or to the network.
            container = stack.enter_context(av.open(file, "r", container_options={"protocol_whitelist": "none"}))
        except (av.FFmpegError, OSError) as error:
            cause = error.strerror or first_line(error)
            hint = "Check the path." if not path.is_file() else "If it was cut short, its index may be lost."
            raise UserError(f"Cannot read the video {path}: {cause}. {hint}") from error
        if not container.streams.video or container.streams.video[0].codec_context is None:
            raise UserError(f"{path} holds no video that can be decoded. Check the path.")
        yield container


def frame_rate(path: Path) -> Fraction:
    if not is_video(path):
        return DEFAULT_RATE
    with _video(path) as container:
        return _rate(container.streams.video[0])


def _rate(stream: Any) -> Fraction:
    rate = stream.average_rate or stream.guessed_rate or DEFAULT_RATE
    return Fraction(rate.numerator, rate.denominator)


def is_stream(path: Path) -> bool:
    """A file whose header cannot be read is refused here, before any work."""
    if is_video(path):
        with _video(path):
            return True
    with decoding.named(path), warnings.catch_warnings(action="ignore"):
        if bands.is_beyond_pillow(path):
            return bands.has_more_pages(path)
        with Image.open(path) as image:
            return decoding.has_more_pages(image)


def _upright(frame: Any) -> np.ndarray:
    """Grey keeps its depth, since a thermal camera's is then stretched as in training."""
    layout = "rgb24"
    if frame.format.name.startswith("gray"):
        layout = "gray" if frame.format.components[0].bits <= 8 else "gray16le"
    return np.rot90(frame.to_ndarray(format=layout), round(frame.rotation / 90))


def _video_frames(path: Path) -> Iterator[Frame]:
    import av

    with _video(path) as container:
        stream, start = container.streams.video[0], (container.start_time or 0) / av.time_base
        packets, reached, fault = 0, 0.0, None

        def decoded(packet: Any) -> Iterator[Frame]:
            for frame in stream.decode(packet):
                yield Frame(_upright(frame), None if frame.time is None else round(frame.time - start, 6))

        try:
            for packet in container.demux():
                if packet.pts is not None and (packet.stream is stream or not stream.frames):  # sound may last longer
                    reached = max(reached, float((packet.pts + (packet.duration or 0)) * packet.time_base))
                if packet.stream is stream and packet.size:
                    if packet.is_corrupt:
                        fault = "a frame is incomplete"
                        break
                    packets += 1
                    yield from decoded(packet)
        except av.FFmpegError as error:
            fault = error.strerror
        with contextlib.suppress(av.FFmpegError):
            yield from decoded(None)  # those that the decoder still holds
        if fault:
            raise CutShort(fault)
        # A file that ends between two frames raises nothing, so it is held to what its header promised.
        rate = float(_rate(stream))
        promised = stream.frames / rate if stream.frames else (container.duration or 0) / av.time_base
        if (not stream.frames or packets < stream.frames) and reached < promised - SLACK / rate:
            raise CutShort(f"it ends at {reached:.2f} s, and its header promises {promised:.2f} s")


def _needs_tifffile(path: Path) -> bool:
    """Pillow keeps only the high bytes of 16-bit colour."""
    if bands.is_beyond_pillow(path):
        return True
    with Image.open(path) as image:
        bits = image.getexif().get(ExifTags.Base.BitsPerSample, 8)
        return image.format == "TIFF" and image.mode in ("RGB", "RGBA") and np.max(bits) > 8


def _pages(path: Path, channels: int) -> Iterator[Image.Image | np.ndarray]:
    if _needs_tifffile(path):
        yield from bands.read_pages(path, channels)
        return
    with Image.open(path) as image:
        for number in itertools.count():
            try:
                with warnings.catch_warnings():  # of a page's header that is cut off, Pillow only warns
                    warnings.filterwarnings("error", "Corrupt EXIF data|Truncated File Read")
                    image.seek(number)
            except EOFError:
                return
            if image.width * image.height > decoding.MAX_PIXELS:
                raise ValueError(f"a page has more than {decoding.MAX_PIXELS:,} pixels")
            if decoding.is_page(image):
                yield image


def frames(path: Path, stretch: str, channels: int) -> Iterator[Frame]:
    """Each as H × W × `channels` bytes. After the last that can be read, a damaged file raises CutShort."""
    try:
        if is_video(path):
            for pixels, seconds in _video_frames(path):
                yield Frame(decoding.decode(pixels, stretch, channels), seconds)
        else:
            for page in _pages(path, channels):
                yield Frame(decoding.decode(page, stretch, channels), None)
    except UserError:
        raise
    except (*decoding.FAULTS, TypeError, LookupError, UserWarning, struct.error, zlib.error) as error:
        raise CutShort(first_line(error)) from error
