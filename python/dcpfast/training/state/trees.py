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

from dcpfast._tensors import arrays, kinds

Path = tuple[str | int, ...]
Layout = tuple[Any, ...]
Describe = Callable[[torch.Tensor], tuple[torch.Tensor, Layout]]
"""From a tensor to the one to be saved, and its layout."""

VALUE: Layout = ("value",)
TENSOR: Layout = ("tensor", None)


class Tree(NamedTuple):
    leaves: dict[Path, Any]
    layout: Layout


def key_of(path: Path) -> str:
    return ".".join(map(str, path))


def tensor_layout(
    tensor: torch.Tensor, note: str | None, usual: torch.Tensor | None = None
) -> Layout:
    """It has the tensor's order, unless a load would choose that: `usual`'s, or row-major."""
    if tensor.layout is torch.strided and not tensor.is_nested:
        if tensor.is_contiguous() and (usual is None or usual.is_contiguous()):
            return TENSOR if note is None else ("tensor", note)
        order = arrays.memory_order(tensor)
        if usual is None or order != arrays.memory_order(usual):
            return "tensor", note, tuple(order)
    return "tensor", note


def as_it_is(tensor: torch.Tensor) -> tuple[torch.Tensor, Layout]:
    if type(tensor) not in kinds.PLAIN_TYPES and kinds.is_distributed(tensor):
        return tensor, ("tensor", "distributed")
    return tensor, tensor_layout(tensor, None if tensor.is_cpu else "accelerator")


def single(value: Any) -> Tree:
    """A tensor or a value that is saved whole, with no layout."""
    return Tree({(): value}, VALUE)


def split(value: Any, describe: Describe = as_it_is) -> Tree:
    leaves: dict[Path, Any] = {}
    return Tree(leaves, _split(value, (), describe, leaves))


def leaves_of(value: Any) -> list[Any]:
    """Returns all that is no container, at any depth."""
    if not isinstance(value, Mapping | list | tuple | collections.deque):
        return [value]
    inner = value.values() if isinstance(value, Mapping) else value
    if kinds.are_scalars(inner):
        return [*inner]
    return [leaf for part in inner for leaf in leaves_of(part)]


def _split(value: Any, path: Path, describe: Describe, leaves: dict[Path, Any]) -> Layout:
    if isinstance(value, torch.Tensor):
        leaves[path], layout = describe(value)
        return layout
    if type(value) in kinds.SCALARS:
        leaves[path] = value
        return VALUE
    if isinstance(value, dict | Mapping) and _has_distinct_names(value):
        items = [(k, _split(v, (*path, str(k)), describe, leaves)) for k, v in value.items()]
        return "dict", kind_of(value), items
    if _is_opened(value, describe):
        parts = [_split(inner, (*path, n), describe, leaves) for n, inner in enumerate(value)]
        return "list" if isinstance(value, list) else "tuple", parts
    leaves[path] = value
    return VALUE


def _has_distinct_names(mapping: Mapping[Any, Any]) -> bool:
    """Whether its keys can be spelled in flat keys. If not, it is saved in one piece."""
    if {str}.issuperset(map(type, mapping)) and "." not in "".join(mapping):
        return True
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
    if not isinstance(value, list | tuple) or kinds.are_scalars(value):
        return False
    if isinstance(value, list):
        return any(
            isinstance(inner, torch.Tensor | Mapping) or _is_opened(inner, describe)
            for inner in value
        )
    tensors = (leaf for leaf in leaves_of(value) if isinstance(leaf, torch.Tensor))
    return any(kinds.is_distributed(describe(tensor)[0]) for tensor in tensors)


def kind_of(mapping: Mapping[Any, Any]) -> str:
    if type(mapping) is collections.defaultdict:
        return f"defaultdict:{getattr(mapping.default_factory, '__name__', '')}"
    return type(mapping).__name__


def keys_in(layout: Layout) -> Any:
    """Returns its containers as plain dicts and lists, with None for each leaf."""
    match layout:
        case ("dict", _, items):
            return {key: keys_in(part) for key, part in items}
        case ("list" | "tuple", parts):
            return [*map(keys_in, parts)]
    return None


def is_evident(layout: Layout) -> bool:
    """Whether the flat keys alone give this layout back, but for the order."""
    match layout:
        case ("dict", kind, items):
            plain = kind == "dict" and bool(items)
            return plain and all(type(key) is str and is_evident(part) for key, part in items)
        case ("list", parts):
            return all(map(is_evident, parts))
    return layout in (VALUE, TENSOR)
