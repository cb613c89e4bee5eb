"""A model's answers for images and videos that have no labels."""

import contextlib
import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from torch import nn

from compress import runtimes
from compress.card import card_of, example_for
from compress.console import progress, say
from compress.data import streams
from compress.data.batches import stack_batches
from compress.data.images import find_files, read_image
from compress.deploy.description import describe, require_preprocessing
from compress.deploy.predictor import Predictor, check_threshold
from compress.errors import UserError
from compress.files import unused
from compress.runtimes.artefact import Engine
from compress.runtimes.base import Job, Unsupported
from compress.runtimes.eager import engine as eager_engine
from compress.runtimes.exported import ExportedModel
from compress.store.folder import calibration_of
from compress.tasks.answers import THRESHOLD
from compress.workflows.network import Network, is_folder

Entry = dict[str, Any]
FEW_IMAGES = 300  # for which PyTorch has finished before another runtime has compiled


def remembered(
    model: nn.Module, source: str | None, precision: str | None, calibration: Iterable[Any] | None
) -> tuple[str, Iterable[Any] | None]:
    """The precision and the calibration that were given, or else those that a search left in the folder `source`."""
    precision = precision or card_of(model).precision
    if precision == "int8" and calibration is None and source and is_folder(source):
        images = calibration_of(source)
        calibration = None if images is None else [images]
    return precision, calibration


def _engine(job: Job, runtime: str | None, precision: str) -> Engine:
    if runtime == "torch":  # it is the reference, and needs no file
        runtimes.require(runtime, precision)
        return eager_engine(job.model, tuple(job.example.shape), job.threads)
    try:
        return runtimes.build(job, runtime or runtimes.default_runtime(), precision).load()
    except Unsupported as error:
        if runtime:
            raise
        other = "torch" if precision == "fp32" and not getattr(job.model, "unsupported", None) else "onnxruntime"
        say(f"{str(error).partition('. ')[0]}, so it runs on {other}.")
        return _engine(job, other, precision)


def predictor(
    model: nn.Module | str | Path,
    *,
    runtime: str | None = None,
    precision: str | None = None,
    calibration: Iterable[Any] | None = None,
    threshold: float = THRESHOLD,
    threads: int = 1,
    trust_code: bool = False,
) -> Predictor:
    """A function from a path, a Pillow image or an array to the answer. `model` may be anything that commands take.

    The runtime and the precision are by default those that the model's folder remembers, or else native and fp32.
    """
    check_threshold(threshold)
    source = None if isinstance(model, nn.Module) else str(model)
    opened = model if isinstance(model, nn.Module) else Network(model=source).open(trust_code=trust_code, exports=True)
    runtime = runtime or (card_of(opened).runtime if precision in (None, card_of(opened).precision) else None)
    precision, calibration = remembered(opened, source, precision, calibration)
    if isinstance(opened, ExportedModel):
        opened.check(runtime, precision)
        runtime, precision = "torch", "fp32"  # as a module, it calls its own
    runtimes.check_settings([runtime] if runtime else [], [precision], calibration is not None)
    require_preprocessing(opened)
    if card_of(opened).trained != "all":
        say("This model is not trained, so its answers mean nothing.")
    example = example_for(opened)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        images = stack_batches(calibration, example) if precision == "int8" else None
        job = Job(opened, example, Path(folder), threads, images)
        run, facts = _engine(job, runtime, precision).run, describe(job)
    shapes = job.output_shapes

    def network(inputs: np.ndarray) -> list[np.ndarray]:
        # Only an axis of 1 is dropped: how many rows a model returns may depend on the image.
        return [each[0] if each.ndim > len(shape) else each for each, shape in zip(run(inputs), shapes, strict=True)]

    return Predictor(facts, network, threshold)


def find_inputs(paths: Sequence[Path]) -> list[tuple[Path, bool]]:
    """Each file, and whether it is a stream of frames. A folder gives its images or, if it has none, its videos."""
    files: list[Path] = []
    for path in paths:
        if not path.is_dir():
            files.append(path)
            continue
        images, videos = find_files(path), find_files(path, streams.VIDEO_SUFFIXES)
        if images and videos:
            say(f"{path} also holds {len(videos)} videos, which are read only if you name them.")
        files += images or videos
    if not files:
        raise UserError(f"There are no images or videos in {', '.join(map(str, paths))}. Check the path.")
    return [(file, streams.is_stream(file)) for file in progress(files, "Finding images")]


def is_quickest_in_torch(model: nn.Module, inputs: Sequence[tuple[Path, bool]]) -> bool:
    runs_in_torch = not (isinstance(model, ExportedModel) or getattr(model, "unsupported", None))
    return runs_in_torch and len(inputs) <= FEW_IMAGES and not any(is_stream for _, is_stream in inputs)


def _stream(see: Predictor, path: Path, drawings: Path | None, stops: list[Entry]) -> Iterator[Entry]:
    from compress.report.video import drawn_video

    count, frames = 0, streams.frames(path, see.preprocess.stretch, see.channels)
    with contextlib.ExitStack() as stack:
        add = None
        if drawings and see.facts["task"]:
            add = stack.enter_context(drawn_video(unused(drawings / f"{path.stem}.mp4"), streams.frame_rate(path)))
        try:
            for pixels, seconds in progress(frames, f"Reading {path.name}"):
                answer = see(pixels)
                if add:
                    add(pixels, answer)
                yield {"image": str(path), "frame": count, "seconds": seconds, **answer}
                count += 1
        except streams.CutShort as cause:
            if not count:
                raise UserError(f"Cannot read any frame of {path}: {cause}.") from cause
            say(f"{path} stopped at frame {count}: {cause}. The {count} frames before it are kept.")
            stops.append({"image": str(path), "frames": count, "reason": str(cause)})


def _still(see: Predictor, path: Path, drawings: Path | None) -> Entry:
    answer = see(path)
    if drawings and "boxes" in answer:
        from compress.report.boxes import draw

        drawn = draw(read_image(path, see.preprocess.stretch), answer["boxes"])
        drawn.save(unused(drawings / f"{path.stem}.png"), compress_level=1)
    return {"image": str(path), **answer}


def predict(
    see: Predictor, inputs: Sequence[tuple[Path, bool]], lines: TextIO, drawings: Path | None
) -> tuple[int, list[Entry]]:
    """Write a line of JSON for each image or frame. Return their number, and where streams were cut short."""
    count, stops = 0, list[Entry]()
    for path, is_stream in progress(inputs, "Predicting"):
        for entry in _stream(see, path, drawings, stops) if is_stream else [_still(see, path, drawings)]:
            try:
                lines.write(json.dumps(entry, default=np.ndarray.tolist, allow_nan=False) + "\n")
            except ValueError as error:
                raise UserError(f"The model's outputs for {path} are not finite. Check its weights.") from error
            count += 1
    return count, stops
