"""Running a module once, to see what it gives, without leaving a mark on it."""

from typing import Any

import torch
from torch import Tensor, nn

from compress.errors import UserError, first_line


def like_weights(model: nn.Module, images: Tensor) -> Tensor:
    """`images` on the model's device, and in its precision."""
    weight = next((weight for weight in model.parameters() if weight.is_floating_point()), images)
    return images.to(weight)


def run_once(model: nn.Module, images: Tensor) -> Any:
    """In eval mode, without gradients. Each module's own mode is put back afterwards."""
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            return model.eval()(like_weights(model, images))
    except UserError:
        raise
    except (RuntimeError, TypeError, ValueError, LookupError, AssertionError) as error:
        shape = "×".join(map(str, images.shape))
        raise UserError(f"The model does not run on a {shape} input: {first_line(error)}. Check the size.") from error
    finally:
        for module, training in modes.items():
            module.training = training
