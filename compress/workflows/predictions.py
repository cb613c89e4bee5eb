"""A model's answers for images that have no labels."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from compress import runtimes
from compress.card import Preprocess, card_of, example_for, preprocess_of
from compress.console import say
from compress.data.dataset import Sample
from compress.data.images import find_files, read_image
from compress.errors import UserError
from compress.files import staged, unused
from compress.tasks import TASKS
from compress.tasks.base import THRESHOLD
from compress.tasks.labels import class_names


def predict(
    model: nn.Module, paths: Sequence[Path], runtime: str, threshold: float = THRESHOLD
) -> list[dict[str, Any]]:
    files = [file for path in paths for file in (find_files(path) if path.is_dir() else [path])]
    if not files:
        raise UserError(f"There are no images in {', '.join(map(str, paths))}. Check the path.")
    if card_of(model).trained != "all":
        say("This model is not trained, so its answers mean nothing.")
    samples = [Sample(str(file), file) for file in files]
    task = TASKS[card_of(model).task](samples, class_names(model), preprocess_of(model), False)
    forward = model if runtime == "torch" else runtimes.compile(model, example_for(model), runtime)  # whole batches
    answers = task.describe(task.predict(forward), threshold)
    return [{"image": sample.key, **answer} for sample, answer in zip(samples, answers, strict=True)]


def write(predictions: list[dict[str, Any]], preprocess: Preprocess, out: Path) -> None:
    """predictions.json and, for a detector, each image with its boxes."""
    from compress.report.boxes import draw

    with staged(out) as scratch:
        scratch.mkdir()
        (scratch / "predictions.json").write_text(json.dumps(predictions, indent=1))
        for prediction in predictions:
            if "boxes" in prediction:
                source = Path(prediction["image"])
                draw(read_image(source, preprocess.stretch), prediction["boxes"]).save(
                    unused(scratch / f"{source.stem}.png"), compress_level=1
                )
