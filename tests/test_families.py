"""Other people's networks, each with a different method, all the way to ONNX and native code."""

from itertools import cycle

import pytest

import compress
from compress.card import example_for
from compress.methods import PAPER_METHODS
from compress.runtimes import default_runtime
from tests.helpers import error
from tests.weights import lively

FAMILIES = (
    *(f"timm:{name}" for name in ("mobilenetv1_100", "mobilenetv2_100", "mobilenetv3_small_100", "efficientnet_b0")),
    *(f"timm:{name}" for name in ("lcnet_100", "regnety_004", "resnet50")),
    *(f"torchvision:{name}" for name in ("mobilenet_v2", "shufflenet_v2_x1_0", "mnasnet1_0")),
)


@pytest.mark.parametrize(("name", "method"), list(zip(FAMILIES, cycle(PAPER_METHODS))))
def test_swap_reload_and_run(name, method):
    model = compress.create(name, 10, 63)
    x = example_for(model)
    small = lively(compress.swap(model, method, x), x)
    assert compress.count(small, x).macs < compress.count(model, x).macs
    compress.save(small, "small")
    assert compress.load("small")(x).equal(small(x))
    for runtime in {"onnxruntime", default_runtime()}:
        assert error(compress.compile(small, x, runtime)(x.numpy()), small(x)) < 1e-4
