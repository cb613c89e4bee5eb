import copy

import torch
from torch import nn

from compress.graph.digest import computation_digest


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.constant = nn.Conv2d(3, 3, 1), torch.ones(3, 1, 1)
        self.finish = lambda x, y: x - 2 * y

    def forward(self, x):
        return self.finish(x, self.conv(x) * self.constant)


def test_it_changes_with_all_that_a_model_computes_and_not_with_the_images():
    model, x = Net(), torch.randn(1, 3, 4, 4)
    changes = [
        lambda net: net.conv.weight.data[2, 2].add_(1),
        lambda net: net.constant[1].zero_(),
        lambda net: setattr(net.conv, "dilation", (2, 2)),
        lambda net: setattr(net, "finish", lambda x, y: x - 3 * y),
        lambda net: setattr(net, "finish", lambda x, y: y - 2 * x),
        lambda net: setattr(net, "finish", lambda x, y: {"out": x - 2 * y}),
        lambda net: net.conv.register_forward_hook(lambda *call: call[2].relu()),
    ]
    digests = [computation_digest(model, x), computation_digest(model, x[..., :3])]
    for change in changes:
        change(twin := copy.deepcopy(model))
        digests.append(computation_digest(twin, x))
    assert len(set(digests)) == len(changes) + 2
    assert computation_digest(copy.deepcopy(model), x + 1) == digests[0]
    assert computation_digest(nn.Sequential(torch.jit.script(nn.ReLU())), x) is None
