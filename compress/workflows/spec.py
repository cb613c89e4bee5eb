"""What a study compares, and how: the contents of a study file."""

import re
import tomllib
from pathlib import Path
from typing import Any, Self

from pydantic import NonNegativeInt, PositiveInt, field_validator, model_validator

from compress.card import TaskName
from compress.data import is_named
from compress.files import parse, validate
from compress.measure.latency import TimingConfig
from compress.methods import METHODS, PAPER_METHODS, Options, check_options
from compress.models import MODELS, runs_user_code
from compress.store.results import BASELINE, ORIGINAL, Published
from compress.tasks import recipe_for
from compress.tasks.recipes import Recipe
from compress.workflows.network import Network

LABELS, DISTILLED = f"{BASELINE}.labels", f"{BASELINE}.distilled"  # with the original, the candidates for the baseline


class Variant(Options):
    name: str = ""  # by default, its method
    method: str = ""  # or several, joined by "+"
    # A variant may also be another network, or be trained in another way.
    model: str | None = None
    size: int | str | None = None
    form: str | None = None
    training: dict[str, Any] = {}

    @property
    def title(self) -> str:
        return self.name or self.method

    @property
    def methods(self) -> list[str]:
        return [method.strip() for method in self.method.split("+") if method.strip()]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.title:
            raise ValueError("a variant needs a method or a name")
        for method in self.methods:
            check_options(method, self.options_for(method))
        return self

    def options_for(self, method: str) -> Options:
        options = self.model_dump(include=set(Options.model_fields))
        if len(self.methods) > 1 and method in METHODS and not METHODS[method].budgeted:
            options["macs"] = options["keep"] = None
        return Options(**options)


class Study(Network, TimingConfig):
    data: str | None = None
    variants: tuple[Variant, ...] = tuple(Variant(method=method) for method in PAPER_METHODS)
    from_scratch: bool = False  # the papers' protocol, and the default of each variant's own setting
    distil: bool = True
    recipe: str = "default"
    epochs: PositiveInt | None = None  # of each variant, and of the baseline beside them
    original_epochs: NonNegativeInt | None = None  # of the model that they all start from
    training: dict[str, Any] = {}  # changes to the recipe
    seed: NonNegativeInt = 0
    seeds: PositiveInt = 1
    published: dict[str, Published] = {}  # by variant

    @model_validator(mode="before")
    @classmethod
    def _methods_are_variants(cls, content: Any) -> Any:
        if not isinstance(content, dict) or "methods" not in content:
            return content
        methods, others = content["methods"], content.get("variants", [])
        names = methods.split(",") if isinstance(methods, str) else methods
        if not isinstance(names, list) or not isinstance(others, list):
            raise ValueError('methods and variants must be lists, such as methods = ["ghost-pe", "l1"]')
        rest = {key: value for key, value in content.items() if key != "methods"}
        return rest | {"variants": [*({"method": name} for name in names), *others]}

    @field_validator("variants")
    @classmethod
    def _distinct(cls, variants: tuple[Variant, ...]) -> tuple[Variant, ...]:
        names = [BASELINE, ORIGINAL, *(folder_name(variant.title) for variant in variants)]
        names += [LABELS, DISTILLED, *(variant.title for variant in variants if variant.title in (LABELS, DISTILLED))]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"the name '{repeated[0]}' is taken. Give each variant its own `name`")
        return variants

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.from_scratch and (self.pretrained or self.weights):
            raise ValueError("from_scratch discards trained weights. Drop it, or drop pretrained and weights")
        if strays := self.published.keys() - {variant.title for variant in self.entrants()}:
            raise ValueError(f"published has figures for '{min(strays)}', which is not a variant")
        for variant in self.entrants():
            if self.from_scratch and not variant.from_scratch and not self.shares_network(variant):
                raise ValueError(
                    f"'{variant.title}' inherits from the baseline, so it cannot have its own model, size or form. "
                    "Drop those, or its from_scratch = false"
                )
        return self

    def entrants(self) -> list[Variant]:
        """The baseline, then the variants."""
        return [
            variant.model_copy(
                update={} if "from_scratch" in variant.model_fields_set else {"from_scratch": self.from_scratch}
            )
            for variant in (Variant(name=BASELINE), *self.variants)
        ]

    def network_for(self, variant: Variant) -> Network:
        own = variant.model_dump(include={"model", "size", "form"}, exclude_none=True)
        return Network(**self.model_dump(include=set(Network.model_fields)) | own)

    def shares_network(self, variant: Variant) -> bool:
        """With the baseline."""
        return self.network_for(variant) == self.network_for(Variant(name=BASELINE))

    def recipe_for(self, variant: Variant, task: TaskName) -> Recipe:
        changes = self.training | ({"epochs": self.epochs} if self.epochs else {}) | variant.training
        return recipe_for(task, self.recipe, **changes)


def folder_name(title: str) -> str:
    return re.sub(r"[^\w+-]+", "_", title.lower())


def _model_beside(folder: Path, name: str) -> str:
    path = folder / Path(name).expanduser()
    is_path = runs_user_code(name) or name.lower().endswith(".onnx") or (name not in MODELS and path.is_dir())
    return str(path) if is_path else name


def read_study(path: Path) -> dict[str, Any]:
    """The checked contents of a study file, with its paths taken as relative to the file."""
    content = parse(path, tomllib.loads)
    study = validate(Study, content, path)
    for key in ("weights",) if is_named(study.data, path.parent) else ("weights", "data"):
        if key in content:
            content[key] = str(path.parent / Path(content[key]).expanduser())
    for network in (content, *content.get("variants", ())):
        if "model" in network:
            network["model"] = _model_beside(path.parent, network["model"])
    return content


def only_methods(content: dict[str, Any], methods: list[str]) -> dict[str, Any]:
    """A study's contents with just these variants: its own of that name or method, or else the method's default."""
    own = [(Variant(**settings), settings) for settings in content.get("variants", ())]
    chosen: list[dict[str, Any]] = []
    for method in methods:
        named = [settings for variant, settings in own if variant.title == method]
        alike = [settings for variant, settings in own if variant.method == method]
        chosen += [settings for settings in named or alike or [{"method": method}] if settings not in chosen]
    titles = {BASELINE, *(settings.get("name") or settings["method"] for settings in chosen)}
    published = {title: figures for title, figures in content.get("published", {}).items() if title in titles}
    rest = {key: value for key, value in content.items() if key != "methods"}
    return rest | {"variants": chosen, "published": published}
