"""Detection by centre points."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Generator, Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from compress.card import Size
from compress.data.dataset import Box, Sample
from compress.data.resizing import letterbox_scale
from compress.errors import UserError
from compress.models.classes import BOX_CHANNELS
from compress.models.tcpd import SIDE_STEP
from compress.tasks import answers, average_precision, centre_losses, centres
from compress.tasks.augment import Views, jitter, uniform
from compress.tasks.base import BLOCKS, Scores, Task, relative_error
from compress.tasks.recipes import Recipe, Share

ON_OBJECT = 0.85  # the share of windows that are placed over an object; the rest fall anywhere
MIN_VISIBLE = 0.4  # of a box's area, for it to stay a target in a view
MIN_WINDOW = 128
LEAST_BATCH = 4  # images, however crowded: BatchNorm needs several
DETECTIONS_PER_BOX = 2  # scored in each image, for each box of the fullest one
MIN_SCORE = 0.01  # where no labels say how full an image may be, every detection above this is kept


def _kind(box: Box) -> int:
    if box.crowd:
        return average_precision.CROWD
    return average_precision.DIFFICULT if box.ignore else average_precision.COUNTED


class DetectRecipe(Recipe):
    kept_once_begun = "features", "features_rate"

    alpha: PositiveFloat = 0.75  # the width of the centre kernel, relative to the box
    box_loss: Literal["l1", "giou"] = "l1"
    foreground_weight: NonNegativeFloat = 1.0
    windows: Share = 0.0  # the share of the epochs that sees windows around small objects, before whole frames
    balance: Share = 0.0  # a window's object is chosen in inverse proportion to its class's count, to this power
    foreground_cells: PositiveFloat | None = None  # the most that the mean object counts for in the foreground loss
    boxes_per_batch: PositiveInt | None = None  # crowded images go in smaller batches, of about this many boxes
    short_finish: bool = False  # the whole frames that follow the windows go in thinner batches, if crowded
    box_prior: bool = False  # an untrained head starts at the median box

    def implied_by(self, changes: dict[str, Any]) -> dict[str, Any]:
        return {"boxes_per_batch": None} if "batch_size" in changes else {}


class Detect(Task):
    name, noun, metric = "detect", "detection", "map50"
    default_model, extra_channels = "tcpd", BOX_CHANNELS["detect"]
    has_heatmaps = True
    loss_growth = 1.5
    round_gains = 0.5, 0.78
    search_length = 3  # at a smaller size, it is still learning fast at the recipe's end
    decode = staticmethod(centres.decode)  # type: ignore[assignment]
    recipes: ClassVar = {
        "default": DetectRecipe(
            epochs=30,
            batch_size=16,
            optimiser="adamw",
            learning_rate=3e-3,
            tuning_rate=0.33,
            features=1.0,
            features_rate=3.0,
            weight_decay=0.05,
            clip=10.0,
            average=0.05,
            # Only shifts and mirrors: a small target's size and brightness are much of what tells its class.
            box_loss="giou",
            foreground_weight=0.1,  # it sums over whole boxes, and at 1 drowns the centre loss
            windows=0.9,
            balance=1.0,
            foreground_cells=16,
            boxes_per_batch=64,
            short_finish=True,
            box_prior=True,
        ),
        "paper": DetectRecipe(
            epochs=150,
            batch_size=32,
            optimiser="adam",
            learning_rate=1.25e-3,
            weight_decay=0.0,
            milestones=(70, 120),
            zoom=(0.6, 1.4),
            jitter=0.4,
        ),
    }

    @staticmethod
    def damage(outputs: Tensor, wanted: Tensor) -> float:
        """Of the scores. Boxes away from any centre mean nothing."""
        return relative_error(*(maps[:, : -Detect.extra_channels].sigmoid() for maps in (outputs, wanted)))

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
        boxes = torch.cat([objects[1:] for objects in self.objects]).float()
        self.extents = boxes[:, 2:4] - boxes[:, :2]
        self.mean_cells = centres.foreground_cells(self.extents).mean().item()
        self.class_counts = torch.bincount(boxes[:, 4].long(), minlength=len(numbers)).clamp(min=1)
        self.window = self._window(size)
        self.most_boxes = max(map(len, rows))

    def batch_size(self, recipe: DetectRecipe) -> int:
        """A crowded image gives as steady a gradient as many sparse ones, and more steps then learn sooner."""
        if recipe.boxes_per_batch is None or not len(self.extents):
            return recipe.batch_size
        enough = recipe.boxes_per_batch * len(self) // len(self.extents)
        return min(recipe.batch_size, max(LEAST_BATCH, enough))

    def prime(self, model: nn.Module, recipe: DetectRecipe) -> None:
        if recipe.box_prior and len(self.extents):
            model.expect_boxes(self.extents.median(dim=0).values / centres.STRIDE)  # type: ignore[operator]

    def shrink_window(self, scale: float) -> None:
        """For frames that have been scaled by so much, a window need show no more of the scene than it did before."""
        self.window = self._window(self.pixels.preprocess.size, scale * MIN_WINDOW)

    def _window(self, size: Size, least: float = MIN_WINDOW) -> Size:
        """Small objects are learnt as well from a quarter of the frame, at a quarter of the cost."""
        large = self.extents.amax(dim=1).quantile(0.9).item() if len(self.extents) else max(size)
        height, width = (min(side, SIDE_STEP * math.ceil(max(least, 2.5 * large) / SIDE_STEP)) for side in size)
        return height, width

    def _share_in_a_window(self) -> float:
        """Of a frame's boxes, roughly: the one that the window is aimed at, or else its share of the area."""
        area = math.prod(self.window) / math.prod(self.pixels.preprocess.size)
        return max(len(self) / max(1, len(self.extents)), area)

    def _one_of_each(self, objects: Tensor, balance: float, generator: Generator) -> Tensor:
        """Or a blank. Of uniform draws u, log(u) / weight is the largest as often as its share of the weights."""
        labels, commonness = objects[..., 4].long(), (self.class_counts / self.class_counts.min()) ** balance
        draws = uniform(generator, 0, 1, *labels.shape).log() * commonness[labels]
        return objects[range(len(objects)), draws.masked_fill(labels < 0, -torch.inf).argmax(dim=1)]

    def _views(self, objects: Tensor, size: Size, recipe: DetectRecipe, generator: Generator) -> Views:
        count, frame = len(objects), self.pixels.preprocess.size
        scale = Views.random_scale(generator, count, recipe.zoom, self.mirror)
        canvas, reach = torch.tensor(frame[::-1]), torch.tensor(size[::-1]) / scale.abs() / 2
        slack = (canvas / 2 - reach).abs()  # how far a view can move and still fill, or hold, the canvas
        centre = canvas / 2 + slack * uniform(generator, -1, 1, count, 2)
        if size != frame:
            chosen = self._one_of_each(objects, recipe.balance, generator)
            near = (chosen[:, :2] + chosen[:, 2:4]) / 2 + reach * uniform(generator, -0.7, 0.7, count, 2)
            aimed = (chosen[:, 4:] >= 0) & (uniform(generator, 0, 1, count, 1) < ON_OBJECT)
            centre = torch.where(aimed, near.clamp(canvas / 2 - slack, canvas / 2 + slack), centre)
        return Views(size, centre, scale)

    def batch(
        self, indices: Tensor, recipe: DetectRecipe, epoch: int, generator: Generator, device: torch.device
    ) -> tuple[Tensor, centres.Targets]:
        window_epochs = int(recipe.windows * recipe.epochs)  # less than an epoch is too little to adapt to whole frames
        size = self.window if epoch < window_epochs else self.pixels.preprocess.size
        if recipe.short_finish and 0 < window_epochs <= epoch:
            indices = indices[: max(2, math.ceil(len(indices) * self._share_in_a_window()))]
        objects = pad_sequence([self.objects[index].float() for index in indices], batch_first=True, padding_value=-1)
        views = self._views(objects, size, recipe, generator)
        whole = views.boxes(objects[..., :4])
        clipped = whole.clamp(min=0).minimum(torch.tensor(views.size[::-1] * 2))
        areas = [(boxes[..., 2:] - boxes[..., :2]).prod(dim=-1) for boxes in (clipped, whole)]
        labels = torch.where(areas[0] > MIN_VISIBLE * areas[1], objects[..., 4], -1).long()
        targets = centres.encode(clipped.to(device), labels.to(device), len(self.classes), views.size, recipe.alpha)
        images = jitter(views.images(self.pixels.take(indices, device)), recipe.jitter, generator)
        return self.pixels.normalise(images), targets

    def _foreground_weight(self, recipe: DetectRecipe) -> float:
        """That loss sums over each object's cells, so a set of large objects would drown the centre loss."""
        if recipe.foreground_cells is None or not len(self.extents):
            return recipe.foreground_weight
        return recipe.foreground_weight * min(1, recipe.foreground_cells / self.mean_cells)

    def loss(
        self, model: nn.Module, inputs: Tensor, targets: centres.Targets, recipe: DetectRecipe, teacher: Tensor | None
    ) -> Tensor:
        outputs = model.training_outputs(inputs)  # type: ignore[operator]
        terms = centre_losses.losses(outputs, targets, recipe.box_loss, teacher)
        weights = {**centre_losses.WEIGHTS, "foreground": self._foreground_weight(recipe)}
        return torch.stack([weights[name] * term for name, term in terms.items()]).sum()

    def interpret(self, outputs: Tensor) -> Tensor:
        wanted = DETECTIONS_PER_BOX * self.most_boxes or centres.most_peaks(outputs, MIN_SCORE)
        return centres.decode(outputs, max(centres.MAX_DETECTIONS, wanted))

    @torch.no_grad()
    def heatmaps(self, model: nn.Module) -> list[list[Tensor]]:
        """Of the centres and, if the model has that head, of the foreground. They leave out the letterbox."""
        maps, *foreground = model.training_outputs(self.pixels.inputs(torch.arange(len(self))))  # type: ignore[operator]
        scores = [logits.amax(dim=1).sigmoid() for logits in (maps[:, : -self.extra_channels], *foreground)]
        cells = torch.from_numpy(self.pixels.sizes) * self.scales[:, None] / centres.STRIDE
        return [
            [each[image, : math.ceil(rows), : math.ceil(columns)] for each in scores]
            for image, (rows, columns) in enumerate(cells.tolist())
        ]

    def in_originals(self, predictions: Tensor) -> list[np.ndarray]:
        """Each image's detections, in its own pixels."""
        images = zip(predictions.numpy(), self.scales.tolist(), self.pixels.sizes.tolist(), strict=True)
        return [answers.in_original(rows[rows[:, 4] > 0], scale, size) for rows, scale, size in images]

    def _detections(self, predictions: Tensor) -> np.ndarray:
        """Rows of (image, left, top, right, bottom, score, class), in the pixels of the original images."""
        images = enumerate(self.in_originals(predictions))
        return np.vstack([np.column_stack([np.full(len(rows), float(image)), rows]) for image, rows in images])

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
