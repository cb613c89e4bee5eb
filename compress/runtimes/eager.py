"""PyTorch itself, in eager mode.

Its artefact is a pickle of the module in memory, for the processes that this one starts. They run the code that
this one already runs, and never a source that a model's folder names.
"""

import contextlib
import pickle
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

import cloudpickle
import numpy as np
import torch
from torch import nn

from compress.graph.layout import lay_out
from compress.outputs import leaves
from compress.runtimes.artefact import Artefact, Engine
from compress.runtimes.base import Job, Unsupported


def engine(model: nn.Module, shape: tuple[int, ...], threads: int) -> Engine:
    if operators := getattr(model, "unsupported", None):
        raise Unsupported(f"The torch runtime cannot run this ONNX file's {operators}. Use onnxruntime or openvino.")
    layout = lay_out(model, torch.zeros(shape))

    @torch.inference_mode()
    def run(images: np.ndarray) -> list[np.ndarray]:
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            results = model(torch.from_numpy(images).clone(memory_format=layout))
            return [result.contiguous().numpy() for result in leaves(results)]
        finally:
            torch.set_num_threads(before)

    return Engine(run, "fp32")


def _off_the_path() -> list[ModuleType]:
    """Modules that were imported from a folder that is no longer searched, as a model file's neighbours are."""
    return [
        module
        for name, module in list(sys.modules.items())
        if name.isidentifier()
        and name not in (*sys.stdlib_module_names, "compress")
        and getattr(module, "__name__", None) == name
        and vars(module).get("__file__")
        and not PathFinder.find_spec(name)
    ]


def write_pickle(model: nn.Module, path: Path) -> Path:
    with contextlib.ExitStack() as stack:
        for module in _off_the_path():
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        pickled = cloudpickle.dumps(model)
    path.write_bytes(pickle.dumps(([str(Path(folder).absolute()) for folder in sys.path], pickled)))
    return path


def build(job: Job) -> Artefact:
    return job.artefact(__name__, write_pickle(job.model, job.new_path(".pickle")))


def unpickled(path: str) -> nn.Module:
    folders, pickled = pickle.loads(Path(path).read_bytes())
    before, sys.path = sys.path, [*sys.path, *folders]
    try:
        return pickle.loads(pickled)
    finally:
        sys.path = before


def load(artefact: Artefact) -> Engine:
    return engine(unpickled(artefact.path), artefact.shape, artefact.threads)
