"""The C library and the Python package, from a frame to the answer."""

import importlib
import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import compress
from compress.card import Card, Preprocess, set_card
from compress.data.pixels import Pixels
from tests.helpers import needs_native

pytestmark = [needs_native, pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")]
LIBRARIES = "-lpthread", "-ldl", "-lm"
SIZES = [(1, 1), (2, 40), (15, 17), (24, 40), (48, 80), (130, 97), (67, 201), (150, 61), (330, 3), (5, 620)]


def with_card(model, **fields):
    set_card(model, Card(trained="all", **fields))
    return model.eval()


def detector(one_label=False):
    torch.manual_seed(0)
    preprocess = Preprocess(size=(32, 48), fit="letterbox", padding="edge")
    model = nn.Sequential(nn.Conv2d(3, 6, 4, 4))
    return with_card(model, task="detect", class_names=("a", "b"), preprocess=preprocess, one_label_per_box=one_label)


def classifier(classes=7):
    model = nn.Sequential(nn.Conv2d(3, classes, 16), nn.Flatten())
    return with_card(model, preprocess=Preprocess(size=(16, 16), crop=0.875))


def package(model, name, **settings):
    compress.export(model, name, format="python", **{"target": "host"} | settings)
    sys.path.insert(0, str(Path.cwd()))
    try:
        return importlib.import_module(name)
    finally:
        sys.path.pop(0)
        for module in [module for module in sys.modules if module.partition(".")[0] == name]:
            del sys.modules[module]


def frames(sizes, channels):
    random = np.random.default_rng(0)
    for number, size in enumerate(sizes):
        for bands in channels:
            shallow = random.integers(0, 256, (size[0], size[1] + 3, bands), np.uint8)[:, 3:]  # rows with gaps
            yield [shallow, shallow[::-1], shallow[..., ::-1]][number % 3]
            deep = random.integers(7000, 9000, (*size, bands), np.uint16)
            deep.flat[random.integers(deep.size, size=3)] = 0, 65535, 9500  # dead, hot, and a peak
            yield deep


@pytest.mark.parametrize(
    "settings",
    [
        {"fit": "letterbox", "padding": "edge"},
        {"fit": "letterbox", "interpolation": "hamming", "crop": 0.7, "stretch": "min-max"},
        {"fit": "crop", "interpolation": "bicubic", "crop": 0.875, "size": (31, 31)},
        {"fit": "crop", "interpolation": "lanczos", "crop": 0.9, "resize": "fit", "mean": (0.4,), "std": (0.2,)},
        {"fit": "squash", "interpolation": "box", "crop": 1.15, "mean": (0.4,) * 4, "std": (0.2, 0.3, 0.4, 0.5)},
        {"fit": "border", "interpolation": "nearest", "crop": 0.95},
    ],
)
def test_the_library_makes_the_very_input_that_training_does(settings):
    preprocess = Preprocess(**{"size": (24, 40)} | settings)
    see = package(with_card(nn.Sequential(nn.MaxPool2d(1)), task="imitate", preprocess=preprocess), "same").load()
    for frame in frames(SIZES, (1, 3, 4)):
        wanted = Pixels.decode([frame], preprocess).inputs(torch.arange(1))[0].numpy()
        np.testing.assert_array_equal(see(frame)["outputs"]["outputs"], wanted, f"{frame.shape} {frame.dtype}")


def alike(got, wanted):
    got, wanted = (each.get("boxes", each.get("top5")) for each in (got, wanted))
    assert wanted and [each["label"] for each in got] == [each["label"] for each in wanted]
    np.testing.assert_allclose([each["score"] for each in got], [each["score"] for each in wanted], atol=1e-3)
    np.testing.assert_allclose([each.get("box", 0) for each in got], [each.get("box", 0) for each in wanted], atol=0.11)


@pytest.mark.parametrize("make", [detector, lambda: detector(one_label=True), classifier, lambda: classifier(1)])
def test_the_predictor_the_package_and_the_c_example_agree(make):
    model, pixels = make(), np.random.default_rng(0).integers(7000, 9000, (45, 80), np.uint16)
    Path("frame.pgm").write_bytes(b"P5\n# a comment\n80 45\n65535\n" + pixels.astype(">u2").tobytes())
    wanted, see = compress.predictor(model, runtime="torch")(pixels), package(model, "agrees").load()
    with ThreadPoolExecutor(2) as pool:
        for got in pool.map(see, [pixels, pixels.astype(">u2"), "frame.pgm", Image.fromarray(pixels)]):
            alike(got, wanted)
    compress.export(model, "c", format="c")
    subprocess.run(["gcc", "-Wall", "-Wextra", "-Werror", "c/example.c", "c/libmodel.a", *LIBRARIES], check=True)
    lines = [line.split() for line in subprocess.check_output(["./a.out", "frame.pgm"], text=True).splitlines()]
    if "label" in wanted:
        assert lines == [[wanted["label"]]]
        return
    boxes = [{"label": label, "score": float(score), "box": list(map(float, box))} for *box, score, label in lines]
    alike({"boxes": boxes}, wanted)


def test_a_package_needs_only_numpy_and_pillow_and_picks_what_the_cpu_runs():
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("qemu-x86_64"):
        pytest.skip("needs qemu on x86-64 Linux")
    compress.export(classifier(), "several", format="python", target=["x86-64-avx2", "x86-64-avx512"])
    Path("bare").mkdir()
    for path in Path(np.__file__).parents[1].iterdir():
        if path.name.lower().startswith(("numpy", "pil")):
            Path("bare", path.name).symlink_to(path)
    program = "import several, numpy; see = several.load(); see(numpy.zeros((9, 9), 'u1')); print(see.target)"

    def on(cpu):
        command = ["qemu-x86_64", "-cpu", cpu, Path(sys.executable).resolve(), "-S", "-c", program]
        return subprocess.run(command, env=os.environ | {"PYTHONPATH": "bare"}, capture_output=True, text=True)

    assert on("Haswell").stdout == "x86-64-avx2\n"
    refused = on("IvyBridge")
    assert refused.returncode == 1 and "runs none of the code" in refused.stderr


BOTH = r"""
#include <assert.h>
#include "first/Cats.h"
#include "second/model.h"

int main(void) {
    static model_box boxes[MODEL_MOST_BOXES];
    const int sides[] = {1, 2, 15, 16, 17, 63, 65, 131, 400}, bands[] = {1, 3, 4};
    Cats_context *cats;
    model_context *context;
    Cats_guess guess;
    assert(Cats_open(&cats) == CATS_OK && model_open(&context) == MODEL_OK);
    for (int each = 0; each < 9 * 9 * 3 * 2; each++) { /* each frame has exactly its own bytes */
        const int width = sides[each % 9], height = sides[each / 9 % 9];
        const int channels = bands[each / 81 % 3], bytes = 1 + each / 243;
        unsigned char *pixels = (unsigned char *)malloc(width * height * channels * bytes);
        for (int at = 0; at < width * height * channels * bytes; at++) pixels[at] = (unsigned char)(at * 37 >> 2);
        const model_frame frame = {pixels, width, height, channels, 8 * bytes, 0, each % 2};
        const Cats_frame same = {pixels, width, height, channels, 8 * bytes, 0, 0};
        assert(model_detect(context, &frame, 0, boxes, each % 5) >= 0 && Cats_classify(cats, &same, &guess, 1) == 1);
        free(pixels);
    }
    static uint16_t small[16];
    const model_frame wrong[] = {{NULL, 2, 2, 1, 8, 0, 0},  {small, 2, 2, 2, 8, 0, 0}, {small, 2, 2, 1, 32, 0, 0},
                                 {small, 0, 2, 1, 8, 0, 0}, {small, 60000, 60000, 1, 8, 0, 0},
                                 {small, 2, 2, 3, 8, 5, 0}, {small, 2, 2, 1, 16, 5, 0}};
    const int errors[] = {MODEL_ERROR_ARGUMENT, MODEL_ERROR_FORMAT, MODEL_ERROR_FORMAT, MODEL_ERROR_SIZE,
                          MODEL_ERROR_SIZE, MODEL_ERROR_STRIDE, MODEL_ERROR_STRIDE};
    for (int each = 0; each < 7; each++) assert(model_detect(context, wrong + each, 0.3f, boxes, 1) == errors[each]);
    Cats_close(cats), model_close(context);

    /* The calls of the first header, which had no frames. */
    static unsigned char rgb[MODEL_INPUTS];
    static float input[MODEL_INPUTS], output[MODEL_OUTPUTS];
    static _Alignas(MODEL_ARENA_ALIGNMENT) char arena[MODEL_ARENA_BYTES];
    model_normalise(rgb, input);
    model_run(input, output, arena);
    return !(model_decode(output, 0, boxes, 100) > 0 && model_class_name(boxes[0].label) && MODEL_CLASSES == 2);
}
"""
PROJECT = """
cmake_minimum_required(VERSION 3.14)
project(both C)
add_subdirectory(first)
add_subdirectory(second)
add_executable(both both.c)
target_link_libraries(both PRIVATE Cats model)
"""


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_two_libraries_in_one_program_are_clean_under_the_sanitisers():
    compress.export(classifier(), "first", format="c", name="Cats")
    compress.export(detector(), "second", format="c")
    Path("both.c").write_text(BOTH)
    Path("CMakeLists.txt").write_text(PROJECT)
    flags = "-DCMAKE_C_FLAGS=-fsanitize=address,undefined -fno-sanitize-recover=all -Wall -Werror"
    for command in (["cmake", flags, "-B", "build"], ["cmake", "--build", "build"], ["build/both"]):
        subprocess.run(command, check=True)
    assert Path("first/libCats.so").is_file()


def test_an_android_library_is_for_android(capsys):
    compress.export(classifier(), "c", format="c", target="android-arm64")
    assert (
        "-llog" in Path("c/CMakeLists.txt").read_text() and b"__android_log_print" in Path("c/libmodel.a").read_bytes()
    )


@pytest.mark.parametrize("settings", [{"name": "a-b"}, {"name": "math"}, {"target": ["arm64", "host"]}])
def test_what_c_cannot_take_is_refused(settings):
    with pytest.raises(compress.UserError):
        compress.export(classifier(), "c", format="c", **settings)
