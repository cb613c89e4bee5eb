"""A result file: models, the raw samples of their latency, and the machine. Statistics are derived when it is read."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, PositiveFloat, model_validator

from compress.card import Record, Size
from compress.errors import UserError
from compress.store import versioned

KIND, FILE = "compress-result", "result.json"
BASELINE = "baseline"


class Machine(Record):
    label: str | None = None
    cpu: str
    architecture: str
    cores: int
    instruction_sets: tuple[str, ...]
    held_to: str | None = None  # the instruction set that every runtime was limited to
    caches: dict[str, str]
    os: str
    libraries: dict[str, str]

    @property
    def name(self) -> str:
        return (self.label or self.cpu) + (f", held to {self.held_to}" if self.held_to else "")


class Published(Record):
    """A paper's figures for a variant. They are shown beside measured ones, and never mixed with them."""

    source: str
    params_m: float | None = None
    macs_m: float | None = None
    convention: str = "conv"
    score: float | None = None
    ms: float | None = None


class Run(Record):
    """One training of a variant, scored on the held-out split."""

    seed: int
    scores: dict[str, Any]
    jackknife: list[float]
    start: float | None = None
    history: list[dict[str, float]] = []


class Entry(Record):
    name: str
    source: str
    form: str | None = None
    methods: tuple[str, ...] = ()
    size: Size
    fingerprint: str
    params: int
    macs: int
    conventions: dict[str, int]
    weights: str | None = None  # "inherited" or "from scratch", for a trained variant
    runs: list[Run] = []
    published: Published | None = None


class Layer(Record):
    """One fused kernel of the native runtime."""

    layers: tuple[str, ...]
    operators: str
    macs: int
    ms: float


class Timing(Record):
    model: str
    runtime: str
    precision: str
    threads: int = 1
    batch: int = 1
    precision_used: str | None = None  # as the runtime itself reports it
    samples_ms: list[Annotated[list[PositiveFloat], Field(min_length=1)]] = []  # one list for each process
    peak_bytes: int | None = None
    file_bytes: int | None = None
    score: float | None = None  # of the very artefact that was timed
    decode_ms: float | None = None
    layers: list[Layer] = []
    skipped: str | None = None  # why there are no samples


class Protocol(Record):
    data: str
    split: str
    images: int
    metric: str
    schedule: str


class Result(Record):
    date: str
    machine: Machine
    protocol: Protocol | None = None
    models: Annotated[list[Entry], Field(min_length=1)]  # the first is the baseline
    timings: list[Timing]

    @model_validator(mode="after")
    def _check(self) -> Self:
        names, processes = {entry.name for entry in self.models}, {len(each.samples_ms) for each in self.timings} - {0}
        if len(names) < len(self.models) or not names >= {timing.model for timing in self.timings}:
            raise ValueError("each timing must name exactly one of the models")
        if len(processes) > 1 or 1 in processes:
            raise ValueError("all timings must have samples from the same two or more processes")
        return self


def write(path: Path, result: Result) -> None:
    versioned.write(path, KIND, result)


def read(path: Path) -> Result:
    """A result file, or the one in a run's folder."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a run's folder or a result file.")
    if path.is_dir() and not (path / FILE).exists():
        raise UserError(f"{path} has no {FILE}. Finish the run, or time the model with `compress bench --out`.")
    return versioned.read(path / FILE if path.is_dir() else path, KIND, Result)
