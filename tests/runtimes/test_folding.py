import torch
from timm.layers import BatchNormAct2d
from torch import nn

from compress.runtimes.folding import folded
from tests.weights import lively


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
        self.timm = nn.Sequential(nn.Conv2d(4, 4, 3, groups=4, bias=False), BatchNormAct2d(4))
        self.read_twice, self.first = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)
        self.called_twice, self.second = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)

    def forward(self, x):
        x = self.read_twice(self.timm(self.plain(x)))
        return self.called_twice(self.second(self.called_twice(self.first(x) + x)))


def test_only_a_batch_norm_that_has_its_convolution_to_itself_is_folded():
    images = torch.randn(4, 3, 8, 8)
    model = lively(Mixed(), images).eval()
    wanted, twin = model(images), folded(model, images[:1])
    assert [name for name, each in twin.named_modules() if isinstance(each, nn.BatchNorm2d)] == ["first", "second"]
    torch.testing.assert_close(twin(images), wanted, atol=1e-5, rtol=1e-4)
    assert torch.equal(model(images), wanted)
