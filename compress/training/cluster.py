"""The processes that torchrun started, if any. Without it, every function here describes a cluster of one."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from compress.console import stderr

T = TypeVar("T")


def size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cpu")


@contextlib.contextmanager
def joined() -> Iterator[None]:
    """Train together inside the block. Only the first process speaks, and only it goes on afterwards."""
    if not distributed.is_torchelastic_launched():
        yield
        return
    if device().type == "cuda":
        torch.cuda.set_device(device())
    distributed.init_process_group("nccl" if device().type == "cuda" else "gloo")
    stderr.quiet = follower = rank() > 0
    try:
        yield
    finally:
        distributed.destroy_process_group()
    if follower:
        raise SystemExit(0)


def share(indices: Tensor) -> Tensor:
    """This process's run of `indices`. The runs follow on in the order of the ranks."""
    return indices.tensor_split(size())[rank()]


def gather(value: T) -> list[T]:
    """Every process's value, once all have reached this call."""
    values: list[Any] = [value] * size()
    if size() > 1:
        distributed.all_gather_object(values, value)
    return values


def broadcast(tensors: list[Tensor]) -> None:
    for tensor in tensors if size() > 1 else ():
        dense = tensor.contiguous()
        distributed.broadcast(dense, 0)
        tensor.copy_(dense)


def synchronised(module: nn.Module) -> nn.Module:
    """A user's model may hold parameters that its output does not depend on."""
    return DistributedDataParallel(module, find_unused_parameters=True) if size() > 1 else module
