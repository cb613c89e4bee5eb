"""The Ghost blocks. `main` inherits the stronger half of the filters, and each stands in for a weaker one."""

from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

from compress.blocks import Ghost
from compress.graph.units import Unit
from compress.methods import edits
from compress.methods.editor import Editor, pass_through
from compress.methods.method import CommonOptions, Method, Settings, on_roles

# Ghost-PC adds `cheap` to the inherited half too, so it starts almost silent. At 0, a ReLU would pass it no gradient.
CHEAP_GAIN = {"ghost": 1.0, "ghost-pe": 1.0, "ghost-pc": 0.01}


class GhostOptions(CommonOptions):
    cheap_kernel: Literal[1, 3, 5] = 1  # the paper's is 1, and GhostNet's 3


class GatedOptions(GhostOptions):
    gate_offset: float | None = None  # by default 1 from scratch, and 0 when inheriting
    gate: bool = True  # False leaves only the offset: the control that shows what the gate contributes


def _pair_up(filters: Tensor) -> list[int]:
    """The unit's channels in the block's order: the kept ones, then the one that each of them stands in for."""
    half = (len(filters) + 1) // 2
    kept, dropped = filters.abs().sum(dim=1).argsort(descending=True, stable=True).split(half)
    directions = F.normalize(filters, dim=1)
    similarity = directions[kept] @ directions[dropped].T
    paired, partners = linear_sum_assignment(similarity.float().cpu(), maximize=True)
    single = sorted(set(range(half)) - set(paired))  # an odd width leaves one, whose copy is the channel that is cut
    return kept[[*paired, *single]].tolist() + dropped[partners].tolist()


def _reorder(editor: Editor, unit: Unit, order: list[int]) -> bool:
    """Permute the unit and everything that reads it, if that can be done. It spares the block an index map."""
    carriers = editor.coupling.free_order(unit.conv)
    if carriers is None:
        return False
    for op in editor.coupling.layers:
        inputs, outputs = (tuple(order) if each in carriers else None for each in (op.inputs[0], op))
        if inputs or outputs:
            editor.apply(edits.Select(layer=op.layer, inputs=inputs, outputs=outputs))
    return True


def _moments(block: Ghost) -> tuple[Tensor, Tensor]:
    """The mean and variance of `main`, taking what its BatchNorm gives out to be normally distributed."""
    norm, weight = block.main.norm, block.main.conv.weight
    quantiles = torch.special.ndtri(torch.linspace(0.005, 0.995, 100)).to(weight)
    normal = quantiles[:, None].expand(-1, len(weight))
    values = block.main.act(normal * norm.weight + norm.bias if isinstance(norm, nn.BatchNorm2d) else normal.clone())
    return values.mean(dim=0), values.var(dim=0)


def _arguments(unit: Unit, options: GhostOptions) -> Settings:
    arguments: Settings = {"kernel": options.cheap_kernel}
    if isinstance(options, GatedOptions):
        arguments["offset"] = float(options.from_scratch) if options.gate_offset is None else options.gate_offset
        arguments["gated"] = options.gate
        if options.gate and unit.norm is None:
            arguments["bounded"] = True
    return arguments


def _swap(name: str, meant_for: str, editor: Editor, options: GhostOptions) -> None:
    units = editor.choose(meant_for)
    if options.from_scratch:
        for unit in units:
            editor.replace(unit, name, **_arguments(unit, options))
        return
    orders = {}
    for unit in units:  # before any is replaced, because reordering one unit edits the next
        pairs = _pair_up(editor.filters(unit))
        orders[unit.name] = torch.arange(len(pairs)) if _reorder(editor, unit, pairs) else torch.tensor(pairs)
    for unit in units:
        order, filters = orders[unit.name], editor.filters(unit)
        index = None if order.equal(torch.arange(len(order))) else order.argsort().tolist()
        block = editor.replace(unit, name, index=index, **_arguments(unit, options))
        assert isinstance(block, Ghost)
        kept = order[: block.main.conv.out_channels]
        block.main.conv.weight.copy_(filters[kept, :, None, None])
        editor.inherit(unit, block.main, kept)
        pass_through(block.cheap, *_moments(block), CHEAP_GAIN[name])


GHOST = Method(partial(_swap, "ghost", "expand"), GhostOptions, on_roles("expand", "project"))
GHOST_PE = Method(partial(_swap, "ghost-pe", "expand"), GatedOptions, on_roles("expand"))
GHOST_PC = Method(partial(_swap, "ghost-pc", "project"), GatedOptions, on_roles("project"))
