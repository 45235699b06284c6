"""Rebuilds nested state from flat keys, by the layouts that `state/trees.py` describes."""

import collections
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol

import torch

from dcpfast._pickles.stdlib import FACTORIES
from dcpfast.training.state.trees import Layout, Path, kind_of

_DICTS: dict[str, Callable[[], Any]] = {
    "OrderedDict": collections.OrderedDict,
    "Counter": collections.Counter,
    "ChainMap": collections.ChainMap,
    "UserDict": collections.UserDict,
}
_FACTORIES = {kind.__name__: kind for kind in FACTORIES}


class DictKey(int):
    """In a path, an integer that is a key of a dict, and no index of a list."""

    __str__ = int.__repr__


class Leaves(Protocol):
    def value(self, key: str) -> Any: ...

    def tensor(self, key: str, layout: Layout, live: Any) -> torch.Tensor: ...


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
            items.append((key, ("dict", kind_of(template[key]), [])))
    return "dict", kind_of(template), items


def join(layout: Layout, key: str, leaves: Leaves, live: Any = None) -> Any:
    """What was saved under `key`. `live` is what is there now."""
    kind = layout[0]
    if kind == "tensor":
        return leaves.tensor(key, layout, live)
    if kind == "value":
        return leaves.value(key)
    if kind == "dict":
        mapping, own = _empty(layout[1], live), live if isinstance(live, Mapping) else {}
        for name, part in layout[2]:
            mapping[name] = join(part, f"{key}.{name}", leaves, own.get(name))
        return mapping
    if kind in ("list", "tuple"):
        parts = enumerate(layout[1])
        items = [join(part, f"{key}.{n}", leaves, child(live, n)) for n, part in parts]
        if kind == "list":
            return items
        return live._make(items) if hasattr(live, "_make") else tuple(items)
    raise ValueError(f"{key!r} has a layout that this release does not know: {layout!r}")


def cut_out(layout: Layout, path: Path) -> tuple[Layout, dict[Any, Layout]] | None:
    """Returns the layout with the dict at `path` emptied, and that dict's own, if there is one."""
    kind = layout[0]
    if not path:
        return (("dict", "dict", []), dict(layout[2])) if kind == "dict" else None
    if kind not in ("dict", "list", "tuple"):
        return None
    parts = dict(layout[2] if kind == "dict" else enumerate(layout[1]))
    if path[0] not in parts or (found := cut_out(parts[path[0]], path[1:])) is None:
        return None
    parts[path[0]], inner = found
    return (*layout[:-1], [*(parts.items() if kind == "dict" else parts.values())]), inner


def child(container: Any, key: Any) -> Any:
    if isinstance(container, Mapping):
        return container.get(key)
    is_there = isinstance(container, list | tuple) and type(key) is int and key < len(container)
    return container[key] if is_there else None


def _empty(kind: str, live: Any) -> Any:
    # A copy keeps a class that cannot be named in a checkpoint, and a state dict's versions.
    if isinstance(live, dict) and type(live) is not dict and kind_of(live) == kind:
        mapping = copy.copy(live)
        mapping.clear()
        return mapping
    if kind.startswith("defaultdict:"):
        return collections.defaultdict(_FACTORIES.get(kind.partition(":")[2]))
    return _DICTS.get(kind, dict)()
