"""A few host buffers, used in turn, for tensors that the core cannot use where they are."""

import collections
import math
from collections.abc import Callable

import torch

from . import _compat
from ._tensors import Dims

SLOTS = 4
SLOT_BYTES = 32 << 20
_PAGE = 4096
# The core puts a large payload this far into a page of its file.
_PAYLOAD_SKEW = 64
_LARGE = 256 << 10


def piece_limit(dtype: torch.dtype) -> int:
    """The most elements that fit an empty slot, wherever in a page they have to start."""
    return (SLOT_BYTES - _PAGE) // dtype.itemsize


class Slot:
    def __init__(self) -> None:
        pinned = _compat.accelerator_in_use()
        self._buffer = torch.empty(SLOT_BYTES, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        self._used = 0
        self.release: Callable[[], None] = lambda: None
        """Waits until whoever was given the slot last is done with it."""

    def recycle(self) -> None:
        self.release()
        self._used = 0

    def take(self, dtype: torch.dtype, shape: Dims, payload_offset: int) -> torch.Tensor | None:
        """Room for a piece, placed so that direct I/O can use it; None if the slot is too full."""
        size = math.prod(shape) * dtype.itemsize
        address = self._buffer.data_ptr() + self._used
        gap = (
            (_PAYLOAD_SKEW + payload_offset - address) % _PAGE if size >= _LARGE else -address % 64
        )
        start = self._used + gap
        if start + size > SLOT_BYTES:
            return None
        self._used = start + size
        return self._buffer[start : self._used].view(dtype).view(shape)


class Ring:
    """Its memory is allocated as it is first needed."""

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
