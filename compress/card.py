"""What the product knows about a model besides its weights. A model folder stores it as model.json."""

import re
from pathlib import PurePath
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from compress.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

Size = tuple[int, int]  # height, width
TaskName = Literal["classify", "detect"]
MAX_SIZE = 4096
_ATTRIBUTE = "compress_card"


class Record(BaseModel):
    """An immutable value that is validated when it is made and rejects keys that it does not know."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class Preprocess(Record):
    """How an RGB image becomes the network's input: fitted to `size`, divided by 255, then normalised."""

    size: Size
    fit: Literal["crop", "letterbox"] = "crop"
    crop: float = 1.0  # the share of each side of the resized image that the centre crop keeps
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)


class Source(Record):
    """The arguments that rebuild the unedited network."""

    name: str
    classes: int | None = None
    form: str | None = None
    pretrained: bool = False  # not needed to rebuild it, but it says what unnamed classes are


class Replace(Record):
    """A block takes the place of the convolution `layer`, and absorbs its BatchNorm and activation."""

    edit: Literal["replace"] = "replace"
    layer: str
    absorbed: tuple[str, ...]
    block: str
    arguments: dict[str, Any]


class Select(Record):
    """`layer` keeps these of its input and output channels, in this order. None keeps all."""

    edit: Literal["select"] = "select"
    layer: str
    inputs: tuple[int, ...] | None = None
    outputs: tuple[int, ...] | None = None


Edit = Annotated[Replace | Select, Field(discriminator="edit")]


class Card(Record):
    source: Source | None = None  # None for a module that create() did not make
    task: TaskName = "classify"
    class_names: tuple[str, ...] | None = None
    preprocess: Preprocess | None = None
    trained: Literal["none", "backbone", "all"] = "none"  # "backbone": all but the output layer
    methods: tuple[str, ...] = ()
    edits: tuple[Edit, ...] = ()

    @property
    def title(self) -> str:
        return "+".join([PurePath(self.source.name).name if self.source else "model", *self.methods])


def card_of(model: object) -> Card:
    return getattr(model, _ATTRIBUTE, Card())


def set_card(model: object, card: Card) -> None:
    setattr(model, _ATTRIBUTE, card)


def update_card(model: object, **changes: Any) -> None:
    set_card(model, card_of(model).model_copy(update=changes))


def preprocess_of(model: object) -> Preprocess:
    preprocess = card_of(model).preprocess
    if preprocess is None:
        raise UserError("This model has no input size on record. Make it with compress.create(), or swap it first.")
    return preprocess


def example_for(model: object, batch: int = 1) -> "Tensor":
    """Inputs of the model's size. They are always the same, and leave PyTorch's own random numbers alone."""
    import torch

    return torch.randn(batch, 3, *preprocess_of(model).size, generator=torch.Generator().manual_seed(0))


def parse_size(size: int | str | Size) -> Size:
    """224, "224", "256x320" (height first) or a pair."""
    text = "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size)
    match = re.fullmatch(r"(\d+)(?:[x×](\d+))?", text.strip().lower())
    if not match or not all(1 <= int(side) <= MAX_SIZE for side in match.groups(match[1])):
        raise UserError(f"'{text}' is not an input size. Write 224 or 256x320, with sides from 1 to {MAX_SIZE}.")
    return int(match[1]), int(match[2] or match[1])
