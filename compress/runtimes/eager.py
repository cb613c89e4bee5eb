"""PyTorch itself, in eager mode. Its artefact is a model folder, so this module is its engine too."""

import numpy as np
import torch
from torch import nn

from compress.engines import Artefact, Engine
from compress.graph.layout import lay_out
from compress.outputs import leaves
from compress.runtimes.base import Job, Unsupported
from compress.store import folder


def engine(model: nn.Module, shape: tuple[int, ...], threads: int) -> Engine:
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


def check_precision(precision: str) -> None:
    if precision != "fp32":
        raise Unsupported(f"The torch runtime has only fp32. For {precision}, use native, onnxruntime or openvino.")


def build(job: Job, precision: str) -> Artefact:
    check_precision(precision)
    folder.write(job.model, job.folder / "torch")
    return job.artefact(__name__, job.folder / "torch")


def load(artefact: Artefact) -> Engine:
    """`build` has just written the folder, from a model whose code the user has already chosen to run."""
    return engine(folder.load(artefact.path, trust_code=True), artefact.shape, artefact.threads)
