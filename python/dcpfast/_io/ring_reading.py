"""Reads through the ring, for targets that the core cannot fill where they are."""

import collections
import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from dcpfast import _native
from dcpfast._io.native import Request
from dcpfast._io.reads import Hooks, Read, Records, added, checked_target
from dcpfast._tensors import arrays, kinds, ring
from dcpfast._tensors.casts import LossyCasts, check_range
from dcpfast._tensors.copies import Uploads, piece_limit, typed
from dcpfast._tensors.devices import device_to_pin_for

_SLOTS_COPYING = 2
"""Of the ring. The others are being read into."""


@dataclasses.dataclass
class Staged:
    """A read that goes through the ring."""

    read: Read
    target: torch.Tensor | None = None
    assembly: torch.Tensor | None = None
    """Where the pieces go: the target, unless it is of a kind that may not be sliceable."""
    elements_left: int = 0


class _Piece(NamedTuple):
    staged: Staged
    dtype: torch.dtype | None
    """None if only torch can decode the read's record, which then has no room in the slot."""
    offsets: arrays.Dims = ()
    sizes: arrays.Dims = ()
    start: int = 0
    """In the slot."""


class _SlotRead(NamedTuple):
    slot: ring.Slot
    pieces: list[_Piece]
    reading: _native.StartedRead


class RingReader:
    def __init__(
        self, core: _native.Reader, records: Records, casts: LossyCasts, hooks: Hooks | None
    ) -> None:
        self._core, self._records, self._casts, self._hooks = core, records, casts, hooks
        self._uploads = Uploads()
        self.bytes = 0

    def read(self, all_staged: list[Staged]) -> None:
        """Reads several slots ahead of the one that it delivers."""
        # An object store needs more requests in flight than a disk does.
        count = max(ring.SLOTS, (self._core.bytes_in_flight or 0) // ring.SLOT_BYTES)
        slots = ring.Ring(device_to_pin_for(staged.target for staged in all_staged), count=count)
        ahead: collections.deque[_SlotRead] = collections.deque()
        try:
            for batch in self._started_batches(all_staged, slots):
                ahead.append(batch)
                if len(ahead) >= count - _SLOTS_COPYING:
                    self._deliver(ahead.popleft())
            while ahead:
                self._deliver(ahead.popleft())
        finally:
            for batch in ahead:
                batch.reading.cancel()
            ahead.clear()
            self._uploads.fence().wait_on_host()

    def _started_batches(self, all_staged: list[Staged], slots: ring.Ring) -> Iterator[_SlotRead]:
        slot = slots.next_slot()
        pieces: list[_Piece] = []
        requests: list[Request] = []
        for staged in all_staged:
            read = staged.read
            staged.elements_left = math.prod(read.sizes)
            if (dtype := arrays.DTYPES.get(read.row.dtype or "")) is None:
                pieces.append(_Piece(staged, None))
                continue
            for offsets, sizes in arrays.pieces(read.sizes, piece_limit(dtype)):
                size, itemsize = math.prod(sizes) * dtype.itemsize, dtype.itemsize
                while (start := slot.take(size, itemsize)) is None:
                    yield _SlotRead(slot, pieces, self._core.start(requests, slot.memory))
                    slot, pieces, requests = slots.next_slot(), [], []
                pieces.append(_Piece(staged, dtype, offsets, sizes, start))
                at, strides = added(read.offsets, offsets), arrays.row_major_strides(sizes)
                address = slot.address + start
                requests.append(Request(read.row.number, at, address, sizes, strides, itemsize))
                self.bytes += size
        yield _SlotRead(slot, pieces, self._core.start(requests, slot.memory))

    def _deliver(self, batch: _SlotRead) -> None:
        """Waits for a slot's read, and starts copying its pieces on."""
        foreign = set(batch.reading.wait())
        for piece in batch.pieces:
            if piece.dtype is not None and piece.staged.read.row.number not in foreign:
                self._deliver_piece(piece, piece.dtype, batch.slot)
            elif not any(piece.offsets):
                self._deliver_foreign(piece.staged)
        batch.slot.release = self._uploads.fence().wait_on_host

    def _deliver_piece(self, piece: _Piece, dtype: torch.dtype, slot: ring.Slot) -> None:
        staged = piece.staged
        read, target = staged.read, self._target_of(staged)
        if staged.assembly is None:
            self._casts.note(read.key, dtype, target.dtype)
            staged.assembly = target
            if not kinds.is_array(target) or target.shape != tuple(read.sizes):
                staged.assembly = torch.empty(read.sizes, dtype=dtype, device="cpu")
        if count := math.prod(piece.sizes):
            box = arrays.narrow(staged.assembly, piece.offsets, piece.sizes)
            if box.dtype is not dtype:
                check_range(read.key, typed(slot.memory, piece.start, dtype, box.shape), box.dtype)
            self._uploads.start(box, slot.memory, piece.start, dtype)
        staged.elements_left -= count
        if not staged.elements_left:
            if staged.assembly is not target:
                self._copy_by_torch(read, target, staged.assembly)
            self._finish(staged, target)

    def _deliver_foreign(self, staged: Staged) -> None:
        read, target = staged.read, self._target_of(staged)
        self._copy_by_torch(read, target, self._records.chunk_of(read), read.offsets)
        self._finish(staged, target)

    def _copy_by_torch(
        self, read: Read, target: torch.Tensor, source: torch.Tensor, start: arrays.Dims = ()
    ) -> None:
        # An earlier key may share the target's memory.
        self._uploads.flush()
        self._casts.copy(read.key, target, source, start)

    def _target_of(self, staged: Staged) -> torch.Tensor:
        if staged.target is None:
            assert self._hooks is not None
            # The planner may use the last target now, or hand out the same buffer again.
            self._uploads.flush()
            staged.target = checked_target(staged.read, self._hooks.target_of(staged.read))
        return staged.target

    def _finish(self, staged: Staged, target: torch.Tensor) -> None:
        if self._hooks is not None and self._hooks.filled is not None:
            self._uploads.fence().wait_on_host()
            self._hooks.filled(staged.read, target)
        staged.target = staged.assembly = None
