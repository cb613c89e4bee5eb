"""The state of a run between two epochs, in one safetensors file."""

import json
from collections import defaultdict
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn, optim

from compress.errors import UserError
from compress.files import staged

History = list[dict[str, float]]  # the loss and the validation score of each finished epoch


def write(path: Path, modules: nn.Module, optimiser: optim.Optimizer, history: History) -> None:
    tensors = {f"modules/{key}": value for key, value in modules.state_dict().items()}
    for number, state in optimiser.state_dict()["state"].items():
        tensors |= {f"{number}/{key}": value for key, value in state.items()}
    with staged(path) as scratch:
        copies = {key: value.detach().cpu().contiguous().clone() for key, value in tensors.items()}
        save_file(copies, scratch, {"history": json.dumps(history)})


def restore(path: Path, modules: nn.Module, optimiser: optim.Optimizer) -> History:
    parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
    try:
        with safe_open(path, "pt") as file:
            history = json.loads(file.metadata()["history"])
        for key, value in load_file(path).items():
            owner, _, name = key.partition("/")
            parts[owner][name] = value
        modules.load_state_dict(parts.pop("modules"))
    except (SafetensorError, RuntimeError) as error:
        raise UserError(f"The checkpoint {path} is damaged or is another model's. Remove it to start again.") from error
    parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
    for number, state in parts.items():
        like = parameters[int(number)].detach()  # fused optimisers need the memory layout of their parameter
        optimiser.state[parameters[int(number)]] = {
            name: value.to(like.device) if name == "step" else like.clone().copy_(value) for name, value in state.items()
        }
    return history
