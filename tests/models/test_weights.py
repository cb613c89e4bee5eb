import argparse
import copy
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim.swa_utils import AveragedModel

import compress
from compress.models.weights import load_weights

X = torch.linspace(-1, 1, 2 * 3 * 8 * 8).view(2, 3, 8, 8)


def network():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1), nn.Flatten(), nn.Linear(144, 2)
    return nn.Sequential(*layers).eval()


def prefixed(prefix, model):
    return {prefix + key: value for key, value in model.state_dict().items()}


def altered(model, change):
    model = copy.deepcopy(model)
    change(model)
    return model


def loaded(checkpoint, name="w.pt", **options):
    torch.save(checkpoint, "w.pt", **options)
    load_weights(model := network(), Path(name))
    return model


EXTRAS = {"args": argparse.Namespace(out=Path("x")), "best": np.float64(0.5), "losses": np.arange(3.0), "epoch": 3}
LAYOUTS = {
    "tutorial": lambda net: {
        "model_state_dict": net.state_dict(),
        "optimizer_state_dict": {"state": {0: {"momentum_buffer": torch.ones(2)}}},
        **EXTRAS,
    },
    "lightning": lambda net: {"state_dict": prefixed("model.", net) | {"criterion.weight": torch.ones(2)}},
    "lightning's own module": lambda net: {"state_dict": net.state_dict() | {"criterion.weight": torch.ones(2)}},
    "timm's average": lambda net: {"state_dict": network().state_dict(), "state_dict_ema": prefixed("module.", net)},
    "averaged": lambda net: AveragedModel(nn.DataParallel(net)).state_dict(),
    "compiled and distributed": lambda net: {"net": prefixed("module._orig_mod.", net)},
    "one layer wrapped": lambda net: altered(net, lambda m: m.__setitem__(2, nn.DataParallel(m[2]))).state_dict(),
    "weight norm": lambda net: altered(net, lambda m: parametrizations.weight_norm(m[0], dim=1)).state_dict(),
    "the same weights twice": lambda net: {"best": net.state_dict(), "last": net.state_dict()},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_checkpoints_load_as_trainers_and_wrappers_save_them(layout):
    net = network()
    torch.testing.assert_close(loaded(LAYOUTS[layout](net))(X), net(X))


def test_a_checkpoint_from_before_the_zip_format_loads():
    net = network()
    assert loaded({"model": net.state_dict(), **EXTRAS}, _use_new_zipfile_serialization=False)(X).equal(net(X))


def test_pruning_masks_are_applied_unless_the_model_has_its_own():
    net = network()
    prune.l1_unstructured(net[0], "weight", 0.5)
    assert loaded(net.state_dict())(X).equal(net(X))
    masked = network()
    prune.identity(masked[0], "weight")
    load_weights(masked, Path("w.pt"))
    assert masked[0].weight_mask.equal(net[0].weight_mask)


def test_two_different_copies_must_be_chosen_between():
    teacher, student = network(), network()
    checkpoint = {"state_dict": prefixed("teacher.", teacher) | prefixed("student.", student)}
    with pytest.raises(compress.UserError, match="w.pt#state_dict.student or w.pt#state_dict.teacher"):
        loaded(checkpoint)
    assert loaded(checkpoint, "w.pt#state_dict.teacher")(X).equal(teacher(X))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("model.2.bias"), "lacks '2.bias'"),
        (lambda state: state.update({"model.5.weight": torch.ones(1)}), "has no '5.weight'"),
        (lambda state: state.update({"model.4.bias": torch.ones(7)}), r"'4.bias' has shape \[7\]"),
    ],
)
def test_weights_load_whole_or_not_at_all(change, message):
    change(state := prefixed("model.", network()))
    with pytest.raises(compress.UserError, match=message):
        loaded({"state_dict": state})


@pytest.mark.parametrize("call", [(os.mkdir, ("ran",)), (open, ("ran", "w"))])
def test_pickled_code_beside_the_weights_is_not_run(call):
    class Call:
        def __reduce__(self):
            return call

    with pytest.raises(compress.UserError, match="more than weights"):
        loaded({"model": network().state_dict(), "args": argparse.Namespace(hook=Call())})
    assert not Path("ran").exists()
