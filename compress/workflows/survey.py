"""What a model is made of, and what a swap has changed in it."""

import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from compress import runtimes
from compress.card import card_of, example_for, preprocess_of
from compress.graph.counts import fvcore_macs, on_a_copy, thop_macs
from compress.graph.ops import Op
from compress.graph.trace import trace
from compress.graph.units import find_units
from compress.measure.corpus import Corpus
from compress.measure.latency import TimingConfig
from compress.methods.edits import Replace
from compress.runtimes.exported import counts_of
from compress.store.results import Layer


def totals(model: nn.Module) -> dict[str, Any]:
    card = card_of(model)
    names = {"model": card.title, "form": card.source and card.source.form, "size": preprocess_of(model).size}
    return names | asdict(counts_of(model))


def survey(model: nn.Module) -> dict[str, Any]:
    """Its totals and layers, and its MACs as other tools count them."""
    example = example_for(model)
    others = {"thop_macs": thop_macs(model, example), "fvcore_macs": fvcore_macs(model, example)}
    return totals(model) | {"layers": layers(model)} | others


def kernel_profile(model: nn.Module, timing: TimingConfig, corpus: Corpus | None) -> tuple[list[Layer], float]:
    """The time of each native kernel, and the most MACs that this CPU does in a millisecond."""
    runtimes.require_native()
    from compress.runtimes.native.profile import peak_macs_per_ms, profile

    (precision,) = timing.precisions
    with tempfile.TemporaryDirectory() as folder:
        job = timing.job(model, Path(folder), corpus)
        return profile(job, precision), peak_macs_per_ms(job, precision)


def headline(facts: dict[str, Any]) -> str:
    form = f" ({facts['form']} form)" if facts["form"] else ""
    size = "×".join(map(str, facts["size"]))
    return f"{facts['model']}{form} at {size} px: {facts['params']:,} parameters, {facts['macs']:,} MACs."


def layers(model: nn.Module) -> list[dict[str, Any]]:
    """Every convolution and linear layer. Dense 1×1s have a role, and a reason if they cannot be swapped."""
    return on_a_copy(_layers, model, example_for(model))


def _kind(op: Op) -> str:
    if op.kind == "linear":
        return "linear"
    return "depthwise" if op.depthwise else "grouped" if op.attrs["groups"] > 1 else "dense"


def _layers(model: nn.Module, example: Tensor) -> list[dict[str, Any]]:
    graph = trace(model, example)
    units, total, found = {unit.conv: unit for unit in find_units(graph)}, sum(op.macs for op in graph.ops), []
    for op in filter(lambda op: op.macs, graph.ops):
        unit, weights = units.get(op), (op.attrs["weight"], op.attrs["bias"])
        found.append(
            {
                "name": op.layer,
                "role": unit.role if unit else _kind(op),
                "inputs": op.inputs[0].channels,
                "outputs": op.channels,
                "params": sum(weight.numel() for weight in weights if weight is not None),
                "macs": op.macs,
                "share": op.macs / total,
                "swappable": bool(unit and not unit.obstacle),
                "skipped": unit and unit.obstacle,
            }
        )
    return found


def changes(before: nn.Module, after: nn.Module) -> dict[str, str]:
    """By layer: the block that has replaced it, its new width, or that it is gone. And any new size of the input."""
    new = card_of(after).edits[len(card_of(before).edits) :]
    blocks = {edit.layer: edit.block for edit in new if isinstance(edit, Replace)}
    widths, found = {layer["name"]: layer["outputs"] for layer in layers(after)}, {}
    old_size, new_size = ("×".join(map(str, preprocess_of(model).size)) for model in (before, after))
    if old_size != new_size:
        found["input"] = f"{old_size} → {new_size}"
    for layer in layers(before):
        name, width = layer["name"], layer["outputs"]
        if name in blocks:
            found[name] = blocks[name]
        elif name in widths and widths[name] != width:
            found[name] = f"{width} → {widths[name]} channels"
        elif name not in widths and not any(name.startswith(f"{block}.") for block in blocks):
            found[name] = "removed"
    return found
