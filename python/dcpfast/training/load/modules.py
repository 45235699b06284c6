"""Matches a module in `state`, such as an average of the weights, with the saved one."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from dcpfast import _names
from dcpfast._compat import training as compat
from dcpfast._compat.modules import has_custom_loading, has_load_post_hooks
from dcpfast.training.adapters import low_bit
from dcpfast.training.state import schema, trees, user_state
from dcpfast.training.state.model.mapping import EXTRA_STATE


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
    ours = {*_unset_buffers(module), *(k for _, keys in _quantizers(module) for k in keys)}
    saved = {key: it for key, it in saved.items() if key not in ours}
    live = {key: it for key, it in live.items() if key not in ours}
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


def load_what_torch_would_refuse(module: nn.Module, saved: Any) -> Any:
    """Sets the buffers that are None and the 4-bit layers' quantizers. Returns what is left."""
    if not isinstance(saved, dict):
        return saved
    rest = copy.copy(saved)
    device = next((it.device for it in module.parameters()), None)
    for key, (table, name) in _unset_buffers(module).items():
        if isinstance(buffer := saved.get(key), torch.Tensor):
            table[name] = buffer.to(device)
    for quantizer, keys in _quantizers(module):
        if saved.keys() >= keys.keys():
            low_bit.restore_quantizer(quantizer, {own: rest.pop(key) for key, own in keys.items()})
    return rest


def _unset_buffers(root: nn.Module) -> dict[str, tuple[dict[str, Any], str]]:
    return {
        schema.joined(prefix, name): (compat.own_buffers(module), name)
        for prefix, module in root.named_modules()
        for name, buffer in compat.own_buffers(module).items()
        if buffer is None and name not in compat.unsaved_buffer_names(module)
    }


def _quantizers(root: nn.Module) -> list[tuple[Any, dict[str, str]]]:
    """Each has its keys in the root's state dict, and what they are called in its layer's."""
    found = ((prefix, low_bit.quantizer_of(it)) for prefix, it in root.named_modules())
    return [
        (it, {schema.joined(prefix, key): key for key in low_bit.quantizer_tensors(it)})
        for prefix, it in found
        if it is not None
    ]


def _shapes_differ(key: str, live: Any, saved: Any) -> bool:
    if not isinstance(live, torch.Tensor) or not isinstance(saved, torch.Tensor):
        return False
    is_fixed = not key.endswith(EXTRA_STATE) and not nn.parameter.is_lazy(live) and live.dim() > 0
    return is_fixed and live.shape != saved.shape
