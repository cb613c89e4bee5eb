"""Running a module once, to see what it gives, without leaving a mark on it."""

from typing import Any

import torch
from torch import Tensor, nn

from compress.errors import UserError, first_line
from compress.outputs import leaves


def like_weights(model: nn.Module, images: Tensor) -> Tensor:
    """`images` on the model's device, and in its precision."""
    weight = next((weight for weight in model.parameters() if weight.is_floating_point()), images)
    return images.to(weight)


def run_once(model: nn.Module, images: Tensor) -> Any:
    """In eval mode, without gradients. Each module's own mode is put back afterwards."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad():
            return model(like_weights(model, images).clone())  # a model may normalise its input in place
    except UserError:
        raise
    except (RuntimeError, TypeError, ValueError, LookupError, AssertionError) as error:
        shape = "×".join(map(str, images.shape))
        raise UserError(f"The model does not run on a {shape} input: {first_line(error)}. Check the size.") from error
    finally:
        for module, training in modes.items():
            module.training = training


def noise(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def agree(found: Any, wanted: Any, tolerance: float = 1e-3) -> bool:
    """Whether outputs have the same shapes, and differ by at most that share of each one's largest value."""
    if [each.shape for each in leaves(found)] != [each.shape for each in leaves(wanted)]:
        return False
    for first, second in zip(leaves(found), leaves(wanted), strict=True):
        first, second = first.cpu().double(), second.cpu().double()
        largest = float(second.nan_to_num(0, 0, 0).abs().max()) if second.numel() else 0
        if not torch.allclose(first, second, rtol=0, atol=tolerance * largest + 1e-12, equal_nan=True):
            return False
    return True
