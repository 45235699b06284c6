"""A few host buffers, used in turn, for tensors that the core cannot use where they are."""

import collections
import math
from collections.abc import Callable

import torch

from dcpfast import _compat
from dcpfast._tensors.arrays import Dims

SLOTS = 4
SLOT_BYTES = 32 << 20
_CACHE_LINE = 64


def piece_limit(dtype: torch.dtype) -> int:
    """The most elements that fit an empty slot."""
    return SLOT_BYTES // dtype.itemsize


class Slot:
    def __init__(self) -> None:
        pinned = _compat.accelerator_in_use()
        self._buffer = torch.empty(SLOT_BYTES, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        self._used = 0
        self.release: Callable[[], None] = lambda: None
        """Waits until the slot's last user is done with it."""

    def recycle(self) -> None:
        self.release()
        self._used = 0

    def take(self, dtype: torch.dtype, shape: Dims) -> torch.Tensor | None:
        """Returns an uninitialized tensor in the slot's free space, or None if it does not fit."""
        size = math.prod(shape) * dtype.itemsize
        start = self._used + -self._used % _CACHE_LINE
        if start + size > SLOT_BYTES:
            return None
        self._used = start + size
        return self._buffer[start : self._used].view(dtype).view(shape)


class Ring:
    """Hands out slots in turn, and allocates each when it is first needed."""

    def __init__(self) -> None:
        self._slots: collections.deque[Slot] = collections.deque()

    def next_slot(self) -> Slot:
        slot = Slot() if len(self._slots) < SLOTS else self._slots.popleft()
        self._slots.append(slot)
        slot.recycle()
        return slot

    def drain(self) -> None:
        for slot in self._slots:
            slot.recycle()
