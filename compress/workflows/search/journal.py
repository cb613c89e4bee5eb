"""What a search has measured and trained so far. Its decisions follow from those, so a rerun retraces them."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError
from torch import nn

from compress.errors import UserError
from compress.files import staged, write_bytes
from compress.store import folder
from compress.training import cluster


@dataclass(frozen=True)
class Journal:
    """Under torchrun, the first process alone measures and writes."""

    path: Path
    original: nn.Module

    def fact[T](self, name: str, kind: type[T], find: Callable[[], T]) -> T:
        file, adapter = self.path / f"{name}.json", TypeAdapter(kind)

        def read() -> T:
            if not file.exists():
                write_bytes(file, adapter.dump_json(find()))
            try:
                return adapter.validate_json(file.read_bytes())
            except ValidationError as error:
                raise UserError(f"{file} is damaged. Remove {self.path} to start again.") from error

        return cluster.on_first(read)

    def load(self, name: str) -> nn.Module:
        return folder.load(self.path / name, self.original)

    def made_once(self, name: str, make: Callable[[], nn.Module]) -> nn.Module:
        def write() -> None:
            if not (self.path / name).exists():
                model = make()
                with staged(self.path / name) as scratch:
                    folder.write(model, scratch, graph=False)

        cluster.on_first(write)
        return self.load(name)

    def model(self, name: str, train: Callable[[], nn.Module]) -> nn.Module:
        """Every process takes part in `train`."""
        if cluster.on_first((self.path / name).exists):
            return self.load(name)
        trained = train()
        return self.made_once(name, lambda: trained)
