"""From images to network inputs. Images are decoded once, onto canvases that training and scoring both cut from."""

import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import platformdirs
import torch
from torch import Tensor

from compress.card import Preprocess
from compress.console import progress
from compress.data.images import read_pixels
from compress.data.resizing import canvas_size, input_corner, to_canvas

MEMORY_BYTES = 1 << 30  # larger sets are decoded into a temporary file, which the system pages in as needed
GPU_SHARE = 0.25  # of a GPU's free memory, which a set may take


def _allocate(shape: tuple[int, ...]) -> np.ndarray:
    if np.prod(shape) <= MEMORY_BYTES:
        return np.empty(shape, np.uint8)
    # Not the system's temporary folder, which is often held in memory.
    with tempfile.TemporaryFile(dir=platformdirs.user_cache_path("compress", ensure_exists=True)) as file:
        for _ in range(shape[0]):  # a full disk is an OSError here, but a bus error when writing to a sparse map
            file.write(bytes(int(np.prod(shape[1:]))))
        file.flush()
        return np.memmap(file, np.uint8, "r+", shape=shape)


@dataclass(frozen=True)
class Pixels:
    canvases: np.ndarray  # N × H × W × C bytes
    sizes: np.ndarray  # N × 2: the height and width of each original
    preprocess: Preprocess
    _kept: dict[torch.device, Tensor] = field(default_factory=dict, repr=False)

    @classmethod
    def decode(cls, sources: Sequence[Path | np.ndarray], preprocess: Preprocess) -> "Pixels":
        canvases = _allocate((len(sources), *canvas_size(preprocess), preprocess.channels))
        sizes = np.empty((len(sources), 2), np.int64)

        def read(chunk: range) -> None:
            for index in chunk:
                pixels = read_pixels(sources[index], preprocess.stretch, preprocess.channels)
                canvases[index], sizes[index] = to_canvas(pixels, preprocess), pixels.shape[:2]

        chunks = [range(len(sources))[start : start + 64] for start in range(0, len(sources), 64)]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(progress(pool.map(read, chunks), "Reading images", len(chunks)))
        return cls(canvases, sizes, preprocess)

    def __len__(self) -> int:
        return len(self.canvases)

    def _kept_for(self, device: torch.device) -> Tensor:
        """The canvases, on a GPU if they leave it room. Otherwise they stay here, and go over a batch at a time."""
        if device not in self._kept:
            fits = device.type == "cuda" and self.canvases.nbytes < GPU_SHARE * torch.cuda.mem_get_info(device)[0]
            self._kept[device] = torch.from_numpy(self.canvases).to(device if fits else "cpu")
        return self._kept[device]

    def take(self, indices: Tensor, device: torch.device | str = "cpu") -> Tensor:
        """Whole canvases, as N × C × H × W floats from 0 to 255."""
        canvases = self._kept_for(torch.device(device))
        return canvases.index_select(0, indices.to(canvases.device)).to(device).permute(0, 3, 1, 2).float()

    def normalise(self, images: Tensor) -> Tensor:
        mean, std = (images.new_tensor(x).view(-1, 1, 1) * 255 for x in (self.preprocess.mean, self.preprocess.std))
        return (images - mean).div_(std)

    def inputs(self, indices: Tensor) -> Tensor:
        """What the network sees of these images when it is scored or deployed."""
        height, width = self.preprocess.size
        top, left = input_corner(self.preprocess)
        return self.normalise(self.take(indices)[:, :, top : top + height, left : left + width])
