"""Make small CNNs cheaper, and measure that they are faster.

Names are imported on first use, so that the command line starts without PyTorch.
"""

from importlib import import_module
from typing import Any

from compress.errors import UserError

_HOMES = {
    "create": "models",
    "swap": "methods",
    "distil": "workflows.distil",
    "count": "graph.counts",
    "save": "store.folder",
    "load": "store.folder",
    "compile": "runtimes",
    "bench": "workflows.bench",
    "export": "deploy.export",
    "predictor": "workflows.predictions",
    "search": "workflows.search.library",
    "decode": "tasks.centres",
}
__all__ = ["UserError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'compress' has no attribute {name!r}")
    return getattr(import_module(f"compress.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
