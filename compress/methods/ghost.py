"""The Ghost blocks. `main` inherits the stronger half of the filters, and each stands in for a weaker one."""

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

from compress.blocks import Ghost
from compress.graph.units import Unit
from compress.methods.base import Surgery, pass_through

# Ghost-PC adds `cheap` to the inherited half too, so it starts almost silent. At 0, a ReLU would pass it no gradient.
CHEAP_GAIN = {"ghost": 1.0, "ghost-pe": 1.0, "ghost-pc": 0.01}


def _pair_up(filters: Tensor) -> list[int]:
    """The unit's channels in the block's order: the kept ones, then the one that each of them stands in for."""
    half = (len(filters) + 1) // 2
    kept, dropped = filters.abs().sum(dim=1).argsort(descending=True, stable=True).split(half)
    directions = F.normalize(filters, dim=1)
    paired, partners = linear_sum_assignment((directions[kept] @ directions[dropped].T).cpu(), maximize=True)
    single = sorted(set(range(half)) - set(paired))  # an odd width leaves one, whose copy is the channel that is cut
    return kept[[*paired, *single]].tolist() + dropped[partners].tolist()


def _reorder(surgery: Surgery, unit: Unit, order: list[int]) -> bool:
    """Permute the unit and everything that reads it, if that can be done. It spares the block an index map."""
    carriers = surgery.coupling.free_order(unit.conv)
    if carriers is None:
        return False
    for op in surgery.coupling.layers:
        inputs, outputs = (order if each in carriers else None for each in (op.inputs[0], op))
        if inputs or outputs:
            surgery.select(op.layer, inputs, outputs)
    return True


def _moments(block: Ghost) -> tuple[Tensor, Tensor]:
    """The mean and variance of `main`, taking what its BatchNorm gives out to be normally distributed."""
    norm, weight = block.main.norm, block.main.conv.weight
    normal = torch.special.ndtri(torch.linspace(0.005, 0.995, 100).to(weight))[:, None].expand(-1, len(weight))
    values = block.main.act(normal * norm.weight + norm.bias if isinstance(norm, nn.BatchNorm2d) else normal.clone())
    return values.mean(dim=0), values.var(dim=0)


def swap(name: str, surgery: Surgery, units: list[Unit]) -> None:
    options = surgery.options
    arguments: dict[str, object] = {"kernel": options.cheap_kernel}
    if name != "ghost":
        arguments["offset"] = float(options.from_scratch) if options.gate_offset is None else options.gate_offset
        arguments["gated"] = options.gate
    if options.from_scratch:
        for unit in units:
            surgery.replace(unit, name, **arguments)
        return
    orders = {}
    for unit in units:  # before any is replaced, because reordering one unit edits the next
        pairs = _pair_up(surgery.model.get_parameter(f"{unit.name}.weight").flatten(1))
        orders[unit.name] = torch.arange(len(pairs)) if _reorder(surgery, unit, pairs) else torch.tensor(pairs)
    for unit in units:
        order, weight = orders[unit.name], surgery.model.get_parameter(f"{unit.name}.weight")
        index = None if order.equal(torch.arange(len(order))) else order.argsort().tolist()
        block = surgery.replace(unit, name, index=index, **arguments)
        assert isinstance(block, Ghost)
        kept = order[: block.main.conv.out_channels]
        block.main.conv.weight.copy_(weight[kept])
        surgery.hand_over(unit, "main", kept)
        pass_through(block.cheap, *_moments(block), CHEAP_GAIN[name])
