"""Options that come in groups. A command takes a group as one argument, and the command line shows its fields."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, fields, is_dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from compress.commands.options import FromScratch, Threads, claims, given, split

if TYPE_CHECKING:
    from torch import nn

    from compress.measure.corpus import Corpus
    from compress.measure.latency import TimingConfig
    from compress.workflows.network import Network
    from compress.workflows.single import TrainingConfig


def spelt_out(command: Callable[..., None]) -> Callable[..., None]:
    """`command`, with the fields of each group in the group's place."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: each.annotation for name, each in own.items() if is_dataclass(each.annotation)}

    @wraps(command)
    def call(**values: Any) -> None:
        made = {name: group(*(values.pop(field.name) for field in fields(group))) for name, group in groups.items()}
        with claims:
            command(**values, **made)

    parts = (inspect.signature(groups[name]).parameters.values() if name in groups else [own[name]] for name in own)
    flat = [each.replace(kind=each.KEYWORD_ONLY) for part in parts for each in part]
    call.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    call.__annotations__ = {each.name: each.annotation for each in flat}
    return call


@dataclass(frozen=True)
class ModelOptions:
    classes: Annotated[int | None, Option(min=1, help="The number of classes. By default the data's.")] = None
    size: Annotated[str | None, Option(help="The input size: 224, or 256x320 with the height first.")] = None
    pretrained: Annotated[bool | None, Option("--pretrained", help="Start from ImageNet weights.")] = None
    weights: Annotated[str | None, Option(metavar="FILE", help="A state dict to load.")] = None
    form: Annotated[str | None, Option(help="imagenet or cifar for a MobileNet; full, no-ffm or no-bsm for TCPD.")] = (
        None
    )
    width: Annotated[float | None, Option(help="Narrow every layer of a new model to this share.")] = None
    channels: Annotated[int | None, Option(min=1, help="Of the model's input. By default its own.")] = None
    mean: Annotated[str | None, Option(help="Taken from inputs of 0 to 1: one value, or one for each channel.")] = None
    std: Annotated[str | None, Option(help="What they are then divided by, such as 0.229,0.224,0.225.")] = None
    trust_code: Annotated[bool, Option("--trust-code", help="Let a model folder run the file that it names.")] = False

    def settings(self) -> dict[str, Any]:
        return given(**asdict(self) | {"trust_code": None})

    def _network(self, name: str | None) -> "Network":
        from compress.files import validate
        from compress.workflows.network import Network

        return validate(Network, self.settings() | {"model": name}, "The model")

    def corpus(self, name: str | None, data: str) -> "Corpus":
        return self._network(name).corpus(data, trust_code=self.trust_code)

    def open(
        self, name: str | None, corpus: "Corpus | None" = None, seed: int | None = None, exports: bool = False
    ) -> "nn.Module":
        dataset = corpus.dataset if corpus else None
        return self._network(name).open(dataset, seed=seed or 0, trust_code=self.trust_code, exports=exports)

    def open_original(self, name: str, model: "nn.Module") -> "nn.Module":
        """What `model` was made from. Unless it is a folder, it takes the same input."""
        from compress.card import preprocess_of
        from compress.workflows.network import is_folder

        if is_folder(name):
            return ModelOptions(trust_code=self.trust_code).open(name)
        own = preprocess_of(model)
        same_input = {"size": "x".join(map(str, own.size)), "mean": own.mean, "std": own.std}
        return self._network(name).model_copy(update=same_input).open()

    def open_all(self, names: list[str], corpus: "Corpus | None", exports: bool = False) -> "dict[str, nn.Module]":
        """By the names that tables give them. Among names, a folder keeps its own classes, weights and form."""
        from compress.card import card_of
        from compress.deploy.opening import is_export
        from compress.report.machines import distinct
        from compress.workflows.network import is_folder, name_classes

        models: dict[str, nn.Module] = {}
        for name in names:
            apart = is_folder(name) and not all(map(is_folder, names))
            options = ModelOptions(size=self.size, trust_code=self.trust_code) if apart else self
            if is_export(Path(name)):
                options = ModelOptions(trust_code=self.trust_code)
            model = options.open(name, corpus, exports=exports)
            if corpus and card_of(model).trained == "all":
                name_classes(model, corpus.dataset, retrain=False)
            models[distinct(Path(name).resolve().name, models)] = model
        return models


@dataclass(frozen=True)
class MethodOptions:
    """The methods' own options cannot be listed without importing PyTorch. --set reaches those that have no flag."""

    layers: Annotated[list[str] | None, Option(help="auto (the default), expand, project, all or name globs.")] = None
    macs: Annotated[
        float | None, Option(help="l1, prune, width: the share of MACs to keep. By default ghost-pe's.")
    ] = None
    cheap_kernel: Annotated[int | None, Option(help="Ghost blocks: 1 (the default), 3 or 5.")] = None
    gate_offset: Annotated[float | None, Option(help="Added to the gate. By default 1 from scratch, else 0.")] = None
    groups: Annotated[int | None, Option(help="Micro: the number of groups. By default 2.")] = None
    reduction: Annotated[float | None, Option(help="Micro: input width over hidden width. By default 2.")] = None
    scale: Annotated[float | None, Option(help="resize: the share of each side to keep. By default 0.75.")] = None
    blocks: Annotated[float | None, Option(help="drop: the share of residual blocks to remove. By default 0.5.")] = None
    from_scratch: FromScratch = None
    others: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any option of a method.")] = None

    def settings(self) -> dict[str, Any]:
        pairs = (text.partition("=") for text in self.others or ())
        return given(**asdict(self) | {"others": None}) | {key.replace("-", "_"): value for key, _, value in pairs}


@dataclass(frozen=True)
class TrainingOptions:
    recipe: Annotated[str | None, Option(help="default or paper.")] = None
    epochs: Annotated[int | None, Option(min=0, help="By default the recipe's.")] = None
    batch_size: Annotated[int | None, Option(min=1, help="By default the recipe's.")] = None
    lr: Annotated[float | None, Option(help="The peak learning rate. By default the recipe's.")] = None
    alpha: Annotated[float | None, Option(help="TCPD: the width of the centre kernel, relative to the box.")] = None
    seed: Annotated[int | None, Option(min=0, help="By default 0.")] = None
    no_distil: Annotated[bool | None, Option("--no-distil", help="Train a swapped model on the labels alone.")] = None
    device: Annotated[str | None, Option(help="auto (the default), cpu or cuda.")] = None

    def joined(self) -> AbstractContextManager[None]:
        """The block that trains: on the chosen device, and under torchrun in every process."""
        from compress.training import cluster
        from compress.training.process import tune_for_training

        tune_for_training()
        return cluster.joined(self.device or "auto")

    def changes(self) -> dict[str, Any]:
        """To the recipe, besides its epochs."""
        exact = None if self.lr is None else 1
        return given(
            batch_size=self.batch_size, learning_rate=self.lr, alpha=self.alpha, tuning_rate=exact, features_rate=exact
        )

    def settings(self) -> dict[str, Any]:
        return given(recipe=self.recipe, seed=self.seed, distil=False if self.no_distil else None)

    def training_config(self, **others: Any) -> "TrainingConfig":
        from compress.workflows.single import TrainingConfig

        return TrainingConfig(changes=self.changes() | given(epochs=self.epochs), **self.settings(), **others)


@dataclass(frozen=True)
class TimingOptions:
    threads: Threads = None
    seconds: Annotated[float | None, Option(help="The time budget for measuring latency.")] = None
    label: Annotated[str | None, Option(help="A name for this machine in reports.")] = None

    def settings(self, runtimes: list[str] | None, precisions: list[str] | None) -> dict[str, Any]:
        return given(runtimes=split(runtimes), precisions=split(precisions), **asdict(self))

    def bench(
        self, runtimes: list[str] | None, precisions: list[str] | None, data: str | None, **defaults: Any
    ) -> "TimingConfig":
        from compress.files import validate
        from compress.measure.latency import TimingConfig

        bench = validate(TimingConfig, given(**defaults) | self.settings(runtimes, precisions), "The timing")
        bench.check(calibrated=data is not None)
        return bench
