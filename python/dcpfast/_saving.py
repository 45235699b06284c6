"""Hands the items of a save plan to the core."""

import functools
import io
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata
from torch.distributed.checkpoint.planner import SavePlanner, WriteItem

from . import _compat, _native, _ring, _tensors
from ._devices import Copies, Fence
from ._layouts import check_layouts
from ._lending import lent_tensors
from .errors import CheckpointError
from .planners._packed import Items
from .planners._shards import Box

# Small enough that the core starts early, and writes while Python prepares more.
_BATCH_STEPS = 256
_BATCH_BYTES = 32 << 20
_LARGE_ELEMENTS = 1 << 20


class _Batch(NamedTuple):
    steps: list[Any]
    slot: _ring.Slot
    copied: Fence


_Write = tuple[str, ChunkStorageMetadata | Box | None, int]
"""A key, its chunk if it is a tensor, and the position of its item."""


def _writes_of(items: Any) -> tuple[list[_Write], Callable[[int], WriteItem]]:
    """With the way to an item. Of a packed plan, only those are made that a planner must see."""
    if isinstance(items, Items) and items.is_untouched:
        entries = ((n, items.entries[n]) for n in items.positions())
        return [(key, tensor and tensor[2][0], n) for n, (key, tensor) in entries], items.item_at
    items = list(items)
    chunks = ((item.index.fqn, item.tensor_data and item.tensor_data.chunk) for item in items)
    return [(key, chunk, n) for n, (key, chunk) in enumerate(chunks)], items.__getitem__


def _weight(write: _Write) -> int:
    """Large chunks go first, so that the files end together. Small ones keep their order."""
    chunk = write[1]
    return 0 if chunk is None else math.prod(chunk.sizes) // _LARGE_ELEMENTS


class Saving:
    """One rank's writes. It holds at most the ring and one batch of serialized bytes."""

    def __init__(self, core: _native.Writer) -> None:
        self._core = core
        self._ring = _ring.Ring()
        self._copies = Copies()
        self._steps: list[Any] = []
        self._slot: _ring.Slot | None = None
        self._copying: _Batch | None = None
        self._last_batch = 0
        self._bytes_sent = 0
        self._serialized = 0
        self._borrowed: list[tuple[str, torch.Tensor, int]] = []
        self.bytes = self.records = 0

    def write(self, items: list[WriteItem], planner: SavePlanner) -> None:
        check_layouts(planner)
        lent = lent_tensors(planner)
        writes, item_at = _writes_of(items)
        self.records = len(writes)
        for key, chunk, position in sorted(writes, key=_weight, reverse=True):
            shard = None if chunk is None else lent.get(key)
            data = planner.resolve_data(item_at(position)) if shard is None else shard
            if chunk is None and isinstance(data, io.BytesIO):
                self._add_serialized(key, None, data)
            elif chunk is not None and isinstance(data, torch.Tensor):
                self._add_tensor(key, chunk, data, key in lent)
            else:
                raise CheckpointError(
                    f"key {key!r}: the planner resolved a {item_at(position).type.name} item to a "
                    f"{type(data).__name__}. If it caches plans, the state has changed under it",
                    key=key,
                )
            del data
            due = len(self._steps) >= _BATCH_STEPS or self.bytes - self._bytes_sent >= _BATCH_BYTES
            if due and self._slot is None:
                self._send()
        self._send()
        self._send_copied()

    def check_unchanged(self) -> None:
        """A tensor that changed between its checksum and its write would make the save corrupt."""
        self._core.wait(self._last_batch)
        for key, tensor, version in self._borrowed:
            if _compat.version_of(tensor) != version:
                raise CheckpointError(
                    f"key {key!r} was changed during the save, so nothing was committed. Pause "
                    "whatever changes it, or use dcp.async_save, which takes a snapshot",
                    key=key,
                )

    def _add_tensor(
        self, key: str, chunk: ChunkStorageMetadata | Box, tensor: torch.Tensor, lent: bool
    ) -> None:
        tensor = _tensors.unwrapped(tensor)
        # An empty shard may have any empty shape.
        if tensor.shape != tuple(chunk.sizes) and (tensor.numel() or 0 not in chunk.sizes):
            raise CheckpointError(
                f"key {key!r}: the plan says {list(chunk.sizes)}, but the tensor is "
                f"{list(tensor.shape)}. Check its placements, or the planner",
                key=key,
            )
        header = _tensors.short_name(tensor.dtype), chunk.offsets, chunk.sizes
        if not _tensors.is_array(tensor):
            self._add_serialized(key, header, _archive(tensor))
            return
        _tensors.check_memory(tensor, key)
        size = tensor.nbytes
        self.bytes += size
        if not size or (lent and tensor.is_contiguous() and _tensors.shows_its_values(tensor)):
            self._steps.append((key, header, tensor, (tensor.data_ptr(), size)))
            self._borrowed.append((key, tensor, _compat.version_of(tensor)))
        else:
            self._add_copy(key, header, tensor)

    def _add_copy(self, key: str, header: object, tensor: torch.Tensor) -> None:
        start: tuple[str | None, object] = key, header
        for offsets, sizes in _tensors.pieces(tensor.shape, _ring.piece_limit(tensor.dtype)):
            while self._slot is None or (room := self._slot.take(tensor.dtype, sizes)) is None:
                if self._slot is not None:
                    self._send()
                self._slot = self._ring.next_slot()
            self._copies.start(room, _tensors.narrow(tensor, offsets, sizes))
            self._steps.append((*start, room, (room.data_ptr(), room.nbytes)))
            start = None, None

    def _add_serialized(self, key: str, header: object, stream: io.BytesIO) -> None:
        record = stream.getvalue()
        self._steps.append((key, header, record, None))
        self.bytes += len(record)
        self._serialized += len(record)
        if self._serialized >= _BATCH_BYTES:
            self._send()
            self._send_copied()
            self._core.wait(self._last_batch)
            self._serialized = 0

    def _send(self) -> None:
        """End the batch. If it has copies, they get until the end of the next one to land."""
        steps, slot, copied = self._steps, self._slot, self._copies.fence()
        self._steps, self._slot, self._bytes_sent = [], None, self.bytes
        self._send_copied()
        if slot is None:
            self._last_batch = self._core.write(steps)
        else:
            self._copying = _Batch(steps, slot, copied)

    def _send_copied(self) -> None:
        if self._copying is not None:
            (steps, slot, copied), self._copying = self._copying, None
            copied()
            self._last_batch = self._core.write(steps)
            slot.release = functools.partial(self._core.wait, self._last_batch)


def _archive(tensor: torch.Tensor) -> io.BytesIO:
    tensor = tensor.cpu()
    # torch.save stores all of a view's storage.
    if tensor.layout is torch.strided and tensor.untyped_storage().nbytes() != tensor.nbytes:
        tensor = tensor.clone()
    stream = io.BytesIO()
    torch.save(tensor, stream)
    return stream
