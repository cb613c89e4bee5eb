import weakref

import torch
from torch import nn

from compress.graph.trace import trace

X = torch.randn(1, 4, 6, 6)


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def kinds(function):
    return [op.kind for op in trace(Calls(function), X).ops[1:]]


def test_casts_and_copies_are_not_operators():
    assert kinds(lambda x: x.float().to(torch.float32).type_as(x).contiguous().clone().relu()) == ["act"]
    assert kinds(lambda x: x.long().float()) == ["unknown"]


def test_a_tensor_made_in_the_shape_of_the_input_is_a_constant():
    assert kinds(lambda x: x + torch.ones_like(x)) == ["constant", "binary"]


def test_the_channel_axis_follows_a_permutation():
    graph = trace(Calls(lambda x: x.permute(0, 2, 3, 1).relu().flatten(1, 2).mT), X)
    assert [(op.axis, op.channels) for op in graph.ops] == [(1, 4), (3, 4), (3, 4), (2, 4), (1, 4)]


def test_no_activation_is_kept():
    earlier = []

    def forward(x):
        for _ in range(3):
            x = x.relu()
            earlier.append(weakref.ref(x))
        assert [each() is None for each in earlier] == [True, True, False]
        return x

    assert kinds(forward) == ["act"] * 3
