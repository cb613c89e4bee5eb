"""What a trained detector sees in a few held-out images."""

import math
from typing import Any

import numpy as np
import torch

from compress.card import card_of
from compress.data.images import read_image
from compress.data.resizing import letterbox_scale
from compress.measure.corpus import Corpus
from compress.report.boxes import Scene, beside_maps, draw
from compress.report.style import Picture
from compress.tasks import task_for
from compress.tasks.base import THRESHOLD
from compress.tasks.centres import STRIDE

COUNT = 4


@torch.no_grad()
def sample_detections(model: Any, corpus: Corpus) -> Picture:
    """The images are evenly spaced through the split, and not picked by how well they came out."""
    dataset = corpus.dataset
    samples = dataset.split(dataset.held_out)
    samples = [samples[index] for index in np.unique(np.linspace(0, len(samples) - 1, COUNT).astype(int))]
    task = task_for(model, dataset, samples)
    maps, *foreground = model.training_outputs(task.pixels.inputs(torch.arange(len(task))))
    scenes = []
    for number, (sample, found) in enumerate(zip(samples, task.describe(task.interpret(maps), THRESHOLD), strict=True)):
        image = read_image(sample.image, task.pixels.preprocess.stretch)
        cells = letterbox_scale((image.height, image.width), task.pixels.preprocess.size) / STRIDE
        inside = number, ..., slice(math.ceil(image.height * cells)), slice(math.ceil(image.width * cells))
        centres, *mask = (logits[inside].amax(dim=0).sigmoid().numpy() for logits in (maps[:, :-4], *foreground))
        scenes.append(
            Scene(draw(image, found["boxes"], [box.corners for box in sample.boxes]), centres, next(iter(mask), None))
        )
    return beside_maps(f"{card_of(model).title} on {dataset.held_out} images of {dataset.name}", scenes)
