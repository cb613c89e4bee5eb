"""What a program must know in order to use a network: how a frame becomes its input, and what its outputs mean."""

from dataclasses import asdict
from typing import Any

from compress import outputs
from compress.card import Preprocess, card_of
from compress.data.resizing import MAX_ELONGATION, canvas_size, input_corner, scaled_size
from compress.errors import UserError
from compress.graph.counts import count
from compress.runtimes.base import Job
from compress.tasks.answers import BOX_CHANNELS
from compress.tasks.labels import class_names

KEY = "compress.export"  # of `record` in a file's metadata
_CHANNELS = {
    1: "Take grey, as (19595 R + 38470 G + 7471 B + 32768) >> 16, with white behind what is transparent.",
    3: "Take RGB, with white behind what is transparent. Repeat a grey channel three times.",
    4: "Take RGBA, which is opaque if the image has no alpha.",
}
_STRETCHES = {
    "min-max": "Map an image of more than 8 bits from its own minimum and maximum to 0..255, and round. Of a 16-bit "
    "colour file, take the high bytes.",
    "robust": "For an image of more than 8 bits, clamp each pixel to the range of its 8 finite neighbours, and let low "
    "and high be the least and greatest result. A pixel more than high - low outside low..high is a defect, and takes "
    "its clamped value; one that is not finite takes its darkest neighbour's. Map low..high to 0..255, round and clip.",
}


def _fitting(preprocess: Preprocess) -> str:
    sizes = preprocess.size, scaled_size(preprocess), canvas_size(preprocess)
    size, scaled, canvas = (f"{width} x {height}" for height, width in sizes)
    top, left = input_corner(preprocess)
    cut = f" Take the {size} pixels from column {left} and row {top}." if size != canvas else ""
    centre = f"Take the central {size} as torchvision's CenterCrop does"
    if preprocess.fit == "letterbox":
        padding = "by repeating its last column and row" if preprocess.padding == "edge" else "with black"
        return (
            f"Resize it by the greatest scale that fits inside {scaled}, rounding each side. Fill it out to {canvas} "
            f"on the right and below {padding}.{cut} Divide boxes by that scale to get back to the image's pixels."
        )
    if preprocess.fit == "squash":
        return f"Resize it to {scaled}, whatever its aspect ratio. {centre}."
    if preprocess.fit == "border":
        return f"Resize it to fit inside {scaled}, rounding each side. {centre}, but pad with round(255 x mean)."
    at_once = f"resize the largest central part with the aspect ratio of {canvas} to that, as ImageOps.fit does.{cut}"
    if preprocess.resize == "fit":
        return f"In one step, {at_once}"
    rounding = "down" if len(set(sizes[1])) == 1 else "to the nearest"
    return (
        f"Resize it to cover {scaled}, keeping its aspect ratio and rounding {rounding}. {centre}. "
        f"But if one side is over {MAX_ELONGATION} times the other, {at_once}"
    )


def steps(preprocess: Preprocess) -> list[str]:
    """The preprocessing in words, for whoever writes it in another language. Sizes are width x height."""
    return [
        "Turn a file upright as its EXIF orientation says. " + _STRETCHES[preprocess.stretch],
        _CHANNELS.get(preprocess.channels, f"Take the image's {preprocess.channels} bands in order."),
        _fitting(preprocess),
        f"That resize is Pillow's {preprocess.interpolation.upper()} on bytes. Its filters widen as an image shrinks, "
        "so OpenCV's of the same names give other pixels, and other answers.",
        f"Divide by 255, subtract the mean {list(preprocess.mean)}, and divide by {list(preprocess.std)}. "
        "The input is these float32 values, one whole channel after another.",
    ]


def _head(job: Job) -> tuple[str | None, list[str]]:
    """The task with the class names, if the output has that task's layout."""
    card, (shape, *others) = card_of(job.model), job.output_shapes
    if card.task == "detect" and not others and len(shape) == 3:
        classes = shape[0] - BOX_CHANNELS
    elif card.task == "classify" and not others and len(shape) <= 1:
        classes = max([2, *shape])  # one logit tells two classes apart
    else:
        return None, list(card.class_names or ())
    names = list(card.class_names or (class_names(job.model) if card.source and card.preprocess else ()))
    return card.task, names if len(names) == classes else list(map(str, range(classes)))


def require_preprocessing(model: object) -> None:
    if card_of(model).preprocess is None:
        raise UserError(
            "A predictor needs the model's preprocessing, and this one has none on record. "
            "Pass mean= and std= to compress.export, or to compress.save and then use that folder."
        )


def describe(job: Job) -> dict[str, Any]:
    """In values that JSON can carry. The task is None if the outputs have no decoding."""
    card, (task, names) = card_of(job.model), _head(job)
    return {
        "task": task,
        "class_names": names,
        "one_label_per_box": card.one_label_per_box,
        "preprocess": card.preprocess and card.preprocess.model_dump(),
        "steps": card.preprocess and steps(card.preprocess),
        "outputs": dict(zip(outputs.names(job.outputs), job.output_shapes, strict=True)),
    }


def record(job: Job) -> dict[str, Any]:
    """What an export says of itself: its description, and what `eval` and `bench` cannot find out from it."""
    card = card_of(job.model)
    return (
        describe(job)
        | {
            "named": bool(card.class_names),  # or else the class names are stand-ins
            "trained": card.trained,
            "batch": len(job.example),
            "threads": job.threads,
            "counts": asdict(count(job.model, job.example[:1])),
        }
    )
