"""Refusing a mistyped value at once. The tables that own these names take seconds to import, so a test ties the two."""

from collections.abc import Callable, Collection
from functools import wraps
from typing import Any

from compress.commands.options import split
from compress.errors import check_choice

LINUX_TARGETS = ("x86-64-avx2", "x86-64-avx512", "x86-64-avx512-vnni", "arm64", "arm64-dotprod")
METHODS = ("ghost", "ghost-pe", "ghost-pc", "micro", "l1", "width", "prune", "drop", "resize", "grey")
CHOICES: dict[str, Collection[str]] = {
    "target": ("host", *LINUX_TARGETS, "android-arm64", "android-arm64-dotprod"),
    "method": METHODS,
    "format": ("onnx", "openvino", "litert", "c", "python"),
    "recipe": ("default", "paper"),
    "device": ("auto", "cpu", "cuda"),
    "split": ("train", "val", "test"),
}


def _check(values: dict[str, Any]) -> None:
    from compress.runtimes import PRECISIONS, RUNTIMES

    choices = CHOICES | {"runtime": RUNTIMES, "precision": PRECISIONS}
    for option, value in values.items():
        if option == "methods" and not values.get("study"):  # a study file may name variants of its own
            option = "method"
        if option not in choices or value is None:
            continue
        names = [value] if isinstance(value, str) else split(value) or []
        if option == "method":
            names = [part.strip() for name in names for part in name.split("+") if part.strip() not in ("", "baseline")]
        for name in names:
            check_choice(option, name, choices[option])
    if values.get("size") is not None:
        from compress.card import parse_size

        parse_size(values["size"])


def checked_first(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def call(**values: Any) -> None:
        from compress.console import heartbeat

        _check(values)
        with heartbeat():
            command(**values)

    return call
