"""Takes any value apart into the arrays to copy, and builds it again around their copies."""

import collections
import contextlib
import copy
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import torch

from dcpfast import _compat
from dcpfast._tensors import arrays, kinds

Wait = Callable[[], None]
Build = Callable[[list[torch.Tensor], Wait], Any]
"""It is given the twins of all the arrays, and seldom has to wait for their values."""


def outline(value: Any, key: str, found: list[torch.Tensor]) -> Build:
    """Adds the value's arrays to `found`, and copies everything else in it at once."""
    if isinstance(value, torch.Tensor):
        return _of_tensor(value, key, found)
    if isinstance(value, Mapping) and (_holds_tensors(value) or type(value) is MappingProxyType):
        # DCP flattens any mapping, so only those that are pickled whole need their type.
        kind = type(value) if type(value) is collections.OrderedDict else dict
        items = [(name, outline(inner, f"{key}.{name}", found)) for name, inner in value.items()]
        return lambda *given: kind((name, build(*given)) for name, build in items)
    if (sequence := type(value)) in (list, tuple) and kinds.are_scalars(value):
        scalars = sequence(value)
        return lambda *_: scalars
    if sequence in (list, tuple):
        builds = [outline(inner, f"{key}.{n}", found) for n, inner in enumerate(value)]
        return lambda *given: sequence(build(*given) for build in builds)
    copied = copy.deepcopy(value)
    return lambda *_: copied


def _of_tensor(tensor: torch.Tensor, key: str, found: list[torch.Tensor]) -> Build:
    if kinds.is_distributed(tensor):
        parts = [_of_tensor(local, key, found) for local in _compat.local_tensors(tensor)]
        return lambda *given: _compat.with_local_tensors(
            tensor, _in_turn([part(*given) for part in parts])
        )
    if kinds.is_wrapper(tensor):
        build = _of_wrapper(tensor, key, found)
    else:
        build = _of_leaf(kinds.unwrapped(tensor), key, found)
    # Attributes can say where a shard belongs.
    kept = {name: one for name, one in vars(tensor).items() if not isinstance(one, torch.Tensor)}
    return (lambda *given: _with_attributes(build(*given), kept)) if kept else build


def _of_wrapper(wrapper: torch.Tensor, key: str, found: list[torch.Tensor]) -> Build:
    parts = []

    def note(leaf: torch.Tensor) -> torch.Tensor:
        parts.append(_of_leaf(leaf, key, found))
        return leaf

    def build(twins: list[torch.Tensor], wait: Wait) -> torch.Tensor:
        inner = [part(twins, wait) for part in parts]
        given = {address for leaf in inner for address in kinds.addresses(leaf)}
        with contextlib.suppress(Exception):
            twin = kinds.with_leaves(wrapper, _in_turn(inner))
            if given.issuperset(kinds.addresses(twin)):
                return twin
        # The class reads or copies its tensors when it is built, so they must have landed.
        wait()
        return kinds.with_leaves(wrapper, _in_turn(inner))

    kinds.with_leaves(wrapper, note)
    return build


def _of_leaf(leaf: torch.Tensor, key: str, found: list[torch.Tensor]) -> Build:
    if not kinds.is_array(leaf):
        copied = kinds.copy_of(leaf) if leaf.is_cpu else leaf.detach().cpu()
        return lambda *_: copied
    arrays.checked_storage(leaf, key)
    number = len(found)
    found.append(leaf)
    return lambda twins, _: twins[number]


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        inner = value.values() if isinstance(value, Mapping) else value
        return not kinds.are_scalars(inner) and any(map(_holds_tensors, inner))
    return isinstance(value, torch.Tensor)


def _in_turn(tensors: list[torch.Tensor]) -> kinds.Replace:
    remaining = iter(tensors)
    return lambda _: next(remaining)


def _with_attributes(twin: torch.Tensor, attributes: dict[str, Any]) -> torch.Tensor:
    """Those that the copy has made are its own."""
    vars(twin).update(attributes | vars(twin))
    return twin
