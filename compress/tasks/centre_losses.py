"""TCPD's losses. Each is a sum over the batch, divided by the number of objects."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import generalized_box_iou_loss

from compress.tasks.centres import Targets, boxes_at

WEIGHTS = {"centre": 1.0, "size": 0.1, "offset": 0.1, "giou": 2.0, "teacher": 1.0}
NEIGHBOURS = torch.cartesian_prod(torch.arange(-1, 2), torch.arange(-1, 2))


def focal(logits: Tensor, target: Tensor) -> Tensor:
    """CornerNet's focal loss: a cell is positive where the target is 1, and the others count by (1 - target)⁴."""
    p = logits.sigmoid()
    positive = (1 - p).square() * F.logsigmoid(logits)
    negative = (1 - target).square().square() * p.square() * F.logsigmoid(-logits)
    return -torch.where(target == 1, positive, negative).sum()


def _giou(maps: Tensor, targets: Targets) -> Tensor:
    """The peak often lands one cell off, so the cells around a centre learn its box too."""
    last = torch.tensor(maps.shape[:1:-1], device=maps.device) - 1
    cells = (targets.cell[:, None] + NEIGHBOURS.to(maps.device)).clamp(min=0).minimum(last)
    image = targets.image[:, None]
    weight = targets.centres.amax(dim=1)[image, cells[..., 1], cells[..., 0]]
    centre = targets.cell + targets.offset
    truth = torch.cat([centre - targets.extent / 2, centre + targets.extent / 2], dim=1)
    losses = generalized_box_iou_loss(boxes_at(maps, image, cells), truth[:, None].expand(-1, len(NEIGHBOURS), -1))
    return (losses * weight / weight.sum(dim=1, keepdim=True)).sum()


def _distillation(maps: Tensor, teacher: Tensor) -> Tensor:
    """The teacher's scores are soft targets, and its boxes count as much as it is sure of them."""
    logits, scores = maps[:, :-4], teacher[:, :-4].sigmoid()
    centres = (
        F.binary_cross_entropy_with_logits(logits, scores, reduction="none") * (logits.sigmoid() - scores).square()
    )
    boxes = (maps[:, -4:] - teacher[:, -4:]).abs() * scores.amax(dim=1, keepdim=True).square()
    return 4 * centres.sum() + 0.25 * boxes.sum()


def losses(
    outputs: tuple[Tensor, ...], targets: Targets, box_loss: str = "l1", teacher: Tensor | None = None
) -> dict[str, Tensor]:
    """The unweighted terms, for the maps and the foreground logits if there are any."""
    maps, *foreground = (output.float() for output in outputs)
    terms = {"centre": focal(maps[:, :-4], targets.centres)}
    if foreground:
        terms["foreground"] = focal(foreground[0], targets.foreground)
    if box_loss == "giou":
        terms["giou"] = _giou(maps, targets)
    else:
        extent, offset = maps[targets.image, -4:, targets.cell[:, 1], targets.cell[:, 0]].split(2, dim=1)
        terms["size"] = (extent - targets.extent).abs().sum()
        terms["offset"] = (offset - targets.offset).abs().sum()
    if teacher is not None:
        terms["teacher"] = _distillation(maps, teacher.float())
    return {name: term / max(1, len(targets.image)) for name, term in terms.items()}
