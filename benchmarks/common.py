"""What the benchmarks share."""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn

import compress
from compress.blocks import GhostPE
from compress.card import example_for
from compress.files import write_text
from compress.measure.corpus import Corpus
from compress.measure.entries import describe
from compress.measure.latency import Bench, result_of, time_models
from compress.report import formats, terminal
from compress.report.reading import Reading
from compress.report.table import Table
from compress.store.results import BASELINE, Machine
from compress.timing import machine


def parser(description: str | None, name: str) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--out", type=Path, default=Path("runs/benchmarks", name), help="where its tables go")
    return arguments


@torch.no_grad()
def lively(model: nn.Module, example: Tensor) -> nn.Module:
    """Non-zero gates and non-trivial BatchNorms, with statistics that keep the signal alive to the output."""
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    for module in model.modules():
        if isinstance(module, GhostPE) and module.gate:
            module.gate.weight.normal_(std=0.5)
    for norm in norms:
        norm.weight.uniform_(0.5, 1.5)
        norm.bias.normal_(std=0.3)
        norm.momentum = 1.0
    model.train()(torch.randn(4, *example.shape[1:]))
    for norm in norms:
        assert norm.running_var is not None
        norm.running_var.add_(0.5 * norm.running_var.mean())
        norm.momentum = 0.1
    return model.eval()


def variant(model: nn.Module, method: str) -> nn.Module:
    example = example_for(model)
    return lively(model if method == BASELINE else compress.swap(model, method, example), example)


class Noise(Corpus):
    """Calibration for untrained models. Latency does not depend on the ranges."""

    def __init__(self) -> None:
        pass

    def quantisation_images(self, model: nn.Module) -> Tensor:
        return example_for(model, 4)


def timed(models: dict[str, nn.Module], bench: Bench) -> Reading:
    """In one interleaved measurement."""
    return Reading(result_of(describe(models, None)[0], time_models(models, bench, Noise()), bench))


def publish(out: Path, title: str, answer: str, *tables: Table) -> None:
    here = Machine(**machine.describe())
    libraries = ", ".join(f"{name} {version}" for name, version in here.libraries.items())
    section = {"title": title, "answer": answer, "conditions": f"{here.name}; {libraries}.", "tables": tables}
    write_text(out.with_name(f"{out.name}.md"), formats.render("md", sections=[section]))
    terminal.show([*tables, answer])
