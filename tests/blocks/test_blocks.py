import pytest
import torch

from compress.blocks import BLOCKS
from tests.weights import lively


@pytest.mark.parametrize("name", ["ghost", "ghost-pe", "ghost-pc"])
def test_ghost_blocks_follow_their_formulas(name):
    x, options = torch.randn(2, 6, 5, 5), {} if name == "ghost" else {"offset": 0.5}
    block = lively(BLOCKS[name](6, 9, act="relu", **options), x)
    main = block.main(x)
    cheap = block.cheap(main)
    if name == "ghost":
        halves = main, cheap
    else:
        mixed = (0.5 + block.gate.weight.view(1, -1, 1, 1) * main.mean((2, 3), keepdim=True)) * cheap + main
        halves = (main, mixed) if name == "ghost-pe" else (main + cheap, mixed + cheap)
    torch.testing.assert_close(block(x), torch.cat(halves, dim=1)[:, :9])


def test_micro_connects_every_input_to_every_output():
    block = BLOCKS["micro"](8, 12, hidden=4).eval()
    jacobian = torch.autograd.functional.jacobian(block, torch.randn(1, 8, 1, 1))
    assert jacobian.count_nonzero() == 8 * 12
