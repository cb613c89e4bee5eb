"""What the product knows about a model besides its weights. A model folder stores it as model.json."""

import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable
from pathlib import PurePath
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    SerializeAsAny,
    field_validator,
    model_validator,
)

from compress.errors import UserError, check_choice

if TYPE_CHECKING:
    from torch import Tensor, nn

Size = tuple[int, int]  # height, width
TaskName = Annotated[str, Field(pattern=r"^[a-z]{1,32}$")]  # a key of tasks.TASKS
IMITATE = "imitate"  # the task of a model whose outputs mean nothing to the product
Trained = Literal["none", "backbone", "all"]  # "backbone": all but the output layer
Migration = Callable[[dict[str, Any]], dict[str, Any]]  # a file's parsed content, from one format version to the next
DEFAULT_SIZE = (224, 224)
MAX_SIZE = 4096
MAX_CHANNELS = 1024  # of the input
MAX_CLASSES = 200_000
_ATTRIBUTE = "compress_card"


class Record(BaseModel):
    """An immutable value that is validated when it is made and rejects keys that it does not know."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)
    migrations: ClassVar[tuple[Migration, ...]] = ()  # of a record that is a whole file: see store/versioned.py


Side = Annotated[int, Field(ge=1, le=MAX_SIZE)]
Mean = Annotated[FiniteFloat, Field(ge=-1e9, le=1e9)]
Deviation = Annotated[FiniteFloat, Field(ge=1e-9, le=1e9)]


class Preprocess(Record):
    """How an image becomes the network's input: fitted to `size`, divided by 255, then normalised."""

    size: tuple[Side, Side]
    fit: Literal["crop", "letterbox", "squash", "border"] = "crop"  # the last two are timm's crop modes
    crop: float = Field(default=1.0, ge=0.25, le=2)  # the share of each side of the resized image that is kept
    interpolation: Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"] = "bilinear"
    mean: tuple[Mean, ...] = Field(default=(0.485, 0.456, 0.406), min_length=1, max_length=MAX_CHANNELS)
    std: tuple[Deviation, ...] = (0.229, 0.224, 0.225)
    padding: Literal["black", "edge"] = (
        "black"  # of a letterbox. A repeated edge draws no line to mistake for an object
    )
    stretch: Literal["min-max", "robust"] = "robust"  # how images of more than 8 bits are brought to 0..255
    resize: Literal["fit", "zoo"] = "zoo"  # "zoo" resizes and then crops, as the zoos do; "fit" does both in one step

    @model_validator(mode="after")
    def _one_value_for_each_channel(self) -> Self:
        if len(self.mean) != len(self.std):
            raise ValueError(f"mean has {len(self.mean)} values and std has {len(self.std)}")
        return self

    @property
    def channels(self) -> int:
        return len(self.mean)


class Source(Record):
    """The arguments that rebuild the unedited network."""

    name: str = Field(min_length=1, max_length=4096)
    classes: int | None = Field(default=None, ge=1, le=MAX_CLASSES)
    form: str | None = Field(default=None, pattern=r"^[\w-]{1,64}$")
    pretrained: bool = False  # its output layer came from the zoo, which says what unnamed classes are
    as_pretrained: bool = False  # built with the arguments that the zoo's weights need, such as transform_input


class Edit(Record):
    """A change to a model, which can be replayed. Each kind is a subclass in methods/edits, named by its `edit`."""

    kinds: ClassVar[dict[str, type["Edit"]]] = {}

    edit: str
    layer: str

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        cls.kinds[cls.model_fields["edit"].default] = cls

    @classmethod
    def of_its_kind(cls, content: Any) -> Any:
        if not isinstance(content, dict):
            return content
        return cls.kinds[check_choice("edit", str(content.get("edit")), cls.kinds)].model_validate(content)

    @abstractmethod
    def apply(self, model: "nn.Module") -> None:
        """Change `model` in place."""


def _card_from_version_1(card: dict[str, Any]) -> dict[str, Any]:
    """It had one way to stretch and one to resize, and so named neither. A class could lack a name of its own."""
    card = dict(card)
    if isinstance(card.get("preprocess"), dict):
        card["preprocess"] = {"stretch": "min-max", "resize": "fit"} | card["preprocess"]
    if isinstance(card.get("class_names"), list):
        names: dict[str, None] = {}
        for number, name in enumerate(card["class_names"]):
            names[name if name.strip() and name not in names else f"{name} #{number}".strip()] = None
        card["class_names"] = list(names)
    return card


class Card(Record):
    migrations = (_card_from_version_1,)

    source: Source | None = None  # None for a module that create() did not make
    task: TaskName = "classify"
    class_names: tuple[str, ...] | None = None
    preprocess: Preprocess | None = None
    trained: Trained = "none"
    one_label_per_box: bool = False  # in a detector's answers. Its scores count the runners-up too
    precision: Literal["fp32", "int8"] = "fp32"  # that a search chose for it, with the runtime
    runtime: Annotated[str, Field(pattern=r"^[\w-]{1,32}$")] | None = None
    methods: tuple[Annotated[str, Field(pattern=r"^[\w-]{1,64}$")], ...] = ()
    edits: tuple[Annotated[SerializeAsAny[Edit], BeforeValidator(Edit.of_its_kind)], ...] = ()

    @field_validator("class_names", mode="before")
    @classmethod
    def _in_order(cls, names: Any) -> Any:
        """A dict may give each output's number its name, as detectors keep them."""
        if isinstance(names, dict) and set(names) == set(range(len(names))):
            return [names[number] for number in range(len(names))]
        if isinstance(names, dict | set | frozenset):
            raise ValueError("give a list, in the order of the outputs")
        return names

    @field_validator("class_names")
    @classmethod
    def _named_once(cls, names: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if names is not None and not (names and all(name.strip() for name in names)):
            raise ValueError("every class needs a name")
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise ValueError(f"two classes are named {repeated[0]!r}")
        return names

    @property
    def title(self) -> str:
        return "+".join([PurePath(self.source.name).name if self.source else "model", *self.methods])


def card_of(model: object) -> Card:
    """A module with no card is the user's own, and its weights are taken to be the ones that they want."""
    return getattr(model, _ATTRIBUTE, Card(trained="all"))


def set_card(model: object, card: Card) -> None:
    setattr(model, _ATTRIBUTE, card)


def update_card(model: object, **changes: Any) -> None:
    set_card(model, card_of(model).model_copy(update=changes))


def default_preprocess(size: Size, channels: int = 3) -> Preprocess:
    """ImageNet's normalisation. For other inputs than RGB, each channel gets the average of its three."""
    if channels == 3:
        return Preprocess(size=size)
    return Preprocess(size=size, mean=(0.449,) * channels, std=(0.226,) * channels)


def preprocess_of(model: object) -> Preprocess:
    preprocess = card_of(model).preprocess
    if preprocess is None:
        raise UserError("This model has no input size on record. Make it with compress.create(), or swap it first.")
    return preprocess


def example_for(model: object, batch: int = 1) -> "Tensor":
    """Inputs of the model's size. They are always the same, and leave PyTorch's own random numbers alone."""
    import torch

    preprocess = preprocess_of(model)
    return torch.randn(batch, preprocess.channels, *preprocess.size, generator=torch.Generator().manual_seed(0))


def parse_size(size: int | str | Size) -> Size:
    """224, "224", "256x320" (height first) or a pair."""
    text = "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size)
    match = re.fullmatch(r"(\d+)(?:[x×](\d+))?", text.strip().lower())
    if not match or not all(1 <= int(side) <= MAX_SIZE for side in match.groups(match[1])):
        raise UserError(f"'{text}' is not an input size. Write 224 or 256x320, with sides from 1 to {MAX_SIZE}.")
    return int(match[1]), int(match[2] or match[1])
