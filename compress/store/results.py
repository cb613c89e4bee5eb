"""A result file: models, the raw samples of their latency, and the machine. Statistics are derived when it is read."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt, TypeAdapter, field_validator, model_validator

from compress.card import Record, Size
from compress.errors import UserError
from compress.store import versioned

KIND, FILE = "compress-result", "result.json"
BASELINE, ORIGINAL = "baseline", "original"
METRICS = {
    "top1": "top-1",
    "top5": "top-5",
    "map50": "mAP50",
    "map": "mAP50–95",
    "map_voc07": "VOC07",
    "map_voc": "VOC",
    "agreement": "agreement",  # with the original, where there are no labels
}

Word = Annotated[str, Field(pattern=r"^[a-z0-9_-]{1,32}$")]  # reports put these in the names of their files
Count = Annotated[int, Field(ge=0, lt=1 << 63)]
Percentage = Annotated[float, Field(ge=0, le=100.001)]
Milliseconds = Annotated[float, Field(gt=1e-9, lt=1e9)]
_SCORE_LAYOUTS: dict[str, TypeAdapter[Any]] = {
    **dict.fromkeys(METRICS, TypeAdapter(Percentage)),
    "ap50": TypeAdapter(dict[str, Percentage]),
    "curves": TypeAdapter(dict[str, list[FiniteFloat]]),
}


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
    params_m: FiniteFloat | None = None
    macs_m: FiniteFloat | None = None
    convention: Literal["conv", "conv+bn", "conv+bn+act"] = "conv"
    score: FiniteFloat | None = None
    ms: FiniteFloat | None = None


class Score(Record):
    """The metric on one split."""

    value: Percentage
    jackknife: list[float] = []  # the same with each block of images left out, which intervals are worked out from


class Run(Record):
    """One training of a variant, scored on the held-out split."""

    seed: int
    scores: dict[str, Any]
    jackknife: list[float]
    val: Score | None = None  # what choices are made on
    start: Percentage | None = None  # the held-out score before this training
    history: list[dict[str, FiniteFloat]] = []
    learning_rate: FiniteFloat | None = None  # at its peak
    distilled: bool | None = None

    @field_validator("scores")
    @classmethod
    def _numbers(cls, scores: dict[str, Any]) -> dict[str, Any]:
        known = scores.keys() & _SCORE_LAYOUTS.keys()
        return scores | {name: _SCORE_LAYOUTS[name].validate_python(scores[name]) for name in known}


class Entry(Record):
    name: str
    source: str
    form: str | None = None
    methods: tuple[str, ...] = ()
    size: Size
    fingerprint: str
    params: Count
    macs: Count
    conventions: dict[str, Count]
    weights: str | None = None  # for a trained variant: "inherited", "from scratch", or the "original" as it is
    runs: list[Run] = []
    published: Published | None = None

    @model_validator(mode="after")
    def _counted_as_published(self) -> Self:
        if self.published and self.published.convention not in self.conventions:
            raise ValueError(f"there is no count by the convention '{self.published.convention}'")
        return self


class Layer(Record):
    """One fused kernel of the native runtime."""

    layers: tuple[str, ...]
    operators: str
    macs: Count
    ms: FiniteFloat


class Agreement(Record):
    """Of an int8 artefact with its fp32 model, on training images that were held apart from the calibration."""

    images: Count
    top1: Percentage | None = None  # that keep their label
    sqnr_db: FiniteFloat
    float_layers: tuple[str, ...] = ()


class Timing(Record):
    model: str
    runtime: Word
    precision: Word
    threads: PositiveInt = 1
    batch: PositiveInt = 1
    precision_used: str | None = None  # as the runtime itself reports it
    samples_ms: list[Annotated[list[Milliseconds], Field(min_length=1)]] = []  # one list for each process
    peak_bytes: int | None = None
    file_bytes: Count | None = None
    score: Percentage | None = None  # of the very artefact that was timed, on the held-out split
    jackknife: list[float] = []  # of that score
    val: Score | None = None
    agreement: Agreement | None = None
    decode_ms: FiniteFloat | None = None
    layers: list[Layer] = []
    skipped: str | None = None  # why there are no samples


class Protocol(Record):
    data: str
    split: str
    images: NonNegativeInt
    metric: Annotated[str, Field(pattern=f"^({'|'.join(METRICS)})$")]
    schedule: str
    fingerprint: str | None = None  # of the images and their labels


class Result(Record):
    migrations = (dict,)  # version 2 only adds optional fields

    date: str
    machine: Machine
    protocol: Protocol | None = None
    models: Annotated[list[Entry], Field(min_length=1)]  # the first is the baseline
    timings: list[Timing]
    uncompressed: list[Entry] = []  # those that the baseline was chosen over, which are scored but not timed

    @model_validator(mode="after")
    def _check(self) -> Self:
        names, processes = {entry.name for entry in self.models}, {len(each.samples_ms) for each in self.timings} - {0}
        if len(names) < len(self.models) or not names >= {timing.model for timing in self.timings}:
            raise ValueError("each timing must name exactly one of the models")
        if len(processes) > 1 or 1 in processes:
            raise ValueError("all timings must have samples from the same two or more processes")
        return self

    @model_validator(mode="after")
    def _scored_alike(self) -> Self:
        entries = [*self.models, *self.uncompressed]
        runs = [run for entry in entries for run in entry.runs]
        if len({entry.name for entry in entries}) < len(entries):
            raise ValueError("two models have the same name")
        if runs and not (self.protocol and all(self.protocol.metric in run.scores for run in runs)):
            raise ValueError("every run needs a score by the protocol's metric")
        for by_class in ("ap50", "curves"):
            if len({frozenset(run.scores.get(by_class, ())) for run in runs}) > 1:
                raise ValueError("all runs must be scored on the same classes")
        if any(len({len(run.jackknife) for run in entry.runs}) > 1 for entry in entries):
            raise ValueError("a model's runs must be scored on the same blocks of images")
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
