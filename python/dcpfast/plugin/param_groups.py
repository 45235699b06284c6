"""What the saved `param_groups` of an optimizer say, seen through a checkpoint's flat keys."""

import collections
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from dcpfast import _names

# torch has added these to optimizers that it already had. A switch that an optimizer has always
# had, such as `amsgrad` or `nesterov`, is missing only if another class was saved.
_LATER_SWITCHES = frozenset(
    {"capturable", "decoupled_weight_decay", "differentiable", "foreach", "fused", "maximize"}
)
# A group can have these whatever its optimizer: from a scheduler, or from named parameters.
_OF_ANY_CLASS = frozenset(
    {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr", "param_names"}
)


def unsaved_switches(optimizer: str, live: Mapping[str, Any], saved: Iterable[str]) -> list[str]:
    """The keys of the switches that were not saved because the torch that saved was older.

    A saved group with a setting that the live one lacks is of another class, and gets none.
    """
    saved_groups, found = _groups(optimizer, saved), []
    for group, keys in _groups(optimizer, live).items():
        settings = saved_groups.get(group)
        if settings and settings.keys() - _OF_ANY_CLASS <= keys.keys():
            absent = (keys[name] for name in keys if name in _LATER_SWITCHES - settings.keys())
            found += [key for key in absent if isinstance(live[key], bool | None)]
    return found


def saved_members(optimizer: str, saved: Iterable[str], value_of: Callable[[str], Any]) -> set[str]:
    """The parameters that the saved groups name, without their wrappers."""
    names: list[object] = []
    keys = list(saved)
    for group, settings in _groups(optimizer, keys).items():
        # A flattened optimizer has a group for each parameter, under its name.
        names += _listed(value_of(settings["params"])) if "params" in settings else [group]
    # torch 2.3 saved all the groups as one value.
    if (whole := f"{optimizer}param_groups") in keys:
        for settings in _listed(value_of(whole)):
            names += _listed(settings.get("params") if isinstance(settings, dict) else None)
    return {_names.bare(str(name)) for name in names}


def _groups(optimizer: str, keys: Iterable[str]) -> dict[str, dict[str, str]]:
    """The keys by group, and then by setting."""
    prefix = _names.bare(f"{optimizer}param_groups.")
    groups: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for key in keys:
        if "param_groups." in key and (bare := _names.bare(key)).startswith(prefix):
            group, _, setting = bare.removeprefix(prefix).rpartition(".")
            groups[group][setting] = key
    return groups


def _listed(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else []
