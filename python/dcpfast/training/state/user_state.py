"""The entries of `state` and `per_rank`: Stateful objects, plain values, or containers of both."""

import copy
import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch

from dcpfast._compat.training import scaler_parts
from dcpfast._tensors import kinds
from dcpfast._tensors.deferred import deferred
from dcpfast._tensors.kinds import SCALARS as SCALARS
from dcpfast.errors import CheckpointError

_LEAVES = SCALARS | {*kinds.PLAIN_TYPES}


def is_stateful(entry: Any) -> bool:
    # As isinstance(entry, Stateful), which is too slow to ask at every step.
    return hasattr(entry, "state_dict") and hasattr(entry, "load_state_dict")


def _children(entry: Any) -> Iterator[tuple[Any, Any]]:
    """Those that are, or might hold, a Stateful."""
    is_container = isinstance(entry, dict | list | tuple)
    items = entry.items() if isinstance(entry, dict) else enumerate(entry if is_container else ())
    return ((key, inner) for key, inner in items if type(inner) not in _LEAVES)


def statefuls(entry: Any, path: tuple[Any, ...] = ()) -> list[tuple[tuple[Any, ...], Any]]:
    """The Stateful objects in an entry, with their paths."""
    if is_stateful(entry):
        return [(path, entry)]
    return [found for key, inner in _children(entry) for found in statefuls(inner, (*path, key))]


def state_of(entry: Any, may_defer: bool = False) -> Any:
    """If it `may_defer`, a GradScaler's numbers are `Deferred`."""
    if may_defer and (parts := scaler_parts(entry)) is not None:
        state, tensors = parts
        return state | {name: deferred([scalar], _number) for name, scalar in tensors.items()}
    if is_stateful(entry):
        return entry.state_dict()
    if not statefuls(entry):
        return entry
    if isinstance(entry, dict):
        return {key: state_of(inner, may_defer) for key, inner in entry.items()}
    return [state_of(inner, may_defer) for inner in entry]


def _number(tensors: list[torch.Tensor]) -> float:
    return tensors[0].item()


def at(saved: Any, path: tuple[Any, ...]) -> Any:
    return functools.reduce(operator.getitem, path, saved)


def lacks(saved: Any, path: tuple[Any, ...]) -> bool:
    try:
        at(saved, path)
    except (LookupError, TypeError):
        return True
    return False


def copied(value: Any, what: str, of_tensor: kinds.Replace = kinds.copy_of) -> Any:
    """A deep copy that also takes tensors with a history, and only the viewed part of a view."""
    kind = type(value)
    if kind in SCALARS:
        return value
    if kind is dict:
        return {key: copied(inner, what, of_tensor) for key, inner in value.items()}
    if kind is list or kind is tuple:
        is_flat = SCALARS.issuperset(map(type, value))
        return kind(value if is_flat else [copied(inner, what, of_tensor) for inner in value])
    if isinstance(value, torch.Tensor):
        return of_tensor(value)
    try:
        return copy.deepcopy(value)
    except Exception as error:
        raise CheckpointError(f"{what} cannot be saved: {error}") from error
