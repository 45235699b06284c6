"""Finds buffers that no checkpoint holds, and that nobody has filled."""

import math

import torch

from dcpfast import _compat
from dcpfast.training._state.description import Description, values_sampled
from dcpfast.training._state.model import Model

# Another device, or a narrower dtype, computes a table a little differently.
_TOLERANCE = 0.02


def unfilled_buffers(model: Model, description: Description) -> list[str]:
    """Call it before the load. Without a description, it finds only what looks like raw memory."""
    found = []
    for name, buffer in model.unsaved_buffers().items():
        shape, saved = description.unsaved_buffers.get(name, (None, []))
        if buffer.is_meta:
            is_unfilled = True
        elif shape == list(buffer.shape):
            pairs = zip(values_sampled(buffer), saved, strict=False)
            is_unfilled = not all(_are_close(*pair) for pair in pairs)
        else:
            is_unfilled = _looks_raw(buffer) and _was_never_initialized(model)
        found += [name] if is_unfilled else []
    return found


def _are_close(first: float, second: float) -> bool:
    are_nan = math.isnan(first) and math.isnan(second)
    return are_nan or math.isclose(first, second, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE**2)


def _looks_raw(buffer: torch.Tensor) -> bool:
    if not buffer.is_floating_point() or _compat.version_of(buffer):
        return False
    values, tiny = values_sampled(buffer), torch.finfo(torch.float32).tiny
    is_blank = len(values) > 1 and not any(values)
    return is_blank or any(math.isnan(value) or 0 < abs(value) < tiny for value in values)


def _was_never_initialized(model: Model) -> bool:
    """An initializer writes in place, which `to_empty` does not."""
    return not any(_compat.version_of(parameter.holder) for parameter in model.parameters)
