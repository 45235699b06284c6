"""Finds the conversions between dtypes that can lose information, and warns of them."""

import functools
import math
import warnings
from pathlib import Path

import torch

from dcpfast._tensors.arrays import short_name
from dcpfast.errors import LossyCastWarning


class LossyCasts:
    """Collects the lossy casts of one load, so that each pair of dtypes gets one warning."""

    def __init__(self) -> None:
        self._keys: dict[tuple[torch.dtype, torch.dtype], dict[str, None]] = {}

    def note(self, key: str, saved: torch.dtype, wanted: torch.dtype) -> None:
        if _is_lossy(saved, wanted):
            self._keys.setdefault((saved, wanted), {})[key] = None

    def copy(self, key: str, target: torch.Tensor, source: torch.Tensor) -> None:
        self.note(key, source.dtype, target.dtype)
        if target.numel():
            target.copy_(source)

    def warn(self, path: Path) -> None:
        for (saved, wanted), (first, *rest) in self._keys.items():
            others = f" and {len(rest)} more" if rest else ""
            warnings.warn(
                f"{path}: {first!r}{others} went from {short_name(saved)} to {short_name(wanted)}, "
                "which can lose information",
                LossyCastWarning,
                stacklevel=1,
            )


@functools.cache
def _is_lossy(source: torch.dtype, target: torch.dtype) -> bool:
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
