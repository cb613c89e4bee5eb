import multiprocessing
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch import nn

import compress
from compress.blocks.layers import ACTIVATIONS, ConvUnit
from compress.cache import is_cached
from compress.machine import instruction_sets
from compress.methods import PAPER_METHODS
from compress.runtimes import build
from compress.runtimes.base import Job
from tests.dense_networks import UNet
from tests.helpers import Residual, Shuffled, classifier, error, mixed, needs_native
from tests.networks import tiny
from tests.weights import lively

pytestmark = needs_native


def check(model, x, **options):
    assert error(compress.compile(lively(model, x), x, "native", **options)(x.numpy()), model(x)) < 1e-4


@pytest.mark.parametrize("method", PAPER_METHODS)
def test_every_method(method):
    x = torch.randn(1, 3, 17, 20)
    check(compress.swap(mixed(), method, x), x)


@pytest.mark.parametrize(
    ("name", "size", "method"),
    [
        ("mobilenet-v1", "97x71", "ghost-pe"),
        ("mobilenet-v2", "65x83", "ghost-pe"),
        ("tcpd-compressed", "64x96", "ghost-pe"),
    ],
)
def test_whole_networks(name, size, method):
    model = compress.create(name, 7, size)
    x = torch.randn(1, 3, *map(int, size.split("x")))
    check(compress.swap(model, method, x), x, threads=2)


@settings(
    max_examples=12,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(
    size=st.tuples(st.integers(2, 61), st.integers(2, 61)),
    widths=st.tuples(st.integers(2, 40), st.integers(2, 150)),
    kernel=st.sampled_from([3, 5, 7]),
    stride=st.integers(1, 2),
    act=st.sampled_from(sorted(ACTIVATIONS)),
    method=st.sampled_from([None, "ghost", "ghost-pe", "ghost-pc"]),
    threads=st.integers(1, 3),
)
def test_any_shape(size, widths, kernel, stride, act, method, threads):
    (narrow, wide), x = widths, torch.randn(1, 3, *size)
    depthwise = ConvUnit(wide, wide, kernel, stride, wide, act)
    model = nn.Sequential(ConvUnit(3, narrow, 3), ConvUnit(narrow, wide, act=act), depthwise, ConvUnit(wide, narrow))
    check(compress.swap(model, method, x, layers="all") if method else model, x, threads=threads)


def test_a_prime_number_of_vectors():
    x = torch.randn(1, 3, 21, 23)
    check(classifier(ConvUnit(3, 176, 3), Residual(176, 208), Shuffled(176), nn.Upsample(scale_factor=2), width=176), x)


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_layers_whose_weights_outweigh_their_maps(threads):
    layers = ConvUnit(3, 64, 3), ConvUnit(64, 208, 3, 2), ConvUnit(208, 24, 3, 2), ConvUnit(24, 1100)
    check(
        nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Conv2d(1100, 300, 1)),
        torch.randn(1, 3, 9, 13),
        threads=threads,
    )


def test_more_callers_and_threads_than_cores_get_their_own_answers():
    x = torch.randn(6, 3, 48, 48)
    model = lively(nn.Sequential(ConvUnit(3, 32, 3), Residual(32, 64), ConvUnit(32, 8)), x)
    run = compress.compile(model, x[:1], "native", threads=os.cpu_count() + 1)
    with ThreadPoolExecutor(4) as callers:
        answers = list(callers.map(run, x.split(1) * 50))
    assert error(np.concatenate(answers), model(x).repeat(50, 1, 1, 1)) < 1e-4


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_call_a_model_that_has_threads():
    x = torch.randn(1, 3, 48, 48)
    run = compress.compile(nn.Sequential(ConvUnit(3, 32, 3), ConvUnit(32, 8)).eval(), x, "native", threads=2)

    def child(wanted):
        signal.alarm(20)
        with ThreadPoolExecutor(16) as callers:  # which take over the stacks of the parent's threads
            assert all(np.array_equal(got, wanted) for got in callers.map(run, [x.numpy()] * 50))

    for pause in (0, 0.01) * 4:  # the pool's threads spin for a while, and then sleep
        process = multiprocessing.get_context("fork").Process(target=child, args=[run(x.numpy())])
        time.sleep(pause)
        process.start()
        process.join()
        assert process.exitcode == 0


def test_int8_maps_stay_in_bytes_through_pooling_and_pixel_shuffles(tmp_path):
    from compress.runtimes.native.program import compile_program

    x = torch.randn(2, 3, 64, 64)
    job = Job(lively(UNet(widths=(16, 32), classes=1), x), x[:1], tmp_path, calibration=x)
    operators = "+".join(step.operators for step in compile_program(job, "int8").steps).split("+")
    assert {"maxpool", "remap"} <= set(operators) and "quantise" not in operators


def test_the_operators_of_other_families():
    layers = (
        timm.layers.Conv2dSame(3, 16, 4, 2),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(16, 32, 3, padding=2, dilation=2, groups=4),
        timm.layers.SEModule(32, gate_layer="hard_sigmoid"),
        nn.Upsample(scale_factor=2),
        nn.ChannelShuffle(4),
        nn.Conv2d(32, 64, 3, groups=32),
        nn.AvgPool2d(2),
        nn.Flatten(),
        nn.Linear(64 * 5 * 7, 9),
    )
    check(nn.Sequential(*layers), torch.randn(1, 3, 23, 31))


@pytest.mark.skipif("AVX2" not in instruction_sets(), reason="needs an x86 CPU")
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("int8", 0.1)])
def test_the_avx2_target(tmp_path, precision, tolerance):
    x = torch.randn(8, 3, 45, 45)
    model = lively(compress.swap(classifier(ConvUnit(3, 16, 3, 2), Residual(16, 48), width=16), "ghost-pe", x), x)
    engine = build(Job(model, x, tmp_path, calibration=x, target="x86-64-avx2"), "native", precision).load()
    assert error(engine.run(x.numpy())[0], model(x)) < tolerance


def test_an_unsupported_operator_is_named():
    with pytest.raises(compress.UserError, match="no kernel for hardshrink in '1'"):
        compress.compile(nn.Sequential(nn.Conv2d(3, 4, 1), nn.Hardshrink()), torch.randn(1, 3, 4, 4), "native")


def test_the_cache_is_used_and_a_damaged_entry_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    x = torch.randn(1, 3, 4, 4)
    check(ConvUnit(3, 4), x)
    entries = {path: path.stat().st_ino for path in tmp_path.rglob("compress_*")}
    check(ConvUnit(3, 4), x)
    assert len(entries) > 1 and {path: path.stat().st_ino for path in tmp_path.rglob("compress_*")} == entries
    for path in entries:
        path.write_bytes(path.read_bytes()[:200])
    check(ConvUnit(3, 4), x)


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads Linux's count of resident pages")
def test_ten_thousand_calls_do_not_grow_memory():
    def resident():
        return int(re.split(" ", Path("/proc/self/statm").read_text())[1]) * os.sysconf("SC_PAGE_SIZE")

    x = torch.randn(1, 3, 17, 20)
    run = compress.compile(compress.swap(mixed(), "ghost-pe", x), x, "native")
    run(x.numpy())
    before = resident()
    for _ in range(10_000):
        run(x.numpy())
    assert resident() - before < 500_000


def test_helpers_compile_the_kernels_that_the_caller_needs(monkeypatch, tmp_path):
    def wait_for_a_helper(symbol, layout):
        deadline = time.monotonic() + 120
        while not is_cached(compiler.CACHE, symbol) and time.monotonic() < deadline:
            time.sleep(0.05)
        return read(symbol, layout)

    from compress.runtimes.native import ahead, compiler

    read = compiler.kernel_object
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(ahead, "KERNELS_EACH", 1)
    monkeypatch.setattr(compiler, "kernel_object", wait_for_a_helper)
    monkeypatch.setattr(compiler, "Pipeline", None)  # so that this process can compile nothing
    check(tiny(), torch.randn(1, 3, 16, 16))


def test_a_heavy_classifier_on_one_pixel():
    check(nn.Sequential(nn.Conv2d(3, 256, 4), nn.Flatten(), nn.Linear(256, 100)), torch.randn(1, 3, 4, 4))
