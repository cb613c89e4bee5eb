"""Other people's networks, each with a different method, all the way to ONNX and native code."""

from itertools import cycle

import pytest

import compress
from benchmarks.breadth import FAMILIES
from benchmarks.common import variant
from compress.card import example_for
from compress.methods import METHODS
from compress.runtimes import default_runtime
from tests.helpers import error


@pytest.mark.parametrize(("name", "method"), list(zip(FAMILIES, cycle(METHODS))))
def test_swap_reload_and_run(name, method):
    model = compress.create(name, 10, 63)
    x, small = example_for(model), variant(model, method)
    assert compress.count(small, x).macs < compress.count(model, x).macs
    compress.save(small, "small")
    assert compress.load("small")(x).equal(small(x))
    for runtime in {"onnxruntime", default_runtime()}:
        assert error(compress.compile(small, x, runtime)(x.numpy()), small(x)) < 1e-4
