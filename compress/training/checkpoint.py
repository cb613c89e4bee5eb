"""The state of a run between two epochs, in one safetensors file."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor, nn, optim

from compress.errors import UserError
from compress.files import write_bytes
from compress.store.versioned import VERSION, check_version

History = list[dict[str, float]]  # the loss and the validation score of each finished epoch
Settings = dict[str, Any]  # everything that decides what a run's weights will be


def check_same(old: Settings, new: Settings, path: Path) -> None:
    """A setting that only one side has was added or dropped by another release, and is not compared."""
    new = json.loads(json.dumps(new))
    if changes := [f"{key} was {old[key]} and is now {new[key]}" for key in new if old.get(key, new[key]) != new[key]]:
        raise UserError(
            f"{path} was made with other settings: {'; '.join(changes)}. "
            "Choose another --out, or remove it to start again."
        )


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    settings: Settings

    def write(self, modules: nn.Module, optimiser: optim.Optimizer, history: History) -> None:
        tensors = {f"modules/{key}": value for key, value in modules.state_dict().items()}
        for number, state in optimiser.state_dict()["state"].items():
            tensors |= {f"{number}/{key}": value for key, value in state.items()}
        copies = {key: value.detach().cpu().contiguous().clone() for key, value in tensors.items()}
        run = json.dumps({"version": VERSION, "settings": self.settings, "history": history})
        write_bytes(self.path, save(copies, {"run": run}))

    def restore(self, modules: nn.Module, optimiser: optim.Optimizer) -> History:
        """The epochs that are done already: none, if there is no file yet."""
        if not self.path.exists():
            return []
        parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
        try:
            with safe_open(self.path, "pt") as file:
                run = json.loads(file.metadata()["run"])
            check_version(run, self.path)
            check_same(run["settings"], self.settings, self.path)
            for key, value in load_file(self.path).items():
                owner, _, name = key.partition("/")
                parts[owner][name] = value
            modules.load_state_dict(parts.pop("modules"))
        except (SafetensorError, RuntimeError) as error:
            raise UserError(f"The checkpoint {self.path} is damaged. Remove it to start again.") from error
        parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
        for number, state in parts.items():
            like = parameters[int(number)].detach()  # fused optimisers need the memory layout of their parameter
            optimiser.state[parameters[int(number)]] = {
                name: value.to(like.device) if name == "step" else like.clone().copy_(value)
                for name, value in state.items()
            }
        return run["history"]
