"""Detection by centre points."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from compress.card import Size
from compress.data.dataset import Box, Sample
from compress.data.resizing import letterbox_scale
from compress.errors import UserError
from compress.tasks import average_precision, centre_losses, centres
from compress.tasks.augment import Views, jitter, uniform
from compress.tasks.base import BLOCKS, Scores, Task
from compress.tasks.recipes import Recipe

ON_OBJECT = 0.85  # the share of windows that are placed over an object; the rest fall anywhere
MIN_VISIBLE = 0.4  # of a box's area, for it to stay a target in a view
MIN_WINDOW = 128
DETECTIONS_PER_BOX = 2  # scored in each image, for each box of the fullest one
MIN_SCORE = 0.01  # where no labels say how full an image may be, every detection above this is kept


def _kind(box: Box) -> int:
    if box.crowd:
        return average_precision.CROWD
    return average_precision.DIFFICULT if box.ignore else average_precision.COUNTED


class Detect(Task):
    metric = "map50"

    def encode_labels(self, samples: Sequence[Sample], numbers: dict[str, int]) -> None:
        size = self.pixels.preprocess.size
        self.scales = torch.tensor([letterbox_scale(original, size) for original in self.pixels.sizes.tolist()])
        rows = [
            [(image, *box.corners, _kind(box), numbers[box.label]) for box in sample.boxes]
            for image, sample in enumerate(samples)
        ]
        self.truths = np.array([row for own in rows for row in own], np.float64).reshape(-1, 7)
        # What training sees: corners on the canvas, and a label. The first row is a blank, so that none is empty.
        self.objects = []
        for sample, scale in zip(samples, self.scales.tolist(), strict=True):
            counted = (box for box in sample.boxes if not box.ignore)
            scaled = [(*(edge * scale for edge in box.corners), numbers[box.label]) for box in counted]
            self.objects.append(torch.tensor([(0, 0, 0, 0, -1), *scaled]))
        self.window = self._window(size)
        self.most_boxes = max(map(len, rows))

    def _window(self, size: Size) -> Size:
        """Small objects are learnt as well from a quarter of the frame, at a quarter of the cost."""
        boxes = torch.cat([objects[1:] for objects in self.objects]).float()
        large = (boxes[:, 2:4] - boxes[:, :2]).amax(dim=1).quantile(0.9).item() if len(boxes) else max(size)
        height, width = (min(side, 32 * int(np.ceil(max(MIN_WINDOW, 2.5 * large) / 32))) for side in size)
        return height, width

    def _views(self, objects: Tensor, recipe: Recipe, epoch: int, generator: Generator) -> Views:
        count, frame = len(objects), self.pixels.preprocess.size
        size = self.window if epoch < int(recipe.windows * recipe.epochs) else frame
        scale = Views.random_scale(generator, count, recipe.zoom, self.mirror)
        canvas, reach = torch.tensor(frame[::-1]), torch.tensor(size[::-1]) / scale.abs() / 2
        slack = (canvas / 2 - reach).abs()  # how far a view can move and still fill, or hold, the canvas
        centre = canvas / 2 + slack * uniform(generator, -1, 1, count, 2)
        if size != frame:
            chosen = objects[
                range(count), (uniform(generator, 1, 2, *objects.shape[:2]) * (objects[..., 4] >= 0)).argmax(1)
            ]
            near = (chosen[:, :2] + chosen[:, 2:4]) / 2 + reach * uniform(generator, -0.7, 0.7, count, 2)
            aimed = (chosen[:, 4:] >= 0) & (uniform(generator, 0, 1, count, 1) < ON_OBJECT)
            centre = torch.where(aimed, near.clamp(canvas / 2 - slack, canvas / 2 + slack), centre)
        return Views(size, centre, scale)

    def batch(
        self, indices: Tensor, recipe: Recipe, epoch: int, generator: Generator, device: torch.device
    ) -> tuple[Tensor, centres.Targets]:
        objects = pad_sequence([self.objects[index].float() for index in indices], batch_first=True, padding_value=-1)
        views = self._views(objects, recipe, epoch, generator)
        whole = views.boxes(objects[..., :4])
        clipped = whole.clamp(min=0).minimum(torch.tensor(views.size[::-1] * 2))
        areas = [(boxes[..., 2:] - boxes[..., :2]).prod(dim=-1) for boxes in (clipped, whole)]
        labels = torch.where(areas[0] > MIN_VISIBLE * areas[1], objects[..., 4], -1).long()
        targets = centres.encode(clipped.to(device), labels.to(device), len(self.classes), views.size, recipe.alpha)
        images = jitter(views.images(self.pixels.take(indices, device)), recipe.jitter, generator)
        return self.pixels.normalise(images), targets

    def loss(
        self, model: nn.Module, inputs: Tensor, targets: centres.Targets, recipe: Recipe, teacher: Tensor | None
    ) -> Tensor:
        outputs = model.training_outputs(inputs)  # type: ignore[operator]
        terms = centre_losses.losses(outputs, targets, recipe.box_loss, teacher)
        weights = {**centre_losses.WEIGHTS, "foreground": recipe.foreground_weight}
        return torch.stack([weights[name] * term for name, term in terms.items()]).sum()

    def interpret(self, outputs: Tensor) -> Tensor:
        wanted = DETECTIONS_PER_BOX * self.most_boxes or centres.most_peaks(outputs, MIN_SCORE)
        return centres.decode(outputs, max(centres.MAX_DETECTIONS, wanted))

    def _detections(self, predictions: Tensor, threshold: float = 0.0) -> np.ndarray:
        """Rows of (image, left, top, right, bottom, score, class), in the pixels of the original images."""
        limits = torch.from_numpy(self.pixels.sizes).flip(1).repeat(1, 2)[:, None]
        corners = (predictions[..., :4] / self.scales[:, None, None]).clamp(min=0).minimum(limits)
        image = torch.arange(len(self)).view(-1, 1, 1).expand(-1, predictions.shape[1], 1)
        kept = (predictions[..., 4] > threshold) & (corners[..., 2:] > corners[..., :2]).all(dim=-1)
        return torch.cat([image, corners, predictions[..., 4:]], dim=-1)[kept].double().numpy()

    def _matched(self, predictions: Tensor, thresholds: int) -> average_precision.Coco:
        if not np.any(self.truths[:, 5] == average_precision.COUNTED):
            raise UserError(
                f"None of the {len(self)} images to score has a box, so mAP is undefined. Add labelled ones."
            )
        return average_precision.Coco(
            self._detections(predictions), self.truths, len(self), len(self.classes), thresholds
        )

    def headline(self, predictions: Tensor) -> float:
        return 100 * float(np.nanmean(self._matched(predictions, 1).precision()))

    def score(self, predictions: Tensor) -> Scores:
        precision = self._matched(predictions, 10).precision()
        curves = {name: curve for name, curve in zip(self.classes, precision[0].T, strict=True) if curve[0] >= 0}
        return {
            "map50": 100 * float(np.nanmean(precision[0])),
            "map": 100 * float(np.nanmean(precision)),
            **average_precision.voc(self._detections(predictions), self.truths),
            "ap50": {name: 100 * float(curve.mean()) for name, curve in curves.items()},
            "curves": {name: curve.round(3).tolist() for name, curve in curves.items()},
        }

    def jackknife(self, predictions: Tensor) -> list[float]:
        """Blocks are runs of neighbouring images, because the frames of one video succeed or fail together."""
        blocks = np.array_split(np.arange(len(self)), min(BLOCKS, len(self)))
        scorer = self._matched(predictions, 1)
        return [100 * float(np.nanmean(scorer.precision(without=block))) for block in blocks]

    def describe(self, predictions: Tensor, threshold: float) -> list[dict[str, Any]]:
        described: list[dict[str, Any]] = [{"boxes": []} for _ in predictions]
        for image, *corners, score, label in self._detections(predictions, threshold).tolist():
            box = {"label": self.classes[int(label)], "score": score, "box": [round(edge, 1) for edge in corners]}
            described[int(image)]["boxes"].append(box)
        return described
