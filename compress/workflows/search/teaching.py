"""The original as a teacher, on native."""

import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from compress import runtimes
from compress.outputs import leaves, map_leaves, rebuild
from compress.runtimes.base import Compiled, Job
from compress.tasks.base import Forward
from compress.training.teacher import Accelerate

WORTH_COMPILING, WORTH_QUANTISING = 2000, 10_000  # images that the teacher will see
CALIBRATING, JUDGING = 32, 16  # images
HARMLESS_DAMAGE = 0.005  # MobileNetV2's students on flowers end with over ten times as much


def joined(batches: list[Any]) -> Any:
    by_output = zip(*(map(torch.as_tensor, leaves(batch)) for batch in batches), strict=True)
    return rebuild(batches[0], (torch.cat(list(map(torch.atleast_1d, parts))) for parts in by_output))


def _on_every_thread(compiled: Compiled) -> Forward | None:
    def forward(images: Tensor) -> Any:
        parts = images.tensor_split(min(len(images), torch.get_num_threads()))
        with ThreadPoolExecutor(len(parts)) as pool:
            return map_leaves(Tensor.numpy, joined(list(pool.map(compiled, parts))))

    return forward if compiled.separable else None


def on_native(teacher: nn.Module, example: Tensor) -> Forward | None:
    try:
        return _on_every_thread(runtimes.compile(teacher, example, "native"))
    except runtimes.Unsupported:
        return None


@torch.no_grad()
def _in_int8(teacher: nn.Module, images: Tensor, damage: Callable[[Any, Any], float]) -> Forward | None:
    """With every layer in int8, if that is harmless. Choosing layers to leave in float costs more than it saves."""
    judged, calibration = images[:JUDGING], images[JUDGING:][:CALIBRATING]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        job = Job(teacher, judged[:1], Path(folder), calibration=calibration)
        try:
            compiled = job.compiled("native", runtimes.draft(job, "native", "int8"))
        except runtimes.Unsupported:
            return None
    if not (forward := _on_every_thread(compiled)):
        return None
    (found, _), (wanted, _) = map_leaves(torch.from_numpy, forward(judged)), teacher(judged.clone())
    return forward if damage(found, wanted) <= HARMLESS_DAMAGE else None


def accelerator(count: int, images: Tensor, damage: Callable[[Any, Any], float]) -> Accelerate | None:
    """For a teacher that will see `count` images like these."""

    def accelerate(teacher: nn.Module, example: Tensor) -> Forward | None:
        can_calibrate = images.shape[1:] == example.shape[1:] and len(images) >= CALIBRATING + JUDGING
        quantised = _in_int8(teacher, images, damage) if can_calibrate and count >= WORTH_QUANTISING else None
        return quantised or on_native(teacher, example)

    return accelerate if count >= WORTH_COMPILING else None
