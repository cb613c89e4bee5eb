"""The output layer: how many classes it tells apart, and a new one for other classes."""

import torch
from torch import Tensor, nn

from compress.card import card_of, update_card
from compress.errors import UserError
from compress.graph.trace import trace
from compress.methods import edits
from compress.models.probe import run_once
from compress.outputs import leaves
from compress.tasks import task_of


def class_count(model: nn.Module, example: Tensor) -> int:
    outputs = run_once(model, example)
    count = task_of(model).class_count(outputs)
    if count is None:
        shapes = " and ".join("×".join(map(str, tensor.shape)) for tensor in leaves(outputs))
        raise UserError(
            f"A classifier must return one N×classes tensor, but for one image this model returns {shapes}."
        )
    return count


@torch.no_grad()
def replace_head(model: nn.Module, example: Tensor, classes: int, seed: int = 0) -> None:
    """In place. A detector keeps its box regression, and the prior in its bias."""
    graph, card = trace(model, example), card_of(model)
    head = next((op for op in reversed(graph.ops) if op.macs), graph.ops[0])
    if not graph.editable(head) or head.channels != graph.outputs[0].channels or graph.follower(head, "norm"):
        raise UserError(f"This model's output layer cannot be replaced. Build it with {classes} classes.")
    kept = range(head.channels - task_of(model).extra_channels, head.channels)
    layer = edits.apply(model, edits.Select(layer=head.layer, outputs=(*[0] * classes, *kept)))
    weight = layer.get_parameter("weight")
    weight[:classes].normal_(std=0.01, generator=torch.Generator(weight.device).manual_seed(seed))
    update_card(model, class_names=None, trained="none" if card.trained == "none" else "backbone")
