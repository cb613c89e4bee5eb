"""What every runtime builds from, and the one interface that it is called through."""

import copy
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from compress.card import card_of, update_card
from compress.errors import UserError
from compress.graph.copying import float_copy
from compress.graph.trace import check_runs
from compress.machine import instruction_sets
from compress.outputs import leaves, map_leaves, rebuild
from compress.runtimes import Unsupported as Unsupported
from compress.runtimes.artefact import Agreement, Artefact, Engine
from compress.runtimes.onnx_source import TINY, is_quantised, write_onnx
from compress.runtimes.reference import Reference


@dataclass(frozen=True)
class Compiled:
    """Call it with any number of NCHW images of the compiled size. It returns the model's outputs, as arrays."""

    runtime: str
    shape: tuple[int, ...]
    engine: Engine
    like: Any = field(default_factory=lambda: np.empty(0), repr=False)  # outputs in the model's own containers
    separable: bool = True  # whether a batch may be run in parts
    agreement: Agreement | None = None  # for int8

    @property
    def precision(self) -> str:
        return self.engine.precision

    def __call__(self, images: Any) -> Any:
        images, size = images.numpy(force=True) if isinstance(images, Tensor) else np.asarray(images), self.shape[0]
        if images.shape[1:] != self.shape[1:] or not len(images) or images.dtype.kind != "f":
            raise UserError(
                f"This model was compiled for N×{'×'.join(map(str, self.shape[1:]))} preprocessed floats, not "
                f"{'×'.join(map(str, images.shape))} of {images.dtype}. Convert the images, or compile it again."
            )
        images = np.require(images, np.float32, ("C", "A", "W"))
        if len(images) == size:
            return rebuild(self.like, self.engine.run(images))
        if not self.separable:
            raise UserError(
                f"This model does not return one independent row for each image, so it takes only batches of {size}, "
                f"as compiled, and not of {len(images)}. Compile it with an example of that many."
            )
        batches = (
            images.take(range(start, start + size), axis=0, mode="wrap") for start in range(0, len(images), size)
        )
        by_output = zip(*map(self.engine.run, batches), strict=True)
        return rebuild(self.like, (np.concatenate(parts)[: len(images)] for parts in by_output))


@dataclass
class Job:
    """A model to compile for batches like `example`. Its files go in `folder`."""

    model: nn.Module
    example: Tensor
    folder: Path
    threads: int = 1
    calibration: Tensor | None = None  # preprocessed training images, for int8
    target: str = "host"  # the CPU that native code is for
    portable: bool = False  # the peers' files will run on other CPUs
    keep_answers: bool = True  # False for timing random weights, whose layers int8 has no reason to leave in float
    given: nn.Module = field(init=False)  # the caller's own model, of which `model` becomes a prepared copy
    outputs: Any = field(init=False)  # what the model returns for `example`, as arrays
    reference: Reference = field(init=False)
    artefacts: dict[tuple[str, str, str], Artefact] = field(init=False)  # by runtime, precision and target
    products: dict[str, Any] = field(init=False)  # what builders keep of their work

    @torch.no_grad()
    def __post_init__(self) -> None:
        if self.threads < 1:
            raise UserError(f"threads must be at least 1, not {self.threads}.")
        self.given = self.model
        self.model = float_copy(self.model).to(memory_format=torch.contiguous_format)
        self.example = torch.as_tensor(self.example).detach().to("cpu", torch.float32).contiguous()
        for value in (*self.model.parameters(), *self.model.buffers()):
            if value.is_floating_point():
                value.masked_fill_(value.abs() < TINY, 0)
        self.outputs = map_leaves(lambda leaf: leaf.detach().numpy(), check_runs(self.model, self.example.clone()))
        if self.example.ndim != 4 or not leaves(self.outputs):
            raise UserError(
                "A runtime needs a model that takes one N×C×H×W tensor, and returns a tensor or a tuple, list or dict "
                "of tensors."
            )
        self._fit_card()
        self.reference = Reference(self.model, self.example, self.outputs, quantised=is_quantised(self.model))
        self.artefacts, self.products = {}, {}
        self.folder.mkdir(parents=True, exist_ok=True)

    def _fit_card(self) -> None:
        """An export states its preprocessing, which must be that of the input that it really takes."""
        _, channels, *size = self.example.shape
        if preprocess := card_of(self.model).preprocess:
            fits = len(preprocess.mean) == channels
            update_card(self.model, preprocess=preprocess.model_copy(update={"size": tuple(size)}) if fits else None)

    def changed(self, **fields: Any) -> Self:
        """For another target or other calibration images. It shares the model, and all that has been built."""
        job = copy.copy(self)
        vars(job).update(fields)
        return job

    @property
    def output_shapes(self) -> list[tuple[int, ...]]:
        """Of each output for one image, in order. An output that has no batch axis keeps its whole shape."""
        batch = (len(self.example),)
        return [leaf.shape[1:] if leaf.shape[:1] == batch else leaf.shape for leaf in leaves(self.outputs)]

    @property
    def returns_maps(self) -> bool:
        """What matters in a map is often a few peaks, which narrower int8 ranges clip even as the SQNR rises."""
        return any(len(shape) > 1 for shape in self.output_shapes)

    @property
    def onnx(self) -> Path:
        """The fp32 model with fixed shapes, which runtimes optimise best."""
        if "onnx" not in self.products:
            self.products["onnx"] = write_onnx(self, any_batch=False)
        return self.products["onnx"]

    @property
    def may_saturate(self) -> bool:
        """Without VNNI, x86 adds pairs of 8-bit products in 16 bits, which overflow unless the weights have 7."""
        sets = instruction_sets()
        return self.portable or self.target == "x86-64-avx2" or ("SSE2" in sets and "AVX512VNNI" not in sets)

    def batches(self, images: Tensor) -> list[np.ndarray]:
        """Of the example's size. The last is filled up from the first images."""
        size, array = len(self.example), images.numpy()
        whole = len(array) - len(array) % size
        batches = [np.ascontiguousarray(array[start : start + size]) for start in range(0, whole, size)]
        if whole < len(array):
            batches.append(array.take(range(whole, whole + size), axis=0, mode="wrap"))
        return batches

    def new_path(self, suffix: str) -> Path:
        """One that nothing has been loaded from: runtimes map their files, so none may be written twice."""
        return Path(tempfile.mkdtemp(dir=self.folder), f"model{suffix}")

    def artefact(self, engine: str, path: Path) -> Artefact:
        return Artefact(engine, str(path.resolve()), tuple(self.example.shape), self.threads)

    def compiled(self, runtime: str, artefact: Artefact) -> Compiled:
        engine = artefact.load()
        return Compiled(runtime, artefact.shape, engine, self.outputs, self.reference.separable, artefact.agreement)
