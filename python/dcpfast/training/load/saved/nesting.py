"""Works out how flat keys were nested, where no layout of them was recorded."""

from collections.abc import Iterable, Mapping
from typing import Any

from dcpfast import _native
from dcpfast.training.load import layouts
from dcpfast.training.state import trees
from dcpfast.training.state.trees import Layout


class Nesting:
    def __init__(self, attributes: Mapping[str, Any], dicts: Mapping[str, _native.Dict]) -> None:
        """`attributes` are those of torch's `Metadata`. Only a `torch.save` file lists `dicts`."""
        paths = attributes.get("planner_data")
        self._paths: Mapping[str, trees.Path] = paths if isinstance(paths, Mapping) else {}
        self._order = {key: n for n, key in enumerate(self._paths)}
        self._numbered, self._dicts = set(attributes.get("integer_keys", ())), dicts

    def layout(self, key: str, leaves: Iterable[tuple[str, Layout]], live: Any) -> Layout:
        """`live` tells what the keys do not, unless the checkpoint has the dict itself."""
        in_order = sorted(leaves, key=lambda leaf: self._order.get(leaf[0], 0))
        paths = ((self._path_below(key, leaf), kind) for leaf, kind in in_order)
        layout = layouts.infer(paths, None if key in self._dicts else live)
        return self._with_kinds(key, layout) if self._dicts else layout

    def _path_below(self, key: str, leaf: str) -> trees.Path:
        if leaf == key:
            return ()
        path, length = self._paths.get(leaf, ()), -1
        for depth, part in enumerate(path, 1):
            length += len(str(part)) + 1
            if length == len(key) and trees.key_of(path) == leaf:
                return self._with_numbers(key, path[depth:])
        # It was flattened before DCP saw it.
        return tuple(leaf[len(key) + 1 :].split("."))

    def _with_numbers(self, key: str, path: trees.Path) -> trees.Path:
        if not self._numbered:
            return tuple(path)
        places = (trees.key_of((key, *path[:end])) for end in range(1, len(path) + 1))
        parts = zip(path, places, strict=True)
        return tuple(layouts.DictKey(part) if at in self._numbered else part for part, at in parts)

    def _with_kinds(self, key: str, layout: Layout) -> Layout:
        match layout:
            case ("list", parts):
                return "list", [
                    self._with_kinds(f"{key}.{n}", inner) for n, inner in enumerate(parts)
                ]
            case ("dict", kind, items):
                items = [(name, self._with_kinds(f"{key}.{name}", inner)) for name, inner in items]
                return "dict", self._dicts[key].kind if key in self._dicts else kind, items
        return layout
