"""Small networks, files and results for the tests."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from compress.blocks.layers import ConvUnit, shuffle
from compress.runtimes import has_native
from compress.store.results import Entry, Machine, Protocol, Result, Run, Timing

ROOT = Path(__file__).parents[1]
TINY = f"{Path(__file__).with_name('networks.py')}:tiny"
needs_native = pytest.mark.skipif(not has_native(), reason="Halide is not installed")
needs_arm_tools = pytest.mark.skipif(
    not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-gcc")), reason="needs Arm tools"
)


class Residual(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.expand = ConvUnit(width, hidden, act="relu6")
        self.depthwise = ConvUnit(hidden, hidden, 3, groups=hidden, act="relu6")
        self.project = ConvUnit(hidden, width)

    def forward(self, x):
        return x + self.project(self.depthwise(self.expand(x)))


class Shuffled(nn.Module):
    def __init__(self, width):
        super().__init__()
        half = width // 2
        self.branch = nn.Sequential(
            ConvUnit(half, half, act="relu"), ConvUnit(half, half, 3, groups=half), ConvUnit(half, half, act="relu")
        )

    def forward(self, x):
        kept, changed = x.chunk(2, dim=1)
        return shuffle(torch.cat([kept, self.branch(changed)], dim=1), 2)


def classifier(*layers, width, classes=5):
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes)).eval()


def mixed():
    """A residual chain, then a shuffle stage of odd half-width."""
    layers = ConvUnit(3, 16, 3, 2, act="relu"), Residual(16, 48), Residual(16, 64), ConvUnit(16, 58, act="relu")
    return classifier(*layers, Shuffled(58), Shuffled(58), width=58)


def error(got, wanted):
    got, wanted = (torch.as_tensor(x).detach() for x in (got, wanted))
    assert got.shape == wanted.shape
    return ((got - wanted).abs().max() / wanted.abs().max()).item()


def picture(path, colour=(200, 30, 30), size=(40, 30)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).save(path)
    return path


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def colours(path=Path("colours.npz"), count=60):
    """Three classes of 16 px images, told apart by their brightest channel."""
    random, arrays = np.random.default_rng(0), {}
    for split, images in (("train", count), ("val", 13), ("test", 15)):
        labels = np.arange(images) % 3
        x = random.integers(0, 100, (images, 16, 16, 3)) + 150 * np.eye(3)[labels][:, None, None]
        arrays |= {f"x_{split}": x.astype(np.uint8), f"y_{split}": labels}
    np.savez(path, **arrays)
    return path


def samples(ms, seed=0, noise=0.002):
    random = np.random.default_rng(seed)
    return (ms * np.exp(random.normal(0, noise, (8, 1)) + random.normal(0, noise, (8, 20)))).tolist()


def result(times=None, label="A", scores=None, size=32, threads=1):
    """Made-up figures. `times` holds each model's milliseconds on native, and ONNX Runtime takes twice as long."""
    times, machine = times or {"baseline": 4.0, "ghost-pe": 2.0}, {"architecture": "x", "cores": 1, "os": "x"}
    runs = {
        name: [Run(seed=0, scores={"top1": s}, jackknife=[s - 0.1, s + 0.1, s])] for name, s in (scores or {}).items()
    }
    facts = {"source": "net", "size": (size, size), "fingerprint": "0", "params": 1000, "conventions": {}}
    return Result(
        date="2027-01-01",
        machine=Machine(label=label, cpu="cpu", instruction_sets=(), caches={}, libraries={}, **machine),
        protocol=scores and Protocol(data="made-up", split="test", images=10, metric="top1", schedule=""),
        models=[Entry(name=name, macs=10**6 // n, runs=runs.get(name, []), **facts) for n, name in enumerate(times, 1)],
        timings=[
            Timing(
                model=name,
                runtime=runtime,
                precision="fp32",
                threads=threads,
                samples_ms=samples(ms * slower, n + slower),
            )
            for n, (name, ms) in enumerate(times.items())
            for runtime, slower in (("native", 1), ("onnxruntime", 2))
        ],
    )
