import os
import platform
import re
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
from compress.blocks.layers import ConvUnit
from compress.card import Card, Preprocess, set_card
from compress.data.pixels import Pixels
from compress.deploy.export import export
from compress.outputs import leaves
from compress.runtimes import has_native
from compress.runtimes.artefact import Artefact
from compress.store import results
from tests.helpers import TINY, Residual, error, mixed, needs_arm_tools, needs_native
from tests.weights import lively

X = torch.randn(1, 3, 32, 48, generator=torch.Generator().manual_seed(0))
needs_gcc = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")


@pytest.mark.parametrize(
    ("kind", "out", "file", "engine", "batch"),
    [("onnx", "m.onnx", "m.onnx", "ort", 6), ("openvino", "m", "m/model.xml", "ov", 1)],
)
def test_exports_match_pytorch_through_a_shuffle(tmp_path, kind, out, file, engine, batch):
    model = lively(compress.swap(mixed(), "micro", X).insert(4, nn.ChannelShuffle(2)), X)
    export(model.to(memory_format=torch.channels_last), out, X, format=kind)
    images = torch.randn(batch, *X.shape[1:])
    assert (
        error(Artefact(f"compress.runtimes.{engine}", file, (), 1).load().run(images.numpy())[0], model(images)) < 1e-4
    )


@needs_native
@needs_gcc
@pytest.mark.parametrize(
    ("target", "precision"),
    [
        ("host", "fp32"),
        *(
            pytest.param(*each, marks=needs_arm_tools)
            for each in (("arm64", "fp32"), ("arm64", "int8"), ("arm64-dotprod", "int8"))
        ),
    ],
)
def test_the_c_example_gives_pythons_outputs_and_boxes(tmp_path, target, precision):
    layers = ConvUnit(3, 16, 3, 2, act="relu"), nn.MaxPool2d(2), Residual(16, 48), nn.Conv2d(16, 6, 3, padding=1)
    model = lively(compress.swap(nn.Sequential(*layers), "ghost-pe", X), X)
    preprocess, names = Preprocess(size=(32, 48), fit="letterbox"), ('say "é" */', "b\\??/")
    set_card(model, Card(task="detect", class_names=names, preprocess=preprocess))
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)).save("image.ppm")
    inputs = Pixels.decode([Path("image.ppm")], preprocess).inputs(torch.arange(1))
    export(model, "c", format="c", precision=precision, calibration=[inputs], target=target)
    compiler, runner = (["gcc"], []) if target == "host" else (["aarch64-linux-gnu-gcc", "-static"], ["qemu-aarch64"])
    subprocess.run(
        [*compiler, "-Wall", "-Werror", "c/example.c", "c/libmodel.a", "-lpthread", "-ldl", "-lm"], check=True
    )
    lines = subprocess.check_output([*runner, "./a.out", "image.ppm", "raw"], text=True).splitlines()
    maps = np.fromfile("raw", np.float32).reshape(1, 6, 8, 12)
    assert error(maps, model(inputs)) < (1e-4 if precision == "fp32" else 0.1)
    wanted = [row for row in compress.decode(maps)[0].tolist() if row[4] > 0.3]
    wanted = [[*np.clip(row[:4], 0, (48, 32, 48, 32)), *row[4:]] for row in wanted]
    wanted = [row for row in wanted if row[2] > row[0] and row[3] > row[1]]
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


class Step(nn.Module):
    def __init__(self, step, channels=3):
        super().__init__()
        self.conv, self.step = nn.Conv2d(channels, 4, 3, 2), step

    def forward(self, x):
        return self.step(self.conv(x))


@pytest.mark.parametrize(
    ("step", "batch"),
    [
        (lambda y: y.view(len(y), -1), "batch"),
        (lambda y: torch.stack([row * 2 for row in y]), 1),  # the loop is unrolled
        (lambda y: y * len(y), 1),
    ],
)
def test_an_onnx_file_claims_any_batch_only_if_it_takes_one(step, batch, capsys):
    model, images = Step(step), torch.randn(4 if batch == "batch" else 1, *X.shape[1:])
    export(model, "m.onnx", X)
    session = import_module("compress.runtimes.ort").ort.InferenceSession("m.onnx")
    assert session.get_inputs()[0].shape[0] == batch
    assert ("batches of exactly 1" in capsys.readouterr().err) == (batch == 1)
    assert error(session.run(None, {"images": images.numpy()})[0], model(images)) < 1e-4


@pytest.mark.parametrize("kind", ["onnx", "openvino", pytest.param("c", marks=needs_native)])
def test_an_export_that_differs_from_pytorch_is_not_written(kind):
    with pytest.raises(compress.UserError):
        export(Step(lambda y: y * y.max().item()), "out", X, format=kind)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_exports_name_each_output(precision):
    model = Step(lambda y: {"out": y.relu(), "aux": (y.mean((2, 3)), y)})
    for kind, out in (("onnx", "m.onnx"), ("openvino", "m.xml")):
        export(model, out, X, format=kind, precision=precision, calibration=[torch.randn(8, *X.shape[1:])])
        read = import_module("compress.runtimes.ov").ov.Core().read_model(out)
        assert [output.any_name for output in read.outputs] == ["out", "aux_0", "aux_1"]


def build_c(source="c/example.c"):
    subprocess.run(["gcc", "-Wall", "-Werror", "-Ic", source, "c/libmodel.a", "-lpthread", "-ldl", "-lm"], check=True)


@needs_native
@needs_gcc
def test_no_text_of_a_card_becomes_c():
    hostile = 'x */\n#error injected\n/* " \\'
    model = Step(lambda y: y.mean((2, 3)), channels=1)
    preprocess = Preprocess(size=(8, 8), mean=(0,), std=(1e-05,))
    set_card(model, Card(preprocess=preprocess.model_copy(update={"interpolation": hostile})))
    with pytest.raises(compress.UserError, match="interpolation"):
        export(model, "c", X[:, :1], format="c")
    set_card(model, Card(class_names=(hostile, "b", "c", "d"), preprocess=preprocess))
    model.conv.bias.data[0] = 1e9
    export(model, "c", X[:, :1], format="c")
    build_c()
    Image.new("L", (48, 32)).save("image.pgm")
    assert subprocess.check_output(["./a.out", "image.pgm"], text=True) == hostile + "\n"


@needs_native
@needs_gcc
def test_the_header_finds_each_output_of_a_model_without_a_card():
    model, x = Step(lambda y: {"pooled": y.mean((2, 3)), "maps": [y.relu(), y[:, 1:]]}, 5), torch.randn(1, 5, 9, 7)
    export(model, "c", x, format="c")
    header = dict(re.findall(r"#define MODEL_(\w+) (.+)", Path("c/model.h").read_text()))
    assert (header["CHANNELS"], header["OUTPUT_COUNT"], header["OUTPUT_2_NAME"]) == ("5", "3", '"maps_1"')
    build_c()
    x.numpy().tofile("input.f32")
    subprocess.run(["./a.out", "input.f32", "raw"], check=True)
    for place, wanted in enumerate(leaves(model(x))):
        offset, size, shape = (header[f"OUTPUT_{place}_{name}"] for name in ("OFFSET", "SIZE", "SHAPE"))
        got = np.fromfile("raw", np.float32)[int(offset) :][: int(size)].reshape(
            *map(int, shape.strip("{}").split(","))
        )
        assert error(got, wanted[0]) < 1e-4


@needs_native
def test_a_target_that_cannot_run_here_is_checked_on_the_host():
    other = "arm64" if platform.machine() == "x86_64" else "x86-64-avx2"
    gate = torch.jit.CompilationUnit("def gate(x):\n    return x.sigmoid()\n").gate
    with pytest.raises(compress.UserError):
        export(Step(lambda y: y * gate(y.mean((2, 3), keepdim=True))), "c", X, format="c", target=other)
    assert not Path("c").exists()
