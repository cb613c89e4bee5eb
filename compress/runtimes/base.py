"""What every runtime builds from, and the one interface that it is called through."""

import copy
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from compress.engines import Artefact, Engine
from compress.errors import UserError
from compress.graph.trace import check_runs
from compress.outputs import leaves, map_leaves, names, rebuild
from compress.runtimes.onnx_export import export_onnx

TINY = 1e-20  # a weight this small changes no output, but its products can be denormal, which CPUs are slow on


class Unsupported(UserError):
    """A runtime cannot run this model, or not at this precision. A study notes why, and measures the others."""


@dataclass
class Job:
    """A model to compile for batches like `example`. Its files go in `folder`."""

    model: nn.Module
    example: Tensor
    folder: Path
    threads: int = 1
    calibration: Tensor | None = None  # preprocessed training images, for int8
    target: str = "host"  # the CPU that native code is for
    outputs: Any = field(init=False)  # what the model returns for `example`, as arrays

    @torch.no_grad()
    def __post_init__(self) -> None:
        if self.threads < 1:
            raise UserError(f"threads must be at least 1, not {self.threads}.")
        self.model = copy.deepcopy(self.model).to("cpu", torch.float32, memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]
        self.example = torch.as_tensor(self.example).detach().to("cpu", torch.float32).contiguous()
        for value in self.model.state_dict().values():
            if value.is_floating_point():
                value.masked_fill_(value.abs() < TINY, 0)
        self.outputs = map_leaves(lambda leaf: leaf.detach().numpy(), check_runs(self.model, self.example.clone()))
        if self.example.ndim != 4 or not leaves(self.outputs):
            raise UserError(
                "A runtime needs a model that takes one N×C×H×W tensor, and returns a tensor or a tuple, list or dict "
                "of tensors."
            )
        self.folder.mkdir(parents=True, exist_ok=True)

    @property
    def output_shapes(self) -> list[tuple[int, ...]]:
        """Of each output for one image, in order. An output that has no batch axis keeps its whole shape."""
        batch = (len(self.example),)
        return [leaf.shape[1:] if leaf.shape[:1] == batch else leaf.shape for leaf in leaves(self.outputs)]

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.output_shapes[0]

    @cached_property
    def onnx(self) -> Path:
        """The fp32 model with fixed shapes, which runtimes optimise best."""
        export_onnx(self.model, self.example, names(self.outputs), self.folder / "fp32.onnx", any_batch=False)
        return self.folder / "fp32.onnx"

    def calibration_batches(self) -> list[np.ndarray]:
        assert self.calibration is not None
        size, count = len(self.example), len(self.calibration)
        return [self.calibration[torch.arange(start, start + size) % count].numpy() for start in range(0, count, size)]

    def artefact(self, engine: str, path: Path) -> Artefact:
        return Artefact(engine, str(path.resolve()), tuple(self.example.shape), self.threads)


@dataclass(frozen=True)
class Compiled:
    """Call it with any number of NCHW images of the compiled size. It returns the model's outputs, as arrays."""

    runtime: str
    shape: tuple[int, ...]
    engine: Engine
    like: Any = field(default_factory=lambda: np.empty(0), repr=False)  # outputs in the model's own containers

    @property
    def precision(self) -> str:
        return self.engine.precision

    def __call__(self, images: Any) -> Any:
        images, size = np.asarray(images), self.shape[0]
        if images.shape[1:] != self.shape[1:] or not len(images) or images.dtype.kind != "f":
            raise UserError(
                f"This model was compiled for N×{'×'.join(map(str, self.shape[1:]))} preprocessed floats, not "
                f"{'×'.join(map(str, images.shape))} of {images.dtype}. Convert the images, or compile it again."
            )
        images = np.require(images, np.float32, ("C", "A", "W"))
        if len(images) == size:
            return rebuild(self.like, self.engine.run(images))
        batches = (
            images.take(range(start, start + size), axis=0, mode="wrap") for start in range(0, len(images), size)
        )
        by_output = zip(*map(self.engine.run, batches), strict=True)
        return rebuild(self.like, (np.concatenate(parts)[: len(images)] for parts in by_output))
