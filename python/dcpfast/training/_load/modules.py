"""Matches a module in `state`, such as an average of the weights, with the saved one."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from dcpfast import _names
from dcpfast._compat.modules import has_custom_loading, has_load_post_hooks
from dcpfast.training._state import trees, user_state
from dcpfast.training._state.model import EXTRA_STATE


class NamesOfModules:
    """Translates the keys of the modules in one entry across wrappers.

    Attributes:
        template: The entry's live state, under the saved keys.
    """

    def __init__(self, entry: Any, live: Any, layout: trees.Layout) -> None:
        self._renames: dict[tuple[Any, ...], dict[str, str]] = {}
        for path, stateful in user_state.statefuls(entry):
            own = user_state.at(live, path)
            if isinstance(stateful, nn.Module) and isinstance(own, Mapping):
                wanted = dict.fromkeys(key for key in own if isinstance(key, str))
                if renames := _names.renames(wanted, _keys_at(layout, path)):
                    self._renames[path] = renames
        self.template = live
        for path, renames in self._renames.items():
            self.template = _renamed(self.template, path, renames)

    def respelled(self, saved: Any) -> Any:
        """Returns the saved state under the live keys."""
        for path, renames in self._renames.items():
            saved = _renamed(saved, path, {theirs: own for own, theirs in renames.items()})
        return saved


def _keys_at(layout: trees.Layout, path: tuple[Any, ...]) -> dict[str, None]:
    parts: dict[Any, trees.Layout] = {}
    if layout[0] in ("dict", "list", "tuple"):
        parts = dict(layout[2] if layout[0] == "dict" else enumerate(layout[1]))
    if not path:
        return dict.fromkeys(key for key in parts if isinstance(key, str))
    return _keys_at(parts[path[0]], path[1:]) if path[0] in parts else {}


def _renamed(tree: Any, path: tuple[Any, ...], renames: dict[str, str]) -> Any:
    # A copy keeps a state dict's versions.
    twin: Any = list(tree) if isinstance(tree, tuple) else copy.copy(tree)
    if path:
        twin[path[0]] = _renamed(tree[path[0]], path[1:], renames)
    else:
        twin.clear()
        twin.update({renames.get(key, key): value for key, value in tree.items()})
    return twin


def module_misfit(module: nn.Module, live: Any, saved: Any) -> str | None:
    """Says why `load_state_dict` would refuse the saved state, where that is certain."""
    is_stock = type(module).load_state_dict is nn.Module.load_state_dict
    if (
        not is_stock
        or any(map(has_load_post_hooks, module.modules()))
        or not isinstance(saved, Mapping)
    ):
        return None
    custom = tuple(
        f"{name}." if name else "" for name, it in module.named_modules() if has_custom_loading(it)
    )
    problems = {
        "no": [key for key in live if key not in saved],
        "an unexpected": [key for key in saved if key not in live],
        "another shape of": [key for key in live if _shapes_differ(key, live[key], saved.get(key))],
    }
    certain = {
        what: [k for k in keys if not str(k).startswith(custom)] for what, keys in problems.items()
    }
    found = [f"{what} {_names.listed(keys, 3)}" for what, keys in certain.items() if keys]
    return f"saved with {'; '.join(found)}" if found else None


def _shapes_differ(key: str, live: Any, saved: Any) -> bool:
    if not isinstance(live, torch.Tensor) or not isinstance(saved, torch.Tensor):
        return False
    is_fixed = not key.endswith(EXTRA_STATE) and not nn.parameter.is_lazy(live) and live.dim() > 0
    return is_fixed and live.shape != saved.shape
