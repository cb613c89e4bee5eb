"""What methods share: a swap in progress, and the choice of units."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, Literal

import torch
from pydantic import Field, PositiveInt, field_validator
from torch import Tensor, nn

from compress.blocks.layers import ConvUnit
from compress.card import Record, Replace, Select
from compress.console import say
from compress.errors import UserError, suggestion
from compress.graph.channels import Coupling, couple
from compress.graph.trace import Graph, trace
from compress.graph.units import Unit, find_units
from compress.methods import edits

ROLES = ("auto", "expand", "project", "all")


class Options(Record):
    layers: tuple[str, ...] = ("auto",)
    macs: float | None = Field(default=None, gt=0, le=1)  # l1 and width: the share of the MACs to keep
    keep: float | None = Field(default=None, gt=0, le=1)  # l1: or else the share of each layer's channels
    from_scratch: bool = False
    cheap_kernel: Literal[1, 3, 5] = 1  # Ghost blocks: the paper's is 1, and GhostNet's 3
    gate_offset: float | None = None  # Ghost-PE and Ghost-PC: by default 1 from scratch, and 0 when inheriting
    gate: bool = True  # False leaves only the offset: the control that shows what the gate contributes
    groups: PositiveInt = 2  # Micro
    reduction: float = Field(default=2.0, gt=0)  # Micro: the input width over the hidden width

    @field_validator("layers", mode="before")
    @classmethod
    def _split(cls, layers: Any) -> Any:
        entries = [layers] if isinstance(layers, str) else layers
        if not isinstance(entries, list | tuple):
            return layers
        return [part.strip() for entry in entries for part in str(entry).split(",") if part.strip()] or ["auto"]


@dataclass
class Surgery:
    """A copy of a model that is being changed. The graph describes it as it was before the first edit."""

    model: nn.Module
    example: Tensor
    options: Options
    skipped: dict[str, str] = field(default_factory=dict)
    # For each layer that can be refitted, the original layer and the channels of it that it should reproduce.
    lineage: dict[str, tuple[str, Tensor]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.graph: Graph = trace(self.model, self.example, training_outputs=True)
        self.units = find_units(self.graph)
        for op in self.graph.ops:
            dense = op.kind in ("conv", "linear") and not op.depthwise
            if (dense or (op.kind == "norm" and op.inputs[0].depthwise)) and self.graph.editable(op):
                self.lineage[op.layer] = op.layer, torch.arange(op.channels)

    @cached_property
    def coupling(self) -> Coupling:
        return couple(self.graph)

    def in_scope(self, layer: str) -> bool:
        """A model may name the part of it that is swapped unless `--layers` names another."""
        scope = getattr(self.model, "swap_scope", None)
        return scope is None or layer.startswith(f"{scope}.")

    def choose(self, meant_for: str) -> list[Unit]:
        """The units that `options.layers` asks for."""
        if not self.units:
            raise UserError("This model has no pointwise units (dense 1×1 convolutions) to swap. Try --method l1.")
        chosen: set[str] = set()
        for pattern in self.options.layers:
            if pattern in ROLES:
                role = meant_for if pattern == "auto" else pattern
                scoped = [unit for unit in self.units if self.in_scope(unit.name)]
                matches = [unit for unit in scoped if role in (unit.role, "all")]
                if pattern == "auto" and all(unit.obstacle for unit in matches):
                    matches = scoped
                    if not all(unit.obstacle for unit in matches):
                        say(f"The method is meant for '{role}' units, and the model has none left: taking all units.")
            else:
                matches = [unit for unit in self.units if fnmatchcase(unit.name, pattern) or _below(unit, pattern)]
            if not matches:
                names = [*ROLES, *(unit.name for unit in self.units)]
                raise UserError(
                    f"--layers '{pattern}' matches no pointwise unit.{suggestion(pattern, names)} "
                    "`compress inspect` lists them."
                )
            chosen |= {unit.name for unit in matches}
        self.skipped |= {unit.name: unit.obstacle for unit in self.units if unit.name in chosen and unit.obstacle}
        return [unit for unit in self.units if unit.name in chosen and not unit.obstacle]

    def select(self, layer: str, inputs: list[int] | None, outputs: list[int] | None) -> None:
        edits.apply(self.model, Select.model_validate({"layer": layer, "inputs": inputs, "outputs": outputs}))
        if layer in self.lineage and outputs is not None:
            self.lineage[layer] = self.lineage[layer][0], self.lineage[layer][1][outputs]

    def replace(self, unit: Unit, block: str, **arguments: Any) -> nn.Module:
        """Put a block in the unit's place, with the unit's widths, stride, BatchNorm and activation."""
        absorbed = unit.norm or unit.act
        separate = unit.act and unit.norm and not f"{unit.act.layer}.".startswith(f"{unit.norm.layer}.")
        arguments = {
            "inputs": unit.widths[0],
            "outputs": unit.widths[1],
            "stride": list(unit.conv.attrs["stride"]),
            "act": unit.act and unit.act.attrs["function"],
            "eps": unit.norm and self.model.get_submodule(unit.norm.layer).eps,
            **arguments,
        }
        names = tuple(op.layer for op in (absorbed, separate and unit.act) if op)
        return edits.apply(self.model, Replace(layer=unit.name, absorbed=names, block=block, arguments=arguments))

    def hand_over(self, unit: Unit, heir: str, channels: Tensor) -> None:
        """Give the block's ConvUnit `heir` the bias and BatchNorm of these channels of the unit that it replaced."""
        target, conv = self.model.get_submodule(f"{unit.name}.{heir}"), unit.conv.module
        assert isinstance(target, ConvUnit) and isinstance(conv, nn.Conv2d)
        bias = conv.weight.new_zeros(len(channels)) if conv.bias is None else conv.bias[channels]
        if unit.norm and unit.norm.module:
            old = unit.norm.module.state_dict()
            state = {key: value[channels] if value.ndim else value for key, value in old.items()}
            target.norm.load_state_dict(state | {"running_mean": state["running_mean"] - bias}, strict=False)
        else:
            target.conv.get_parameter("bias").copy_(bias)
        origin, own = self.lineage.pop(unit.name)
        self.lineage[f"{unit.name}.{heir}.conv"] = origin, own[channels]


def _below(unit: Unit, pattern: str) -> bool:
    return fnmatchcase(unit.name, f"{pattern}.*")


def pass_through(layer: ConvUnit, mean: Tensor, variance: Tensor, gain: float = 1.0) -> None:
    """Make the BatchNorm multiply by `gain`: exactly in eval mode, and in training if its input has these moments."""
    if isinstance(layer.norm, nn.BatchNorm2d):
        state = {"weight": gain * (variance + layer.norm.eps).sqrt(), "bias": gain * mean}
        layer.norm.load_state_dict(state | {"running_mean": mean, "running_var": variance}, strict=False)
    else:
        layer.conv.weight.mul_(gain)
        layer.conv.get_parameter("bias").zero_()
