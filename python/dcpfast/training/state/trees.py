"""Nested state, to and from DCP's flat keys.

The keys are those that torch would choose. They lose the types of containers and of dict keys, the
order, and empty dicts, so a *layout* keeps those. It is made of tuples, lists and plain values:

    ("value",)                  one non-tensor record
    ("tensor", note)            `note` says how to allocate it, if that cannot be guessed
    ("tensor", note, order)     the same, with its dimensions in memory order, outermost first
    ("list", [layout, ...])     and the same for "tuple"
    ("dict", kind, [(key, layout), ...])
"""

import collections
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from dcpfast._tensors import kinds

Path = tuple[str | int, ...]
Layout = tuple[Any, ...]
Describe = Callable[[torch.Tensor], tuple[torch.Tensor, str | None]]
"""From a tensor to the one to be saved, and its note."""

VALUE: Layout = ("value",)


class Tree(NamedTuple):
    leaves: dict[Path, Any]
    layout: Layout


def key_of(path: Path) -> str:
    return ".".join(map(str, path))


def as_it_is(tensor: torch.Tensor) -> tuple[torch.Tensor, str | None]:
    if kinds.is_distributed(tensor):
        return tensor, "distributed"
    return tensor, None if tensor.is_cpu else "accelerator"


def split(value: Any, describe: Describe = as_it_is) -> Tree:
    leaves: dict[Path, Any] = {}
    return Tree(leaves, _split(value, (), describe, leaves))


def _split(value: Any, path: Path, describe: Describe, leaves: dict[Path, Any]) -> Layout:
    if isinstance(value, torch.Tensor):
        leaves[path], note = describe(value)
        return "tensor", note
    if isinstance(value, Mapping) and _has_distinct_names(value):
        items = [(k, _split(v, (*path, str(k)), describe, leaves)) for k, v in value.items()]
        return "dict", kind_of(value), items
    if _is_opened(value, describe):
        parts = [_split(inner, (*path, n), describe, leaves) for n, inner in enumerate(value)]
        return "list" if isinstance(value, list) else "tuple", parts
    leaves[path] = value
    return VALUE


def _has_distinct_names(mapping: Mapping[Any, Any]) -> bool:
    """Whether its keys can be spelled in flat keys. If not, it is saved in one piece."""
    if not all(isinstance(key, str | int | float | None) for key in mapping):
        return False
    names = set(map(str, mapping))
    if all(isinstance(inner, torch.Tensor) for inner in mapping.values()):
        # Nothing is spelled below a tensor, so "weight" and "weight.absmax" can both be keys.
        return len(names) == len(mapping)
    dotted = (name.split(".") for name in names if "." in name)
    parents = (".".join(parts[:end]) for parts in dotted for end in range(1, len(parts)))
    return len(names) == len(mapping) and names.isdisjoint(parents)


def _is_opened(value: Any, describe: Describe) -> bool:
    """Torch opens a list that has a tensor or a dict. A tuple is opened only if it has to be."""
    if isinstance(value, list):
        return any(
            isinstance(inner, torch.Tensor | Mapping) or _is_opened(inner, describe)
            for inner in value
        )
    return isinstance(value, tuple) and _has_shards(value, describe)


def _has_shards(value: Any, describe: Describe) -> bool:
    if isinstance(value, torch.Tensor):
        return kinds.is_distributed(describe(value)[0])
    parts = value.values() if isinstance(value, Mapping) else value
    return isinstance(value, Mapping | list | tuple) and any(
        _has_shards(p, describe) for p in parts
    )


def kind_of(mapping: Mapping[Any, Any]) -> str:
    if type(mapping) is collections.defaultdict:
        return f"defaultdict:{getattr(mapping.default_factory, '__name__', '')}"
    return type(mapping).__name__


def is_evident(layout: Layout) -> bool:
    """Whether the flat keys alone give this layout back, but for the order."""
    match layout:
        case ("dict", kind, items):
            plain = kind == "dict" and bool(items)
            return plain and all(type(key) is str and is_evident(part) for key, part in items)
        case ("list", parts):
            return all(map(is_evident, parts))
    return layout in (VALUE, ("tensor", None))
