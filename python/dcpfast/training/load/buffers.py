"""Finds buffers that no checkpoint holds, and that nobody has filled."""

import math
from collections.abc import Iterable

import torch

from dcpfast import _compat, _names
from dcpfast._compat import hugging_face
from dcpfast.training.load.context import LoadContext
from dcpfast.training.state.description import Description, values_sampled

# Another device, or a narrower dtype, computes a table a little differently.
_TOLERANCE = 0.02
# Memory that has been used before is full of addresses.
_LEAST_ADDRESS = 1 << 40


def warn_of_unfilled(
    context: LoadContext,
    description: Description,
    buffers: dict[str, torch.Tensor],
    blank: set[int],
    is_empty: bool,
) -> None:
    """With no saved sample, it finds only what is `blank` or looks like raw memory.

    `is_empty` says that the model may be as `to_empty` left it.
    """
    unfilled = []
    for name, buffer in buffers.items():
        shape, saved = description.unsaved_buffers.get(name, (None, []))
        if buffer.is_meta or id(buffer) in blank:
            is_unfilled = True
        elif shape == list(buffer.shape):
            is_unfilled = not are_close(values_sampled(buffer), saved)
        else:
            is_unfilled = looks_raw(buffer, may_be_blank=not (is_empty or any(saved)))
        unfilled += [name] if is_unfilled else []
    if unfilled:
        context.warn(
            f"the buffers {_names.listed(unfilled)} are not persistent, so no checkpoint has "
            "them, and they do not hold what the saved run's did. If the model was built on the "
            "meta device, compute them again after to_empty. If training changes them, make them "
            "persistent"
        )


def are_untouched(weights: Iterable[torch.Tensor]) -> bool:
    """Whether they may be as `to_empty` left them. An initializer writes in place."""
    return not any(_compat.version_of(it) or hugging_face.was_loaded(it) for it in weights)


def looks_unfilled(weight: torch.Tensor, is_empty: bool) -> bool:
    """Fresh memory is all zeros, but so is many a bias."""
    return weight.is_floating_point() and looks_raw(weight, not is_empty or weight.dim() < 2)


def are_close(first: Iterable[float], second: Iterable[float]) -> bool:
    return all(map(_are_close, first, second))


def _are_close(first: float, second: float) -> bool:
    are_nan = math.isnan(first) and math.isnan(second)
    return are_nan or math.isclose(first, second, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE**2)


def looks_raw(buffer: torch.Tensor, may_be_blank: bool = False) -> bool:
    if _compat.version_of(buffer):
        return False
    values, tiny = values_sampled(buffer), torch.finfo(torch.float32).tiny
    if not any(values):
        return len(values) > 1 and not may_be_blank
    if buffer.is_floating_point():
        return any(math.isnan(value) or 0 < abs(value) < tiny for value in values)
    return not may_be_blank and any(abs(value) > _LEAST_ADDRESS for value in values)
