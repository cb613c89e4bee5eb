"""What the benchmarks share."""

import argparse
from pathlib import Path

from torch import Tensor, nn

import compress
from compress import machine
from compress.card import example_for
from compress.files import write_text
from compress.measure.corpus import Corpus
from compress.measure.entries import describe
from compress.measure.latency import Bench, result_of, time_models
from compress.report import formats, terminal
from compress.report.analysis import Analysis
from compress.report.table import Table
from compress.store.results import BASELINE, Machine
from tests.weights import lively


def parser(description: str | None, name: str) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--out", type=Path, default=Path("runs/benchmarks", name), help="where its tables go")
    return arguments


def variant(model: nn.Module, method: str) -> nn.Module:
    example = example_for(model)
    return lively(model if method == BASELINE else compress.swap(model, method, example), example)


class Noise(Corpus):
    """Calibration for untrained models. Latency does not depend on the ranges."""

    def __init__(self) -> None:
        pass

    def quantisation_images(self, model: nn.Module) -> Tensor:
        return example_for(model, 4)


def timed(models: dict[str, nn.Module], bench: Bench) -> Analysis:
    """In one interleaved measurement."""
    return Analysis(result_of(describe(models, None)[0], time_models(models, bench, Noise()), bench))


def publish(out: Path, title: str, answer: str, *tables: Table) -> None:
    here = Machine(**machine.describe())
    libraries = ", ".join(f"{name} {version}" for name, version in here.libraries.items())
    section = {"title": title, "answer": answer, "conditions": f"{here.name}; {libraries}.", "tables": tables}
    write_text(out.with_name(f"{out.name}.md"), formats.render("md", sections=[section]))
    terminal.show([*tables, answer])
