"""What methods share: a model that is being edited, and the choice of units."""

from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from compress.blocks.layers import Block, ConvUnit
from compress.card import Edit
from compress.console import say
from compress.errors import UserError, suggestion
from compress.graph.branches import head_holders, trace_with_heads, weighted_layers
from compress.graph.channels import Coupling, couple
from compress.graph.copying import copy_model
from compress.graph.residuals import is_within
from compress.graph.sharing import aliased_layers
from compress.graph.streams import Stream, find_streams
from compress.graph.trace import trace
from compress.graph.units import SHARED, Unit, find_units
from compress.methods import edits
from compress.methods.edits.materialise import has_computed_weights
from compress.methods.method import CommonOptions
from compress.methods.refit import Lineage, own_lineage

ROLES = ("auto", "expand", "project", "all")


@dataclass
class Editor:
    """Holds a copy of a model while a method changes it. The graph describes it as it was before the first edit."""

    model: nn.Module
    example: Tensor
    options: CommonOptions = field(default_factory=CommonOptions)
    images: Tensor | None = None  # training images, for a method that chooses on data
    skipped: dict[str, str] = field(default_factory=dict)  # the chosen units that stay as they are, and why

    def __post_init__(self) -> None:
        if has_computed_weights(self.model):
            self.model = copy_model(self.model)
            edits.apply(self.model, edits.Materialise())
        self.graph = trace(self.model, self.example)
        self.deployed = weighted_layers(self.graph)
        self.head_holders = head_holders(self.model, self.example, self.graph)
        if self.head_holders or hasattr(self.model, "training_outputs"):
            self.graph = trace_with_heads(self.model, self.example, self.head_holders)
        self.units = self._find_units()
        self.lineage: Lineage = own_lineage(self.graph)

    def _find_units(self) -> list[Unit]:
        units, aliased = [], aliased_layers(self.model)
        for unit in find_units(self.graph):
            if aliased & {unit.name, *unit.absorbed}:
                unit = replace(unit, obstacle=unit.obstacle or SHARED)
            elif unit.name not in self.deployed:
                unit = replace(unit, obstacle=unit.obstacle or "runs only in training")
            units.append(unit)
        return units

    @cached_property
    def coupling(self) -> Coupling:
        return couple(self.graph)

    @cached_property
    def streams(self) -> dict[str, Stream]:
        return find_streams(self.coupling)

    def in_scope(self, layer: str) -> bool:
        """A model may name the part of it that is swapped unless `--layers` names another."""
        scope = getattr(self.model, "swap_scope", None)
        return scope is None or layer.startswith(f"{scope}.")

    def _with_role(self, role: str) -> list[Unit]:
        return [unit for unit in self.units if self.in_scope(unit.name) and role in (unit.role, "all")]

    def _matching(self, pattern: str, meant_for: str) -> list[Unit]:
        if pattern not in ROLES:
            globs = pattern, f"{pattern}.*"
            return [unit for unit in self.units if any(fnmatchcase(unit.name, glob) for glob in globs)]
        matches = self._with_role(meant_for if pattern == "auto" else pattern)
        if pattern == "auto" and all(unit.obstacle for unit in matches):
            matches = self._with_role("all")
            if not all(unit.obstacle for unit in matches):
                say(f"The method is meant for '{meant_for}' units, and the model has none left: taking all units.")
        return matches

    def choose(self, meant_for: str) -> list[Unit]:
        """The units that `options.layers` asks for."""
        if not self.units:
            raise UserError("This model has no pointwise units (dense 1×1 convolutions) to swap. Try --method l1.")
        chosen: set[str] = set()
        for pattern in self.options.layers:
            matches = self._matching(pattern, meant_for)
            if not matches:
                names = [*ROLES, *(unit.name for unit in self.units)]
                raise UserError(
                    f"--layers '{pattern}' matches no pointwise unit.{suggestion(pattern, names)} "
                    "`compress inspect` lists them."
                )
            chosen |= {unit.name for unit in matches}
        self.skipped |= {unit.name: unit.obstacle for unit in self.units if unit.name in chosen and unit.obstacle}
        return [unit for unit in self.units if unit.name in chosen and not unit.obstacle]

    def apply(self, *changes: Edit) -> None:
        for edit in changes:
            edits.apply(self.model, edit)
            if isinstance(edit, edits.Select) and edit.outputs and edit.layer in self.lineage:
                origin, channels = self.lineage[edit.layer]
                self.lineage[edit.layer] = origin, channels[list(edit.outputs)]
            elif isinstance(edit, edits.Remove):
                self.lineage = {layer: own for layer, own in self.lineage.items() if not is_within(layer, edit.layer)}

    def filters(self, unit: Unit) -> Tensor:
        """The unit's weights as they are after the edits so far: outputs × inputs."""
        return self.model.get_parameter(f"{unit.name}.weight").flatten(1)

    def replace(self, unit: Unit, block: str, **arguments: Any) -> Block:
        """Put a block in the unit's place, with the unit's widths, stride, BatchNorm and activation."""
        arguments = {
            "inputs": unit.widths[0],
            "outputs": unit.widths[1],
            "stride": list(unit.conv.attrs.get("stride", (1, 1))),
            "act": unit.act and unit.act.attrs["function"],
            **({"eps": self.model.get_submodule(unit.norm.layer).eps} if unit.norm else {"batch_norm": False}),
            **arguments,
        }
        self.apply(edits.Replace(layer=unit.name, absorbed=unit.absorbed, block=block, arguments=arguments))
        return next(module for module in self.model.get_submodule(unit.name).modules() if isinstance(module, Block))

    def inherit(self, unit: Unit, successor: ConvUnit, channels: Tensor) -> None:
        """Give a layer of the block the bias and BatchNorm of these channels of the unit that it replaced."""
        layer = unit.conv.module
        assert isinstance(layer, nn.Conv2d | nn.Linear)
        bias = layer.weight.new_zeros(len(channels)) if layer.bias is None else layer.bias[channels]
        if unit.norm and unit.norm.module:
            old = unit.norm.module.state_dict()
            state = {key: value[channels] if value.ndim else value for key, value in old.items()}
            successor.norm.load_state_dict(state | {"running_mean": state["running_mean"] - bias}, strict=False)
        else:
            successor.conv.get_parameter("bias").copy_(bias)
        within = self.model.get_submodule(unit.name).named_modules(prefix=unit.name)
        name = next(name for name, module in within if module is successor.conv)
        origin, own = self.lineage.pop(unit.name)
        self.lineage[name] = origin, own[channels]


def pass_through(layer: ConvUnit, mean: Tensor, variance: Tensor, gain: float = 1.0) -> None:
    """Make the BatchNorm multiply by `gain`: exactly in eval mode, and in training if its input has these moments."""
    if isinstance(layer.norm, nn.BatchNorm2d):
        state = {"weight": gain * (variance + layer.norm.eps).sqrt(), "bias": gain * mean}
        layer.norm.load_state_dict(state | {"running_mean": mean, "running_var": variance}, strict=False)
    else:
        layer.conv.weight.mul_(gain)
        layer.conv.get_parameter("bias").zero_()
