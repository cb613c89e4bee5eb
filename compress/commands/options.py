"""The options that commands share."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

_MODEL = (
    "mobilenet-v1, mobilenet-v2, tcpd, tcpd-compressed, timm:NAME, torchvision:NAME, file.py:factory, FILE.onnx "
    "or a model folder."
)
_DATA = (
    "shapes, digits, synthetic, cifar10, cifar100, food101, voc, an .npz, or a folder of classes, of COCO, VOC or YOLO "
    "boxes, or of images without labels."
)

Model = Annotated[str, Argument(help=_MODEL)]
Models = Annotated[list[str], Argument(help=f"Each is {_MODEL} The first is the baseline.")]
ModelOption = Annotated[str | None, Option(help=f"{_MODEL} By default mobilenet-v2, or tcpd for detection data.")]
Data = Annotated[str, Option(help=_DATA)]
MaybeData = Annotated[str | None, Option(help=_DATA)]
Teacher = Annotated[str | None, Option(help="A model folder to distil from.")]
FromScratch = Annotated[bool | None, Option("--from-scratch", help="Inherit no weights, as in the papers.")]

Runtime = Annotated[
    str | None, Option(help="native, onnxruntime, openvino, litert or torch. By default native, if installed.")
]
Runtimes = Annotated[
    list[str] | None,
    Option(help="native, onnxruntime, openvino, litert or torch. Repeatable. By default all but torch."),
]
Precision = Annotated[str, Option(help="fp32, or int8 calibrated on the training images of --data.")]
Precisions = Annotated[list[str] | None, Option(help="fp32 (the default), or int8 calibrated on --data. Repeatable.")]
Batch = Annotated[int | None, Option(min=1, help="Images in each call. By default 1.")]
Threads = Annotated[int | None, Option(min=1, help="By default 1.")]

Out = Annotated[Path | None, Option(help="By default a new path under runs/.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]

RUNS = Path("runs")
claims = ExitStack()  # on the paths that the running command writes. They are released when it ends


def given(**values: Any) -> dict[str, Any]:
    """Those that the user set."""
    return {name: value for name, value in values.items() if value is not None}


def split(values: list[str] | None) -> list[str] | None:
    """An option may be repeated, or hold several values with commas."""
    return [part.strip() for value in values or () for part in value.split(",") if part.strip()] or None


def own_path(out: Path | None, default: str) -> Path:
    """Where a command works, with no other beside it. A given path may hold its own earlier work."""
    from compress.files import claimed, claimed_unused

    if out is None:
        return claims.enter_context(claimed_unused(RUNS / default))
    claims.enter_context(claimed(out))
    return out


def free_path(out: Path | None, default: str) -> Path:
    """Where a command may write without replacing anything."""
    from compress.files import check_free

    check_free(path := own_path(out, default))
    return path
