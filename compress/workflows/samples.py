"""What a trained detector sees in a few held-out images."""

import numpy as np
from torch import nn

from compress.card import card_of
from compress.data.images import read_image
from compress.measure.corpus import Corpus
from compress.report.boxes import Scene, beside_maps, draw
from compress.report.style import Picture
from compress.tasks import task_for, task_of
from compress.workflows.predictions import predictor

COUNT = 4


def sample_detections(model: nn.Module, corpus: Corpus) -> Picture | None:
    """The images are evenly spaced through the split, and not picked by how well they came out."""
    if corpus.imitates(model) or not task_of(model).has_heatmaps:
        return None
    dataset = corpus.dataset
    samples = dataset.split(dataset.held_out)
    samples = [samples[index] for index in np.unique(np.linspace(0, len(samples) - 1, COUNT).astype(int))]
    task = task_for(model, dataset, samples)
    scenes, see = [], predictor(model, runtime="torch", precision="fp32")
    for sample, (centres, *foreground) in zip(samples, task.heatmaps(model), strict=True):
        image = read_image(sample.image, task.pixels.preprocess.stretch)
        drawn = draw(image, see(sample.image)["boxes"], [box.corners for box in sample.boxes], for_print=True)
        scenes.append(Scene(drawn, centres.numpy(), foreground[0].numpy() if foreground else None))
    return beside_maps(f"{card_of(model).title} on {dataset.held_out} images of {dataset.name}", scenes)
