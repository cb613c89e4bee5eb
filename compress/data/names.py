"""The names of classes and splits, however they were typed."""

import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path, PurePath

from compress.errors import UserError

SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u2060\ufeff]")  # not the joiners, which are part of spelling
_UNDECODED = re.compile("[\ud800-\udfff]")  # how Python holds the bytes of a file name that is not UTF-8


def canonical(name: str) -> str:
    """macOS stores the accents of file names decomposed, and other systems composed."""
    return unicodedata.normalize("NFC", name)


def tidy(name: str) -> str:
    """One spelling for class names that look the same. A byte that is not UTF-8 is written as in `caf\\xe9`."""
    name = _UNDECODED.sub(lambda byte: f"\\x{ord(byte[0]) & 0xFF:02x}", _INVISIBLE.sub("", name))
    return "".join(" " if unicodedata.category(letter) == "Zs" else letter for letter in canonical(name)).strip()


def class_name(text: str, origin: Path | str) -> str:
    if not (name := tidy(text)):
        raise UserError(f"{origin}: a class has an empty name. Give it one.")
    return name


def in_order(names: Iterable[str]) -> list[str]:
    """Each name once: in numeric order if all are integers, and otherwise by code point."""
    distinct = sorted(set(names))
    numbered = all(re.fullmatch("-?[0-9]{1,20}", name) for name in distinct)
    return sorted(distinct, key=int) if numbered else distinct


def split_named_in(text: str | PurePath) -> str | None:
    """The split that a word of `text` names, as in instances_val2017 or obj_train_data."""
    words = re.findall("[a-z]+", str(text).lower())
    return next((SPLIT_ALIASES[word] for word in words if word in SPLIT_ALIASES), None)
