"""The rules for those of torch's own functions that trust their arguments too far."""

import argparse
import enum
import types
from collections.abc import Callable
from typing import Any

import torch

from dcpfast._compat import serialization
from dcpfast._pickles import classes
from dcpfast._pickles.calls import Call, Invalid, Make, are_attributes, as_asked

_NEVER_ARGUMENTS = (range, enum.Enum, argparse.Namespace, types.SimpleNamespace)


def any_other(call: Call) -> Make | None:
    """torch calls methods on its arguments and iterates over them, whatever their type."""
    is_odd = any(
        isinstance(arg, _NEVER_ARGUMENTS) or classes.is_named_tuple(type(arg)) for arg in call.args
    )
    return None if is_odd or call.state is not None else as_asked(call)


def sparse(call: Call) -> Make | None:
    layout, parts = call.args
    return (lambda: _checked_sparse(layout, parts)) if type(layout) is torch.layout else None


def _checked_sparse(layout: torch.layout, parts: tuple[Any, ...]) -> torch.Tensor:
    """Kernels trust the indices, and not every release of torch checks them as it loads."""
    # The indices are copied, or the rest of the pickle could write to them after the check.
    count = 1 if layout is torch.sparse_coo else 2
    indices = [torch.clone(part) for part in parts[:count]]
    values, size, *rest = parts[count:]
    try:
        if layout is torch.sparse_coo:
            is_coalesced = rest[0] if rest else None
            return torch.sparse_coo_tensor(
                indices[0], values, size, check_invariants=True, is_coalesced=is_coalesced
            )
        return torch.sparse_compressed_tensor(
            indices[0], indices[1], values, size, layout=layout, check_invariants=True
        )
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise Invalid(f"a sparse tensor that is not valid ({error})") from error


def parameter_with_state(call: Call) -> Make | None:
    data, _, _, state = call.args
    return as_asked(call) if isinstance(data, torch.Tensor) and _is_tensor_state(state) else None


def subclass(call: Call, maker: Callable[[Call], Make]) -> Make | None:
    """torch's function calls any function, and sets attributes on whatever that returns."""
    rebuild, kind, args, state = call.args
    if not issubclass(kind, torch.Tensor) or type(args) is not tuple:
        return None
    if kind.__setstate__ is torch.Tensor.__setstate__ and not _is_tensor_state(state):
        return None
    make = maker(Call(rebuild, args))

    def tensor() -> torch.Tensor:
        if not isinstance(made := make(), torch.Tensor):
            raise Invalid(f"a {kind.__name__} that is not made of a tensor")
        return made

    return lambda: serialization.rebuild_subclass(tensor, kind, (), state)


def _is_tensor_state(state: object) -> bool:
    """Its dict, or a pair of that and its slots."""
    parts = state if type(state) is tuple else (state,)
    return all(part is None or are_attributes(part) for part in parts)
