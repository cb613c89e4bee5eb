"""Loading the weights that users bring."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from compress.errors import UserError, first_line


def read_state(path: Path) -> dict[str, Tensor]:
    """A safetensors file, or a PyTorch checkpoint that holds nothing but data."""
    if not path.is_file():
        raise UserError(f"{path} is not a file. Check the path of the weights.")
    try:
        state: Any = (
            load_file(path) if path.suffix.lower() == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        )
        state = state.get("state_dict", state.get("model", state))
        return {key.removeprefix("module."): value for key, value in state.items()}
    except Exception as error:  # the unpickler raises whatever a damaged file leads it to
        raise UserError(
            f"{path} is damaged or holds more than weights ({first_line(error)[:80]}). "
            "Save them with torch.save(model.state_dict(), FILE)."
        ) from error


def load_state(model: nn.Module, state: dict[str, Tensor]) -> None:
    """Through the model's own state dict, which carries the version numbers that modules such as MNASNet insist on."""
    own = model.state_dict()
    for key in [key for key in own if not key.endswith("num_batches_tracked")]:  # old checkpoints lack that counter
        del own[key]
    own.update(state)
    model.load_state_dict(own)


def load_weights(model: nn.Module, path: Path) -> None:
    try:
        load_state(model, read_state(path))
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:200]
        raise UserError(f"{path} does not fit this model: {cause} Check the model, --classes and --form.") from error
