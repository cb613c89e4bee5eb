"""Models side by side on this machine: each is built for every runtime and precision, scored, and timed."""

import datetime
import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import nn

from compress import runtimes
from compress.card import Record, card_of, example_for
from compress.console import progress, say
from compress.engines import Artefact
from compress.errors import UserError
from compress.measure.corpus import Corpus
from compress.runtimes.base import Compiled, Job, Unsupported
from compress.store.results import Entry, Machine, Protocol, Result, Timing
from compress.tasks.centres import decode
from compress.timing import machine, session
from compress.timing.loop import interleave


class Bench(Record):
    """What to time, and for how long."""

    runtimes: tuple[str, ...] = ()  # by default native where it is installed, ONNX Runtime and OpenVINO
    precisions: tuple[str, ...] = ("fp32",)
    threads: PositiveInt = 1
    batch: PositiveInt = 1
    seconds: PositiveFloat = session.DEFAULT_SECONDS
    label: str | None = None
    avx2: bool = False  # hold every runtime to AVX2, as an older CPU would

    def pairs(self) -> Iterator[tuple[str, str]]:
        """Each runtime with each precision."""
        chosen = self.runtimes or (runtimes.default_runtime(), "onnxruntime", "openvino")
        return product(dict.fromkeys(chosen), dict.fromkeys(self.precisions))

    def check(self, calibrated: bool) -> None:
        """Commands call this before any long work."""
        runtimes.check_settings(self.runtimes, self.precisions, calibrated)
        session.check_threads(self.threads)
        if self.avx2 and "AVX2" not in machine.instruction_sets():
            raise UserError("This CPU has no AVX2 to be held to. Drop --avx2.")

    def job(self, model: nn.Module, folder: Path, corpus: Corpus | None) -> Job:
        images = corpus.quantisation_images(model) if corpus and "int8" in self.precisions else None
        target = "x86-64-avx2" if self.avx2 else "host"
        return Job(model, example_for(model, self.batch), folder, self.threads, images, target)

    def here(self) -> Machine:
        return Machine(**machine.describe(self.label), held_to="AVX2" if self.avx2 else None)

    def slot(self, name: str, runtime: str, precision: str) -> dict[str, Any]:
        return {"model": name, "runtime": runtime, "precision": precision, "threads": self.threads, "batch": self.batch}


def file_bytes(artefact: Artefact) -> int:
    return sum(path.stat().st_size for path in runtimes.files_of(artefact))


def _decode_ms(job: Job) -> float:
    with torch.no_grad():
        maps = job.model(job.example[:1])
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return median(interleave([partial(decode, maps)], 0.2)[0])
    finally:
        torch.set_num_threads(before)


def _examine(
    job: Job, runtime: str, precision: str, bench: Bench, corpus: Corpus | None, artefact: Artefact
) -> dict[str, Any]:
    """What can be known of an artefact besides its latency."""
    facts: dict[str, Any] = {"file_bytes": file_bytes(artefact)}
    if corpus and card_of(job.model).trained == "all" and not bench.avx2:  # this process is not held to AVX2
        task = corpus.task(job.model)
        predictions = task.predict(Compiled(runtime, artefact.shape, artefact.load()))
        facts["score"] = task.headline(predictions)
    if runtime == "native":
        from compress.runtimes.native.profile import profile

        facts["layers"] = profile(job, precision, seconds=0.2)
    return facts


def time_models(
    models: Mapping[str, nn.Module], bench: Bench, corpus: Corpus | None = None, *, brief: bool = False
) -> list[Timing]:
    """`corpus` calibrates int8, and scores the artefacts of trained models. `brief` asks for latency alone."""
    bench.check(corpus is not None)
    slots, built = [], []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for number, (name, model) in enumerate(models.items()):
            if not brief:
                say(f"Compiling {name}")
            job = bench.job(model, Path(folder, str(number)), corpus)
            decoding = _decode_ms(job) if card_of(model).task == "detect" and not brief else None
            for runtime, precision in bench.pairs():
                slots.append(slot := bench.slot(name, runtime, precision))
                try:
                    if bench.avx2 and runtime not in ("native", "openvino"):
                        raise Unsupported(f"{runtime} cannot be held to AVX2.")
                    artefact = runtimes.build(job, runtime, precision)
                except Unsupported as error:
                    slot["skipped"] = str(error)
                    continue
                if not brief:
                    slot |= _examine(job, runtime, precision, bench, corpus, artefact) | {"decode_ms": decoding}
                built.append((slot, artefact))
        if not built:
            raise Unsupported(slots[0]["skipped"])
        environment = {"ONEDNN_MAX_CPU_ISA": "AVX2"} if bench.avx2 else {}
        watch = partial(progress, description="Timing")
        answers = session.measure([artefact for _, artefact in built], bench.seconds, environment, watch)
    for (slot, _), answer in zip(built, answers, strict=True):
        slot |= answer
    if warning := session.noise_warning([answer["samples_ms"] for answer in answers]):
        say(warning)
    return [Timing(**slot) for slot in slots]


def result_of(entries: list[Entry], timings: list[Timing], bench: Bench, protocol: Protocol | None = None) -> Result:
    return Result(
        date=datetime.date.today().isoformat(), machine=bench.here(), protocol=protocol, models=entries, timings=timings
    )
