"""Choosing what to train on."""

import os
import re
import warnings

import torch

from compress.console import say
from compress.errors import UserError, check_choice, first_line

DEVICES = ("auto", "cpu", "cuda")
CPU = torch.device("cpu")


def _has_kernels(capability: tuple[int, int], architectures: list[str]) -> bool:
    """Machine code (sm_86) runs on later GPUs of its own major version, and PTX (compute_86) on any later GPU."""
    builds = [found for name in architectures if (found := re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", name))]
    return not builds or any(  # a build for AMD's GPUs names none of these
        (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0])
        for kind, major, minor in (found.groups() for found in builds)
    )


def _why_no_gpu(processes: int) -> str | None:
    """What keeps this machine's processes from having a working GPU each."""
    count, architectures = torch.cuda.device_count(), torch.cuda.get_arch_list()
    if processes > count:
        return f"{processes} processes need a GPU each, and this machine has {count}. Lower --nproc-per-node"
    for number in range(processes):
        major, minor = torch.cuda.get_device_capability(number)
        if not _has_kernels((major, minor), architectures):
            return (
                f"This PyTorch has no kernels for the {torch.cuda.get_device_name(number)} (sm_{major}{minor}), only "
                f"for {', '.join(architectures)}. Install a build that has"
            )
    return None


def choose_device(wanted: str = "auto") -> torch.device:
    """This process's device. `auto` takes a GPU that works, and else the CPU; several processes never fall back."""
    if check_choice("device", wanted, DEVICES) == "cpu":
        return CPU
    with warnings.catch_warnings(record=True, action="always") as remarks:  # such as of a driver that is too old
        available = torch.cuda.is_available()
    if not available:
        cause = "".join(f" ({first_line(Exception(remark.message))})" for remark in remarks[:1])
        if wanted == "cuda":
            raise UserError(f"PyTorch finds no GPU{cause}. Pass --device cpu.")
        if cause:
            say(f"PyTorch finds no GPU{cause}.")
        return CPU
    own = int(os.environ.get("LOCAL_RANK", 0))
    processes = max(own + 1, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    if (obstacle := _why_no_gpu(processes)) is None:
        return torch.device("cuda", own)
    if wanted == "cuda" or int(os.environ.get("WORLD_SIZE", processes)) > 1:
        raise UserError(f"{obstacle}, or pass --device cpu.")
    say(f"{obstacle}, to train on it.")
    return CPU


def describe(device: torch.device) -> str:
    return f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu"
