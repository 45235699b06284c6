"""Finds tensors that no checkpoint fills, and that nothing else has filled either."""

import math

import torch

from dcpfast import _compat, _names
from dcpfast._tensors import kinds
from dcpfast._tensors.digest import digests_of
from dcpfast.training.load.context import LoadContext
from dcpfast.training.state.description import form_of

_SAMPLE_SIZE = 64
# Another device, or a narrower dtype, computes a table a little differently.
_TOLERANCE = 0.02
# Memory that has been used before is full of addresses.
_LEAST_ADDRESS = 1 << 40


def check_unsaved_buffers(
    context: LoadContext, buffers: dict[str, torch.Tensor], blank: list[str], is_unwritten: bool
) -> None:
    """`is_unwritten` says that the weights are as `to_empty` leaves them."""
    digests, samples = context.description.buffer_digests, context.description.unsaved_buffers
    unfilled, unknown = [], []
    for name, buffer in buffers.items():
        (form, digest), (shape, sample) = digests.get(name, ("", 0)), samples.get(name, (None, []))
        if buffer.is_meta or name in blank:
            is_unfilled = True
        elif form == form_of(buffer):
            is_unfilled = digests_of([buffer]) != [digest]
        elif shape == [*buffer.shape]:
            is_unfilled = not all(map(_are_close, _sample_of(buffer), sample))
        elif not (is_unfilled := looks_raw(buffer, may_be_zeros=not (is_unwritten or digest))):
            unknown.append(name)
        if is_unfilled:
            unfilled.append(name)
    if unfilled:
        context.warn(
            f"the buffers {_names.listed(sorted(unfilled))} are not persistent, so no "
            "checkpoint has them, and they do not hold what the saved run's did. If the model "
            "was built on the meta device, compute them again after to_empty. If training "
            "changes them, make them persistent"
        )
    if unknown:
        listed = _names.listed(sorted(unknown), 3)
        context.note(f"the buffers {listed} are not persistent, and were left as they were")


def looks_raw(tensor: torch.Tensor, may_be_zeros: bool) -> bool:
    """It can miss memory that held other values, so it only ever adds a warning."""
    if _compat.version_of(tensor):
        return False
    values, tiny = _sample_of(tensor), torch.finfo(torch.float32).tiny
    if not any(values):
        return len(values) > 1 and not may_be_zeros
    if tensor.is_floating_point():
        return any(math.isnan(value) or 0 < abs(value) < tiny for value in values)
    return not may_be_zeros and any(abs(value) > _LEAST_ADDRESS for value in values)


def _sample_of(tensor: torch.Tensor) -> list[float]:
    """Takes the elements that `Description.unsaved_buffers` has."""
    if not (leaves := kinds.leaves(tensor)) or not kinds.is_array(leaves[0]):
        return []
    sample = leaves[0].detach().flatten()[:: leaves[0].numel() // _SAMPLE_SIZE | 1]
    return (sample.abs() if sample.is_complex() else sample).cpu().double().tolist()


def _are_close(first: float, second: float) -> bool:
    are_nan = math.isnan(first) and math.isnan(second)
    return are_nan or math.isclose(first, second, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE**2)
