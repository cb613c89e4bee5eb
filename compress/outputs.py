"""A model's outputs: one tensor, or tuples, lists, dicts and dataclasses of them, nested to any depth.

The tensors or arrays are its leaves, in the order written. Other values, such as None, stay as they are.
The arguments of a call nest in the same way, and `kind` names the class of their leaves.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import UnionType
from typing import Any

Keys = tuple[object, ...]  # the way from the outermost container to a leaf
Kind = type | UnionType | None


def _is_leaf(value: object, kind: Kind) -> bool:
    return isinstance(value, kind) if kind else hasattr(value, "shape") and hasattr(value, "dtype")


def _children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, tuple | list):
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return []


def _walk(outputs: Any, kind: Kind = None, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    if _is_leaf(outputs, kind):
        yield keys, outputs
    else:
        for key, child in _children(outputs):
            yield from _walk(child, kind, (*keys, key))


def leaves(outputs: Any, kind: Kind = None) -> list[Any]:
    return [leaf for _, leaf in _walk(outputs, kind)]


def map_leaves(function: Callable[[Any], Any], outputs: Any, kind: Kind = None) -> Any:
    """The same containers, holding `function` of each leaf."""
    if _is_leaf(outputs, kind):
        return function(outputs)
    children = {key: map_leaves(function, child, kind) for key, child in _children(outputs)}
    if not children:
        return outputs
    if hasattr(outputs, "_fields"):  # a named tuple
        return type(outputs)(*children.values())
    if isinstance(outputs, tuple | list):
        return type(outputs)(children.values())
    if isinstance(outputs, Mapping) and not isinstance(outputs, dict):
        return children
    mapped = copy.copy(outputs)
    for key, child in children.items():
        if isinstance(mapped, dict):
            mapped[key] = child
        else:
            object.__setattr__(mapped, key, child)  # a dataclass may be frozen
    return mapped


def rebuild(like: Any, values: Iterable[Any]) -> Any:
    """The containers of `like`, with `values` in the places of its leaves."""
    remaining = iter(values)
    return map_leaves(lambda _: next(remaining), like)


def names(outputs: Any) -> list[str]:
    """A distinct identifier for each leaf: `outputs` if alone, `outputs_0` in a tuple, and its key in a dict."""
    paths = [keys if keys and isinstance(keys[0], str) else ("outputs", *keys) for keys, _ in _walk(outputs)]
    found = ["_".join(map(str, path)) for path in paths]
    plain = all(name.isascii() and name.isidentifier() and name != "images" for name in found)  # the input's name
    return found if plain and len(set(found)) == len(found) else [f"outputs_{place}" for place in range(len(found))]
