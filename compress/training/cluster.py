"""The processes that torchrun started, if any. Without it, every function here describes a cluster of one."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from compress.console import say, stderr
from compress.errors import UserError
from compress.training.device import choose_device, describe

PATIENCE = timedelta(days=1)  # for work that the first process does alone, such as a search


@dataclass
class _Joined:
    device: torch.device | None = None  # None outside joined()
    messages: Any = None  # the process group for Python objects. It is gloo's, which waits without spinning


class _Refused(UserError):
    """Raised in every process at once."""


_joined = _Joined()


def size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def device() -> torch.device:
    return _joined.device or choose_device()


@contextlib.contextmanager
def _process_group() -> Iterator[None]:
    if device().type == "cuda":
        torch.cuda.set_device(device())
    distributed.init_process_group("nccl" if device().type == "cuda" else "gloo")
    _joined.messages = distributed.new_group(backend="gloo", timeout=PATIENCE)
    stderr.quiet = follower = rank() > 0
    try:
        yield
    except _Refused:  # after any other error the rest may be waiting for this one, and leaving the group could block
        distributed.destroy_process_group()
        if follower:
            raise SystemExit(1) from None
        raise
    distributed.destroy_process_group()
    if follower:
        raise SystemExit(0)


@contextlib.contextmanager
def joined(wanted_device: str = "auto") -> Iterator[None]:
    """Train together inside the block. Only the first process speaks, and only it goes on afterwards.

    Inside another such block, it does nothing.
    """
    if _joined.device:
        yield
        return
    _joined.device = choose_device(wanted_device)
    try:
        with _process_group() if distributed.is_torchelastic_launched() else contextlib.nullcontext():
            say(f"Training on {describe(device())}" + f", in {size()} processes" * (size() > 1))
            yield
    finally:
        _joined.device = _joined.messages = None


@contextlib.contextmanager
def agreed() -> Iterator[None]:
    """All go on once each has come through the block, and all stop if one is refused in it. It must not `gather`."""
    refusal = None
    try:
        yield
    except UserError as error:
        if size() == 1:
            raise
        refusal = str(error)
    if message := next(filter(None, gather(refusal)), None):
        raise _Refused(message)


def on_first[T](work: Callable[[], T]) -> T:
    """The first process does it, and every process gets its result."""
    result: Any = None
    with agreed():
        if rank() == 0:
            result = work()
    return gather(result)[0]


def share(indices: Tensor) -> Tensor:
    """This process's run of `indices`. The runs follow on in the order of the ranks."""
    return indices.tensor_split(size())[rank()]


def gather[T](value: T) -> list[T]:
    """Every process's value, once all have reached this call."""
    values: list[Any] = [value] * size()
    if size() > 1:
        distributed.all_gather_object(values, value, _joined.messages)
    return values


def broadcast(tensors: list[Tensor]) -> None:
    for tensor in tensors if size() > 1 else ():
        dense = tensor.contiguous()
        distributed.broadcast(dense, 0)
        tensor.copy_(dense)


def synchronised(module: nn.Module) -> nn.Module:
    """A user's model may hold parameters that its output does not depend on."""
    return DistributedDataParallel(module, find_unused_parameters=True) if size() > 1 else module
