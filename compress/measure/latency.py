"""Models side by side on this machine: each is built for every runtime and precision, scored, and timed."""

import contextlib
import datetime
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt, field_validator
from torch import Tensor, nn

from compress import machine, runtimes
from compress.card import Record, card_of, example_for
from compress.console import progress, say
from compress.data.batches import images_in
from compress.errors import UserError, first_line, ran_out_of_memory
from compress.measure.corpus import Corpus
from compress.measure.entries import score_of
from compress.measure.timing import session
from compress.measure.timing.loop import interleave
from compress.runtimes.artefact import Artefact
from compress.runtimes.base import Job, Unsupported
from compress.runtimes.exported import ExportedModel
from compress.store.results import Entry, Machine, Protocol, Result, Timing
from compress.tasks import task_of

Slot = dict[str, Any]  # the fields of a Timing, as they become known


class TimingConfig(Record):
    """What to time, and for how long."""

    runtimes: tuple[str, ...] = ()  # by default all that are installed, but PyTorch
    precisions: tuple[str, ...] = ("fp32",)
    threads: PositiveInt = 1
    batch: PositiveInt = 1
    seconds: PositiveFloat = session.DEFAULT_SECONDS
    label: str | None = None
    avx2: bool = False  # hold every runtime to AVX2, as an older CPU would

    @field_validator("runtimes", "precisions", mode="before")
    @classmethod
    def _one_or_several(cls, names: Any) -> Any:
        return (names,) if isinstance(names, str) else names

    def pairs(self) -> Iterator[tuple[str, str]]:
        """Each runtime with each precision."""
        chosen = self.runtimes or runtimes.default_peers()
        return product(dict.fromkeys(chosen), dict.fromkeys(self.precisions))

    def pairs_and_references(self) -> list[tuple[str, str]]:
        """With each runtime's fp32 too: its int8 may be the slower of the two, or may lose too much to be chosen."""
        pairs = list(self.pairs())
        return list(dict.fromkeys(pairs + [(runtime, "fp32") for runtime, _ in pairs]))

    def check(self, calibrated: bool) -> None:
        """Commands call this before any long work."""
        runtimes.check_settings(self.runtimes, self.precisions, calibrated)
        session.check_threads(self.threads)
        if self.avx2 and "AVX2" not in machine.instruction_sets():
            raise UserError("This CPU has no AVX2 to be held to. Drop --avx2.")

    def can_hold(self, runtime: str) -> bool:
        """To AVX2, if that is asked for."""
        return not self.avx2 or runtime in ("native", "openvino")

    def job(self, model: nn.Module, folder: Path, corpus: Corpus | None, calibration: Tensor | None = None) -> Job:
        images = None
        if calibration is not None:
            images = images_in(calibration, example_for(model).shape[1:])
        elif corpus and "int8" in self.precisions:
            images = corpus.quantisation_images(model)
        target = "x86-64-avx2" if self.avx2 else "host"
        trained = card_of(model).trained != "none"
        return Job(model, example_for(model, self.batch), folder, self.threads, images, target, keep_answers=trained)

    def here(self) -> Machine:
        return Machine(**machine.describe(self.label), held_to="AVX2" if self.avx2 else None)

    def slot(self, name: str, runtime: str, precision: str) -> dict[str, Any]:
        return {"model": name, "runtime": runtime, "precision": precision, "threads": self.threads, "batch": self.batch}


def file_bytes(artefact: Artefact) -> int:
    return sum(path.stat().st_size for path in runtimes.files_of(artefact))


def _decode_ms(job: Job) -> float | None:
    if (decode := task_of(job.model).decode) is None:
        return None
    with torch.no_grad():
        maps = job.model(job.example[:1])
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return median(interleave([partial(decode, maps)], 0.2)[0])
    finally:
        torch.set_num_threads(before)


def _examine(job: Job, runtime: str, config: TimingConfig, corpus: Corpus | None, artefact: Artefact) -> Slot:
    """What can be known of an artefact besides its latency."""
    facts: dict[str, Any] = {"file_bytes": file_bytes(artefact)}
    if artefact.agreement:
        facts["agreement"] = artefact.agreement._asdict()
    runs_as_timed = runtime == "native" or not config.avx2  # only the timing processes hold a library to AVX2
    if corpus and runs_as_timed and corpus.can_score(job.model):
        compiled = job.compiled(runtime, artefact)
        task, validation = corpus.task(job.model), corpus.validation(job.model)
        held_out = score_of(compiled, task)
        facts |= {"score": held_out.value, "jackknife": held_out.jackknife}
        if validation:
            facts["val"] = held_out if validation is task else score_of(compiled, validation)
    return facts


def _time_parts(job: Job, slots: Sequence[Slot]) -> None:
    """Add the time of the model's decoding, and that of each native kernel."""
    decoding = _decode_ms(job)
    for slot in slots:
        slot["decode_ms"] = decoding
        if slot["runtime"] == "native":
            from compress.runtimes.native.profile import profile

            slot["layers"] = profile(job, slot["precision"], seconds=0.1)


def _slot_of_export(name: str, model: ExportedModel, config: TimingConfig, corpus: Corpus | None) -> dict[str, Any]:
    """It is timed as it is, on its own runtime and at its own precision."""
    artefact = model.artefact
    threads = artefact.threads if model.runtime == "native" else config.threads  # only native's are compiled in
    if config.avx2 or (config.batch, config.threads) != (artefact.shape[0], threads):
        raise UserError(f"{name} is timed only with --batch {artefact.shape[0]} --threads {threads}, and no --avx2.")
    slot = config.slot(name, model.runtime, model.precision) | {"file_bytes": file_bytes(artefact)}
    if corpus and corpus.can_score(model):
        held_out = score_of(model, corpus.task(model))
        slot |= {"score": held_out.value, "jackknife": held_out.jackknife}
    return slot


def _why_skipped(runtime: str, error: Exception) -> str:
    if ran_out_of_memory(error):
        return f"{runtime} ran out of memory. Use a smaller --size."
    return str(error) if isinstance(error, UserError) else f"{runtime} failed: {first_line(error)}."


@contextlib.contextmanager
def _background() -> Iterator[ThreadPoolExecutor]:
    """An interruption does not wait for what has not started."""
    pool = ThreadPoolExecutor(1)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def time_models(
    models: Mapping[str, nn.Module],
    config: TimingConfig,
    corpus: Corpus | None = None,
    *,
    calibration: Tensor | None = None,
    brief: bool = False,
    only: Collection[tuple[str, str, str]] | None = None,
) -> list[Timing]:
    """`corpus` scores the artefacts of trained models and, unless `calibration` is given, calibrates int8.

    `brief` asks for latency alone. `only` limits the work to these (model, runtime, precision).
    """
    config.check(corpus is not None or calibration is not None)
    pairs = list(config.pairs()) if brief else config.pairs_and_references()
    wanted = {name: [pair for pair in pairs if only is None or (name, *pair) in only] for name in models}
    slots, built = list[Slot](), list[tuple[Slot, Artefact]]()
    workers = session.Workers({"ONEDNN_MAX_CPU_ISA": "AVX2"} if config.avx2 else {})

    def keep(slot: Slot, artefact: Artefact) -> None:
        built.append((slot, artefact))
        workers.weigh(artefact)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, contextlib.closing(workers):
        jobs = {
            name: config.job(model, Path(folder, str(number)), corpus, calibration)
            for number, (name, model) in enumerate(models.items())
            if not isinstance(model, ExportedModel)
        }
        with _background() as background:
            for name, job in progress(jobs.items(), "Preparing"):
                for runtime in dict.fromkeys(runtime for runtime, _ in wanted[name] if config.can_hold(runtime)):
                    runtimes.begin(job, runtime, background)
            for name, model in models.items():
                if isinstance(model, ExportedModel):
                    slots.append(slot := _slot_of_export(name, model, config, corpus))
                    keep(slot, model.artefact._replace(threads=config.threads))
                    continue
                if not brief:
                    say(f"Compiling {name}")
                for runtime, precision in wanted[name]:
                    slots.append(slot := config.slot(name, runtime, precision))
                    try:
                        if not config.can_hold(runtime):
                            raise Unsupported(f"{runtime} cannot be held to AVX2.")
                        artefact = runtimes.build(jobs[name], runtime, precision)
                        if not brief:
                            slot |= _examine(jobs[name], runtime, config, corpus, artefact)
                    except Exception as error:  # each library has its own, and none may cost the others their results
                        slot["skipped"] = _why_skipped(runtime, error)
                    else:
                        keep(slot, artefact)
        memory = workers.memory()
        for name, job in () if brief else jobs.items():  # only now, when nothing goes on in the background
            _time_parts(job, [slot for slot, _ in built if slot["model"] == name])
        if not built:
            raise Unsupported(" ".join(dict.fromkeys(slot["skipped"] for slot in slots)))
        watch = partial(progress, description="Timing")
        answers = session.measure([artefact for _, artefact in built], config.seconds, workers, watch)
    for (slot, _), own_memory, answer in zip(built, memory, answers, strict=True):
        slot |= own_memory | answer
    if warning := session.noise_warning([answer["samples_ms"] for answer in answers]):
        say(warning)
    return [Timing(**slot) for slot in slots]


def result_of(
    entries: list[Entry],
    timings: list[Timing],
    config: TimingConfig,
    protocol: Protocol | None = None,
    uncompressed: Sequence[Entry] = (),
) -> Result:
    return Result(
        date=datetime.date.today().isoformat(),
        machine=config.here(),
        protocol=protocol,
        models=entries,
        timings=timings,
        uncompressed=list(uncompressed),
    )
