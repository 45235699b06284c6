"""Nested state, to and from DCP's flat keys.

The keys are those that torch would choose. They lose the types of containers and of dict keys, the
order, and empty dicts, so a *layout* keeps those. It is made of tuples, lists and plain values:

    ("value",)                  one non-tensor record
    ("tensor", note)            `note` says how to allocate it, if that cannot be guessed
    ("list", [layout, ...])     and the same for "tuple"
    ("dict", kind, [(key, layout), ...])
"""

import collections
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import torch

from dcpfast._io.unpickling.stdlib import FACTORIES
from dcpfast._tensors import kinds

Path = tuple[str | int, ...]
Layout = tuple[Any, ...]
Describe = Callable[[torch.Tensor], tuple[torch.Tensor, str | None]]
"""From a tensor to the one to be saved, and its note."""

VALUE: Layout = ("value",)
_DICTS: dict[str, Callable[[], Any]] = {
    "OrderedDict": collections.OrderedDict,
    "Counter": collections.Counter,
    "ChainMap": collections.ChainMap,
    "UserDict": collections.UserDict,
}
_FACTORIES = {kind.__name__: kind for kind in FACTORIES}


class Tree(NamedTuple):
    leaves: dict[Path, Any]
    layout: Layout


class DictKey(int):
    """In a path, an integer that is a key of a dict, and no index of a list."""

    __str__ = int.__repr__


class Leaves(Protocol):
    def value(self, key: str) -> Any: ...

    def tensor(self, key: str, note: str | None, live: Any) -> torch.Tensor: ...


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
        return "dict", _kind(value), items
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


def _kind(mapping: Mapping[Any, Any]) -> str:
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


def keys_in(layout: Layout, key: str) -> Iterator[str]:
    """Yields the flat keys of the leaves of what was saved under `key`."""
    if layout[0] in ("value", "tensor"):
        yield key
        return
    for name, part in layout[2] if layout[0] == "dict" else enumerate(layout[1]):
        yield from keys_in(part, f"{key}.{name}")


def infer(leaves: Iterable[tuple[Path, Layout]], live: Any) -> Layout:
    """The layout of what was saved with none. `live` tells what the flat keys do not."""
    children = collections.defaultdict(list)
    for path, leaf in leaves:
        if not path:
            return leaf
        children[path[0]].append((path[1:], leaf))
    if children and all(type(name) is int for name in children):
        places = range(max(map(int, children)) + 1)
        return "list", [infer(children[n], child(live, n)) for n in places]
    template = live if isinstance(live, Mapping) else {}
    spelled = {str(key): key for key in template}
    numbered = bool(template) and all(type(key) is int for key in template)
    items = []
    for name, inner in children.items():
        is_number = type(name) is DictKey or (numbered and str(name).removeprefix("-").isdecimal())
        key = int(name) if is_number else spelled.get(str(name), name)
        items.append((key, infer(inner, template.get(key))))
    # Torch saves nothing of an empty dict.
    for name, key in spelled.items():
        if name not in children and isinstance(template[key], Mapping):
            items.append((key, ("dict", _kind(template[key]), [])))
    return "dict", _kind(template), items


def join(layout: Layout, key: str, leaves: Leaves, live: Any = None) -> Any:
    """What was saved under `key`. `live` is what is there now."""
    match layout:
        case ("value",):
            return leaves.value(key)
        case ("tensor", note):
            return leaves.tensor(key, note, live)
        case ("list" | "tuple" as kind, parts):
            items = [join(p, f"{key}.{n}", leaves, child(live, n)) for n, p in enumerate(parts)]
            if kind == "list":
                return items
            return live._make(items) if hasattr(live, "_make") else tuple(items)
        case ("dict", kind, parts):
            mapping = _empty(kind, live)
            for name, part in parts:
                mapping[name] = join(part, f"{key}.{name}", leaves, child(live, name))
            return mapping
    raise ValueError(f"{key!r} has a layout that this release does not know: {layout!r}")


def child(container: Any, key: Any) -> Any:
    if isinstance(container, Mapping):
        return container.get(key)
    is_there = isinstance(container, list | tuple) and type(key) is int and key < len(container)
    return container[key] if is_there else None


def _empty(kind: str, live: Any) -> Any:
    # A copy keeps a class that cannot be named in a checkpoint, and a state dict's versions.
    if isinstance(live, dict) and type(live) is not dict and _kind(live) == kind:
        mapping = copy.copy(live)
        mapping.clear()
        return mapping
    if kind.startswith("defaultdict:"):
        return collections.defaultdict(_FACTORIES.get(kind.partition(":")[2]))
    return _DICTS.get(kind, dict)()
