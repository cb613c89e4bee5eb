import copy

import pytest
import torch
from torch import nn

import compress
from compress.blocks.layers import ChannelMap
from compress.graph.digest import computation_digest

X = torch.linspace(-1, 1, 48).view(1, 3, 4, 4)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.functions = [lambda x: function(x)]

    def forward(self, x):
        return self.functions[0](x)


def test_it_changes_with_all_that_a_model_computes_and_not_with_the_images():
    model = nn.Sequential(nn.Conv2d(3, 3, 1), nn.LeakyReLU(), ChannelMap([2, 0, 1]))
    changes = [
        lambda net: net[0].weight.data[2, 2].add_(1),
        lambda net: setattr(net[0], "dilation", (2, 2)),
        lambda net: setattr(net[1], "negative_slope", 0.2),
        lambda net: net[2].index[1].fill_(1),
        lambda net: net.append(nn.ReLU()),
    ]
    digests = [computation_digest(model, X), computation_digest(model, X[..., :3])]
    for change in changes:
        change(twin := copy.deepcopy(model))
        digests.append(computation_digest(twin, X))
    assert None not in digests and len(set(digests)) == len(changes) + 2
    assert computation_digest(copy.deepcopy(model), X + 1) == digests[0]


@pytest.mark.parametrize("name", ["mobilenet-v2", "tcpd-compressed", "torchvision:mobilenet_v3_small"])
def test_built_in_and_zoo_networks_have_one(name):
    assert computation_digest(compress.create(name, 3, 32), torch.zeros(1, 3, 32, 32))


def test_a_model_with_a_users_code_has_none():
    hooked, patched = nn.ReLU(), nn.ReLU()
    hooked.register_forward_hook(lambda module, inputs, output: output.data)
    patched.forward = lambda x: x.data
    for module in (hooked, patched, Calling(torch.relu), torch.jit.script(nn.ReLU())):
        assert computation_digest(nn.Sequential(module), X) is None


def test_models_that_differ_in_a_branch_not_taken_do_not_share_an_export():
    def keeps(x):
        return 2 * x if x.max() < 50 else x

    def negates(x):
        return 2 * x if x.max() < 50 else -x

    large = torch.full_like(X, 99)
    for function in (keeps, negates):
        compiled = compress.compile(Calling(torch.jit.script(function)), X, "onnxruntime")
        assert torch.equal(torch.from_numpy(compiled(large)), function(large))
