"""Which conversions between dtypes can lose information."""

import functools
import math

import torch


@functools.cache
def is_lossy(source: torch.dtype, target: torch.dtype) -> bool:
    try:
        return source is not target and not _holds_all(source, target)
    except (TypeError, NotImplementedError):
        # A dtype with no range, such as bits8.
        return True


def _holds_all(source: torch.dtype, target: torch.dtype) -> bool:
    if source is torch.bool or target is torch.bool:
        return source is torch.bool
    if source.is_complex and not target.is_complex:
        return False
    if not (target.is_floating_point or target.is_complex):
        narrow, wide = torch.iinfo(source), torch.iinfo(target)
        return wide.min <= narrow.min and narrow.max <= wide.max
    into = torch.finfo(target)
    if not (source.is_floating_point or source.is_complex):
        integers = torch.iinfo(source)
        return integers.max <= min(into.max, 2 / into.eps)
    # No 8-bit float holds another: they differ in range, infinities or negative zero.
    if target.itemsize == 1:
        return False
    out_of = torch.finfo(source)
    finest = math.log2(into.tiny) + math.log2(into.eps) <= math.log2(out_of.tiny * out_of.eps)
    return into.eps <= out_of.eps and into.max >= out_of.max and finest
