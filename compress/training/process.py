"""Settings for a whole process that trains. Commands apply them; importing the library never does."""

import ctypes
import platform

import torch

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def tune_for_training() -> None:
    if platform.libc_ver()[0] == "glibc":  # or each step's activations go back to the system, and are paged in again
        for option in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 1 << 30)
    torch.set_flush_denormal(True)
    torch.backends.cudnn.benchmark = True
