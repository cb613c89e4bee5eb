"""The options that commands share, and the values that they stand for."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

if TYPE_CHECKING:
    from torch import nn

    from compress.measure.corpus import Corpus
    from compress.measure.latency import Bench
    from compress.study.single import Tuition

_MODEL = (
    "mobilenet-v1, mobilenet-v2, tcpd, tcpd-compressed, timm:NAME, torchvision:NAME, file.py:factory or a model folder."
)
_DATA = (
    "digits, synthetic, cifar10, cifar100, food101, voc, an .npz, or a folder of classes or of COCO, VOC or YOLO boxes."
)

Model = Annotated[str, Argument(help=_MODEL)]
Models = Annotated[list[str], Argument(help=f"Each is {_MODEL} The first is the baseline.")]
ModelOption = Annotated[str | None, Option(help=f"{_MODEL} By default mobilenet-v2, or tcpd for detection data.")]
Classes = Annotated[int | None, Option(min=1, help="The number of classes. By default the data's.")]
Size = Annotated[str | None, Option(help="The input size: 224, or 256x320 with the height first.")]
Pretrained = Annotated[bool | None, Option("--pretrained", help="Start from ImageNet weights.")]
Weights = Annotated[str | None, Option(metavar="FILE", help="A state dict to load.")]
Form = Annotated[str | None, Option(help="imagenet or cifar for a MobileNet; full, no-ffm or no-bsm for TCPD.")]
Width = Annotated[float | None, Option(help="Narrow every layer of a new model to this share.")]
TrustCode = Annotated[bool, Option("--trust-code", help="Let a model folder run the Python file that it names.")]

Data = Annotated[str, Option(help=_DATA)]
MaybeData = Annotated[str | None, Option(help=_DATA)]

Recipe = Annotated[str | None, Option(help="default or paper.")]
Epochs = Annotated[int | None, Option(min=1, help="By default the recipe's.")]
BatchSize = Annotated[int | None, Option(min=1, help="By default the recipe's.")]
Rate = Annotated[float | None, Option(help="The peak learning rate. By default the recipe's.")]
Alpha = Annotated[float | None, Option(help="TCPD: the width of the centre kernel, relative to the box.")]
Seed = Annotated[int | None, Option(min=0, help="By default 0.")]
Teacher = Annotated[str | None, Option(help="A model folder to distil from.")]
NoDistil = Annotated[bool, Option("--no-distil", help="Train on the labels alone.")]
FromScratch = Annotated[bool | None, Option("--from-scratch", help="Inherit no weights, as in the papers.")]

Runtime = Annotated[str | None, Option(help="native, onnxruntime, openvino or torch. By default native, if installed.")]
Runtimes = Annotated[
    list[str] | None, Option(help="native, onnxruntime, openvino or torch. Repeatable. By default all but torch.")
]
Precision = Annotated[str, Option(help="fp32, or int8 calibrated on the training images of --data.")]
Precisions = Annotated[list[str] | None, Option(help="fp32 (the default), or int8 calibrated on --data. Repeatable.")]
Threads = Annotated[int | None, Option(min=1, help="By default 1.")]
Batch = Annotated[int | None, Option(min=1, help="Images in each call. By default 1.")]
Seconds = Annotated[float | None, Option(help="The time budget for measuring latency.")]
Label = Annotated[str | None, Option(help="A name for this machine in reports.")]

Out = Annotated[Path | None, Option(help="By default a new path under runs/.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]

RUNS = Path("runs")


def given(**values: Any) -> dict[str, Any]:
    """Those that the user set."""
    return {name: value for name, value in values.items() if value is not None}


def split(values: list[str] | None) -> list[str] | None:
    """An option may be repeated, or hold several values with commas."""
    return [part.strip() for value in values or () for part in value.split(",") if part.strip()] or None


def open_corpus(data: str | None) -> "Corpus | None":
    from compress.measure.corpus import Corpus

    return None if data is None else Corpus(data)


def open_model(corpus: "Corpus | None", trust_code: bool, seed: int | None, **network: Any) -> "nn.Module":
    from compress.files import validate
    from compress.study.network import Network
    from compress.training.process import tune_for_training

    tune_for_training()
    return validate(Network, given(**network), "The model").open(
        corpus.dataset if corpus else None, seed=seed or 0, trust_code=trust_code
    )


def open_models(names: list[str], corpus: "Corpus | None", trust_code: bool, **network: Any) -> "dict[str, nn.Module]":
    """By the names that tables give them. Among names, a folder keeps its own classes, weights and form."""
    from compress.card import card_of
    from compress.report.machines import distinct
    from compress.study.network import is_folder, name_classes

    models: dict[str, nn.Module] = {}
    for name in names:
        own = {"size": network["size"]} if is_folder(name) and not all(map(is_folder, names)) else network
        model = open_model(corpus, trust_code, 0, model=name, **own)
        if corpus and card_of(model).trained == "all":
            name_classes(model, corpus.dataset, retrain=False)
        models[distinct(Path(name).resolve().name, models)] = model
    return models


def bench_for(runtime: list[str] | None, precision: list[str] | None, calibrated: bool, **others: Any) -> "Bench":
    from compress.files import validate
    from compress.measure.latency import Bench

    bench = validate(Bench, given(runtimes=split(runtime), precisions=split(precision), **others), "The timing")
    bench.check(calibrated)
    return bench


def recipe_changes(epochs: int | None, batch_size: int | None, lr: float | None, alpha: float | None) -> dict[str, Any]:
    return given(
        epochs=epochs, batch_size=batch_size, learning_rate=lr, alpha=alpha, tuning_rate=None if lr is None else 1
    )


def tuition_for(changes: dict[str, Any], **others: Any) -> "Tuition":
    from compress.study.single import Tuition

    return Tuition(changes=changes, **given(**others))


def free_path(out: Path | None, default: str) -> Path:
    """Where a command may write without replacing anything."""
    from compress.files import check_free, unused

    path = out or unused(RUNS / default)
    check_free(path)
    return path
