"""What the benchmarks share."""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn

import compress
from compress import machine
from compress.card import Preprocess, Size, example_for, update_card
from compress.files import write_text
from compress.measure.corpus import Corpus
from compress.measure.entries import describe
from compress.measure.latency import TimingConfig, result_of, time_models
from compress.methods import narrow
from compress.report import formats, terminal
from compress.report.analysis import Analysis, Timed
from compress.report.table import Cell, Table, number, ratio
from compress.store.results import BASELINE, Entry, Machine
from tests.dense_networks import UNet, Yolo
from tests.weights import lively

OWN_NETWORKS = {"unet": UNet, "yolo": Yolo}
PRECISIONS = ("fp32", "int8")


def parser(description: str | None, name: str) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--out", type=Path, default=Path("runs/benchmarks", name), help="where its tables go")
    return arguments


def network(name: str, size: Size, classes: int | None = None, width: float = 1) -> nn.Module:
    """With the same random weights on every run, so that LiteRT's conversion of it is found in the cache."""
    torch.manual_seed(0)
    if name in OWN_NETWORKS:
        model = (OWN_NETWORKS[name](classes=classes) if classes else OWN_NETWORKS[name]()).eval()
        update_card(model, preprocess=Preprocess(size=size), trained="none")
    else:
        model = compress.create(name, classes, size)
    return model if width == 1 else narrow(model, example_for(model), width)


def variant(model: nn.Module, method: str) -> nn.Module:
    torch.manual_seed(0)
    example = example_for(model)
    return lively(model if method == BASELINE else compress.swap(model, method, example), example)


class Noise(Corpus):
    """Calibration for untrained models. Latency does not depend on the ranges."""

    def __init__(self) -> None:
        pass

    def quantisation_images(self, model: nn.Module) -> Tensor:
        return example_for(model, 4)


def timed(models: dict[str, nn.Module], bench: TimingConfig) -> Analysis:
    """In one interleaved measurement."""
    return Analysis(result_of(describe(models, None)[0], time_models(models, bench, Noise()), bench))


def side_by_side(analysis: Analysis, entry: Entry, precision: str) -> dict[str, Cell | str]:
    """Each runtime's time, and native's lead over the fastest of the others, which may be in fp32."""
    cells: dict[str, Cell | str] = {}
    for runtime in analysis.runtimes(precision):
        own: Timed | None = analysis.timed.get((entry.name, runtime, precision))
        cells[f"{runtime} (ms)"] = number(own.ms if own else None)
    best = analysis.best_other(entry, precision)
    over = f"{best.timing.runtime} {best.timing.precision}" if best else "no peer"
    return cells | {"lead": ratio(analysis.gains(entry, precision)["runtime"]), "over": over}


def score_of(analysis: Analysis, timed: Timed) -> float:
    """The artefact's own, on the held-out split."""
    score = analysis.artefact_score(timed)
    assert score
    return score.value


def peers(*analyses: Analysis) -> str:
    """The other runtimes that were really timed."""
    timed_on = (runtime for analysis in analyses for _, runtime, _ in analysis.timed)
    return ", ".join(runtime for runtime in dict.fromkeys(timed_on) if runtime != "native")


def left_out(analysis: Analysis, precision: str) -> list[str]:
    skipped = (timing for timing in analysis.result.timings if timing.skipped and timing.precision == precision)
    return [f"Not timed for {timing.model}: {timing.skipped}" for timing in skipped]


def publish(out: Path, title: str, answer: str, *tables: Table) -> None:
    here = Machine(**machine.describe())
    libraries = ", ".join(f"{name} {version}" for name, version in here.libraries.items())
    section = {"title": title, "answer": answer, "conditions": f"{here.name}; {libraries}.", "tables": tables}
    write_text(out.with_name(f"{out.name}.md"), formats.render("md", sections=[section]))
    terminal.show([*tables, answer])
