"""Finds buffers that no checkpoint holds, and that nobody has filled."""

import math
from collections.abc import Iterable

import torch

from dcpfast import _compat, _names
from dcpfast.training._load.context import LoadContext
from dcpfast.training._state.description import Description, values_sampled

# Another device, or a narrower dtype, computes a table a little differently.
_TOLERANCE = 0.02
# Memory that has been used before is full of addresses.
_LEAST_ADDRESS = 1 << 40


def warn_of_unfilled(
    context: LoadContext,
    description: Description,
    buffers: dict[str, torch.Tensor],
    parameters: Iterable[torch.Tensor],
) -> None:
    """Call it before the load. With no saved sample, it finds only what looks like raw memory."""
    # An initializer writes in place, which `to_empty` does not.
    is_uninitialized = bool(buffers) and not any(map(_compat.version_of, parameters))
    unfilled = []
    for name, buffer in buffers.items():
        shape, saved = description.unsaved_buffers.get(name, (None, []))
        if buffer.is_meta:
            is_unfilled = True
        elif shape == list(buffer.shape):
            pairs = zip(values_sampled(buffer), saved, strict=False)
            is_unfilled = not all(_are_close(*pair) for pair in pairs)
        else:
            is_unfilled = _looks_raw(buffer, may_be_blank=not (is_uninitialized or any(saved)))
        unfilled += [name] if is_unfilled else []
    if unfilled:
        context.warn(
            f"the buffers {_names.listed(unfilled)} are not persistent, so no checkpoint has "
            "them, and they do not hold what the saved run's did. If the model was built on the "
            "meta device, compute them again after to_empty. If training changes them, make them "
            "persistent"
        )


def looks_unfilled(weight: torch.Tensor) -> bool:
    """Whether it looks like raw memory that is not all zeros."""
    return weight.is_floating_point() and _looks_raw(weight, may_be_blank=True)


def _are_close(first: float, second: float) -> bool:
    are_nan = math.isnan(first) and math.isnan(second)
    return are_nan or math.isclose(first, second, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE**2)


def _looks_raw(buffer: torch.Tensor, may_be_blank: bool) -> bool:
    if _compat.version_of(buffer):
        return False
    values, tiny = values_sampled(buffer), torch.finfo(torch.float32).tiny
    if not any(values):
        return len(values) > 1 and not may_be_blank
    if buffer.is_floating_point():
        return any(math.isnan(value) or 0 < abs(value) < tiny for value in values)
    return not may_be_blank and any(abs(value) > _LEAST_ADDRESS for value in values)
