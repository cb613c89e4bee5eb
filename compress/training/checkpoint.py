"""The state of a run between two epochs, in one safetensors file."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor, nn, optim

from compress.card import Record
from compress.errors import UserError
from compress.files import write_bytes
from compress.store import versioned
from compress.training.settings import History, Settings, check_same


class Progress(Record):
    """A checkpoint's metadata."""

    migrations = (dict,)  # version 2 only adds settings

    settings: Settings
    history: History


def _damaged(path: Path) -> UserError:
    return UserError(
        f"The checkpoint {path} is damaged, or holds other layers than this model's. Remove it to start again."
    )


def read_progress(path: Path) -> Progress:
    try:
        with safe_open(path, "pt") as file:
            content = dict(json.loads(file.metadata()["run"]))
    except (SafetensorError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise _damaged(path) from error
    return versioned.upgrade(content, path, Progress)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    settings: Settings

    def write(self, modules: nn.Module, optimiser: optim.Optimizer, history: History) -> None:
        tensors = {f"modules/{key}": value for key, value in modules.state_dict().items()}
        for number, state in optimiser.state_dict()["state"].items():
            tensors |= {f"{number}/{key}": value for key, value in state.items()}
        copies = {key: value.detach().cpu().contiguous().clone() for key, value in tensors.items()}
        run = json.dumps({"version": versioned.version_of(Progress), "settings": self.settings, "history": history})
        write_bytes(self.path, save(copies, {"run": run}))

    def history(self) -> History:
        """The epochs that are done already: none, if there is no file yet. A file of other work is refused."""
        if not self.path.exists():
            return []
        progress = read_progress(self.path)
        check_same(progress.settings, self.settings, self.path)
        return progress.history

    def restore(self, modules: nn.Module, optimiser: optim.Optimizer) -> History:
        if not (history := self.history()):
            return []
        parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
        parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
        try:
            for key, value in load_file(self.path).items():
                owner, _, name = key.partition("/")
                parts[owner][name] = value
            modules.load_state_dict(parts.pop("modules"))
            for number, state in parts.items():
                like = parameters[int(number)].detach()  # fused optimisers need the memory layout of their parameter
                optimiser.state[parameters[int(number)]] = {
                    name: value.to(like.device) if name == "step" else like.clone().copy_(value)
                    for name, value in state.items()
                }
        except (SafetensorError, RuntimeError, LookupError, ValueError) as error:
            raise _damaged(self.path) from error
        return history
