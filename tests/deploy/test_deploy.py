import os
import platform
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import compress
from benchmarks.common import lively
from compress.blocks.layers import ConvUnit
from compress.card import Card, Preprocess, set_card
from compress.data.pixels import Pixels
from compress.deploy.export import export
from compress.engines import Artefact
from compress.runtimes import has_native
from compress.runtimes.base import Job
from compress.store import results
from tests.helpers import TINY, Residual, error, mixed, needs_native

X = torch.randn(1, 3, 32, 48, generator=torch.Generator().manual_seed(0))
ARM = pytest.mark.skipif(
    not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-gcc")), reason="needs Arm tools"
)


@pytest.mark.parametrize(
    ("kind", "out", "file", "engine", "batch"),
    [("onnx", "m.onnx", "m.onnx", "ort", 6), ("openvino", "m", "m/model.xml", "ov", 1)],
)
def test_exports_match_pytorch_through_a_shuffle(tmp_path, kind, out, file, engine, batch):
    model = lively(compress.swap(mixed(), "micro", X).insert(4, nn.ChannelShuffle(2)), X)
    export(Job(model.to(memory_format=torch.channels_last), X, tmp_path / "job"), kind, "fp32", Path(out))
    images = torch.randn(batch, *X.shape[1:])
    assert error(Artefact(f"compress.engines.{engine}", file, (), 1).load().run(images.numpy())[0], model(images)) < 1e-4


@needs_native
@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
@pytest.mark.parametrize(
    ("target", "precision"),
    [
        ("host", "fp32"),
        *(pytest.param(*each, marks=ARM) for each in (("arm64", "fp32"), ("arm64", "int8"), ("arm64-dotprod", "int8"))),
    ],
)
def test_the_c_example_gives_pythons_outputs_and_boxes(tmp_path, target, precision):
    layers = ConvUnit(3, 16, 3, 2, act="relu"), nn.MaxPool2d(2), Residual(16, 48), nn.Conv2d(16, 6, 3, padding=1)
    model = lively(compress.swap(nn.Sequential(*layers), "ghost-pe", X), X)
    preprocess, names = Preprocess(size=(32, 48), fit="letterbox"), ('say "é" */', "b\\??/")
    set_card(model, Card(task="detect", class_names=names, preprocess=preprocess))
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)).save("image.ppm")
    inputs = Pixels.decode([Path("image.ppm")], preprocess).inputs(torch.arange(1))
    export(Job(model, X, tmp_path / "job", calibration=inputs, target=target), "c", precision, Path("c"))
    compiler, runner = (["gcc"], []) if target == "host" else (["aarch64-linux-gnu-gcc", "-static"], ["qemu-aarch64"])
    subprocess.run(
        [*compiler, "-Wall", "-Werror", "c/example.c", "c/libmodel.a", "-lpthread", "-ldl", "-lm"], check=True
    )
    lines = subprocess.check_output([*runner, "./a.out", "image.ppm", "raw"], text=True).splitlines()
    maps = np.fromfile("raw", np.float32).reshape(1, 6, 8, 12)
    assert error(maps, model(inputs)) < (1e-4 if precision == "fp32" else 0.1)
    wanted = [row for row in compress.decode(maps)[0].tolist() if row[4] > 0.3]
    assert wanted and [line.split(" ", 5)[5] for line in lines] == [names[int(row[5])] for row in wanted]
    np.testing.assert_allclose(
        [list(map(float, line.split()[:5])) for line in lines], np.array(wanted)[:, :5], atol=0.06
    )


@pytest.mark.skipif(sys.platform != "linux", reason="a pack's native builds are for Linux")
def test_a_pack_runs_with_onnxruntime_alone_and_its_result_merges(cli, tmp_path):
    target = "x86-64-avx2" if platform.machine() == "x86_64" else "arm64"
    cli("pack", TINY, "--size", 16, "--target", target, "--out", "bench.pyz")
    bare = tmp_path / "bare"
    bare.mkdir()
    for name in ("numpy", "onnxruntime"):
        package = Path(import_module(name).__file__).parent
        for path in package.parent.glob(f"{name}*"):
            (bare / path.name).symlink_to(path)
    python = Path(sys.base_prefix, "bin", f"python3.{sys.version_info.minor}")
    subprocess.run([python, "-m", "venv", "--without-pip", "there"], check=True)
    command = ["there/bin/python", "bench.pyz", "--out", "there.json", "--label", "board", "--seconds", "0.1"]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(bare)})
    there = results.read(Path("there.json"))
    assert "torch" not in there.machine.libraries
    assert {timing.runtime for timing in there.timings if timing.samples_ms} == {
        "onnxruntime",
        *["native"] * has_native(),
    }
    cli("bench", TINY, "--size", 16, "--runtime", "onnxruntime", "--seconds", 0.1, "--out", "here.json")
    (section,) = cli("report", "here.json", "there.json")["sections"]
    assert [each["machine"]["label"] for each in section["results"]] == [None, "board"]
