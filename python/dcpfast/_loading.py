"""Has the core fill the items of a load plan."""

import dataclasses
import io
import math
import pickle
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlanner, ReadItem

from . import _native, _ring, _tensors
from ._casts import is_lossy
from ._devices import Copies
from ._garbage import collector_paused
from ._layouts import check_layouts
from ._lending import inherits, lent_tensors
from .errors import CheckpointError, NotSupported

_BATCH_BYTES = 32 << 20


class Source(NamedTuple):
    """The stored row that a read item refers to."""

    row: int
    dtype: str | None
    length: int


_Direct = tuple[ReadItem, Source, torch.Tensor]


@dataclasses.dataclass
class _Staged:
    """An item that goes through the ring."""

    item: ReadItem
    source: Source
    target: torch.Tensor | None = None
    """What the planner handed out."""
    assembly: torch.Tensor | None = None
    """Where the pieces go: the target, unless it is of a kind that may not be sliceable."""
    elements_left: int = 0


class _Piece(NamedTuple):
    staged: _Staged
    offsets: _tensors.Dims
    room: torch.Tensor


class Loading:
    """One rank's reads. Plain host tensors are filled where they are, the rest through the ring."""

    def __init__(self, core: _native.Reader, planner: LoadPlanner) -> None:
        self._core = core
        self._planner = planner
        self._commits = not inherits(planner, DefaultLoadPlanner, "commit_tensor")
        self._ring = _ring.Ring()
        self._copies = Copies()
        self.bytes = 0
        self.lossy_casts: dict[str, tuple[torch.dtype, torch.dtype]] = {}

    def read(self, items: Iterable[tuple[ReadItem, Source]]) -> None:
        check_layouts(self._planner)
        values, direct, staged = self._sort(items)
        self._read_values(values)
        self._read_direct(direct)
        try:
            self._read_staged(staged)
        finally:
            self._copies.fence()()
            self._ring.drain()

    @collector_paused()
    def _sort(
        self, items: Iterable[tuple[ReadItem, Source]]
    ) -> tuple[list[tuple[ReadItem, Source]], list[_Direct], list[_Staged]]:
        lent = lent_tensors(self._planner)
        values, direct, staged = [], [], []
        # Staged items are filled last, so a later key that shares memory with one must be too.
        staged_memory: set[int] = set()
        for item, source in items:
            if item.type is LoadItemType.BYTE_IO:
                values.append((item, source))
            elif item.dest_index.fqn not in lent:
                staged.append(_Staged(item, source))
            else:
                target = self._resolve(item, lent[item.dest_index.fqn])
                if _can_fill(target, source) and target.data_ptr() not in staged_memory:
                    direct.append((item, source, target))
                else:
                    staged.append(_Staged(item, source, target))
                    staged_memory.add(target.data_ptr() if _tensors.is_array(target) else 0)
        return values, direct, staged

    def _resolve(self, item: ReadItem, shard: torch.Tensor | None = None) -> torch.Tensor:
        if shard is None or shard.shape != item.lengths:
            shard = self._planner.resolve_tensor(item)
        key, target = item.dest_index.fqn, _tensors.unwrapped(shard)
        if target.shape != tuple(item.lengths) and (target.numel() or 0 not in item.lengths):
            raise CheckpointError(
                f"key {key!r}: the plan reads {list(item.lengths)}, but the tensor is "
                f"{list(target.shape)}. Check its placements, or the planner",
                key=key,
            )
        if target.is_meta or _tensors.is_array(target):
            _tensors.check_memory(target, key)
        return target

    def _read_values(self, values: list[tuple[ReadItem, Source]]) -> None:
        for batch in _batches(values):
            records = self._core.read_records([source.row for _, source in batch])
            for (item, source), record in zip(batch, records, strict=True):
                self.bytes += len(record)
                try:
                    self._planner.load_bytes(item, io.BytesIO(record))
                except Exception as error:
                    # No checksum covers a stock record's zip headers, or one that is no zip.
                    is_zip = record.startswith(b"PK") and "PytorchStreamReader" not in str(error)
                    if is_zip or not self._core.is_stock():
                        raise
                    problem = f"its record cannot be decoded ({error!r})"
                    raise self._core.damage(source.row, problem) from None

    def _read_direct(self, direct: list[_Direct]) -> None:
        with collector_paused():
            requests = [_request(s.row, item.storage_offsets, to) for item, s, to in direct]
        foreign = set(self._core.read(requests))
        for item, source, target in direct:
            if source.row in foreign:
                self._copy_whole(item, target, self._decode(item, source))
            self.bytes += target.nbytes
        # As copy_ would, so that autograd notices if it has saved one of them.
        torch.autograd.graph.increment_version([target for _, _, target in direct])

    def _read_staged(self, all_staged: list[_Staged]) -> None:
        slot: _ring.Slot | None = None
        batch: list[_Piece] = []
        for staged in all_staged:
            lengths = staged.item.lengths
            staged.elements_left = math.prod(lengths)
            dtype = _tensors.DTYPES.get(staged.source.dtype or "")
            if dtype is None:
                self._deliver(slot, batch)
                self._deliver_foreign(staged)
                continue
            for offsets, sizes in _tensors.pieces(lengths, _ring.piece_limit(dtype)):
                while slot is None or (room := slot.take(dtype, sizes)) is None:
                    self._deliver(slot, batch)
                    slot = self._ring.next_slot()
                batch.append(_Piece(staged, offsets, room))
                self.bytes += room.nbytes
        self._deliver(slot, batch)

    def _deliver(self, slot: _ring.Slot | None, batch: list[_Piece]) -> None:
        """Read the pieces into their slot, start copying them on, and empty the batch."""
        if slot is None or not batch:
            return
        requests = [
            _request(s.source.row, _added(s.item.storage_offsets, offsets), room)
            for s, offsets, room in batch
        ]
        foreign = set(self._core.read(requests))
        for staged, offsets, room in batch:
            if staged.source.row not in foreign:
                self._deliver_piece(staged, offsets, room)
            elif not any(offsets):
                self._deliver_foreign(staged)
        batch.clear()
        slot.release = self._copies.fence()

    def _deliver_piece(self, staged: _Staged, offsets: _tensors.Dims, room: torch.Tensor) -> None:
        item = staged.item
        if staged.target is None:
            staged.target = self._resolve(item)
        target = staged.target
        if staged.assembly is None:
            self._note_cast(item, room.dtype, target.dtype)
            plain = _tensors.is_array(target) and target.shape == tuple(item.lengths)
            staged.assembly = target if plain else room.new_empty(item.lengths)
        self._copies.start(_tensors.narrow(staged.assembly, offsets, room.shape), room)
        staged.elements_left -= room.numel()
        if not staged.elements_left:
            if staged.assembly is not target:
                self._copies.fence()()
                self._copy_whole(item, target, staged.assembly)
            self._commit(staged, target)

    def _deliver_foreign(self, staged: _Staged) -> None:
        target = self._resolve(staged.item) if staged.target is None else staged.target
        self._copy_whole(staged.item, target, self._decode(staged.item, staged.source))
        self._commit(staged, target)

    def _commit(self, staged: _Staged, target: torch.Tensor) -> None:
        if self._commits:
            self._copies.fence()()
            self._planner.commit_tensor(staged.item, target)
        staged.target = staged.assembly = None

    def _copy_whole(self, item: ReadItem, target: torch.Tensor, value: torch.Tensor) -> None:
        self._note_cast(item, value.dtype, target.dtype)
        if target.numel():
            target.copy_(value)

    def _note_cast(self, item: ReadItem, saved: torch.dtype, wanted: torch.dtype) -> None:
        if is_lossy(saved, wanted):
            self.lossy_casts[item.dest_index.fqn] = saved, wanted

    def _decode(self, item: ReadItem, source: Source) -> torch.Tensor:
        """The item's part of a record that only torch understands."""
        key = item.storage_index.fqn
        (record,) = self._core.read_records([source.row])
        try:
            chunk = torch.load(io.BytesIO(record), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise NotSupported(
                f"key {key!r}: torch cannot load its record. {error}", key=key
            ) from None
        ends = _added(item.storage_offsets, item.lengths)
        fits = isinstance(chunk, torch.Tensor) and chunk.dim() == len(ends)
        if not fits or any(end > size for end, size in zip(ends, chunk.shape, strict=True)):
            raise self._core.damage(source.row, "its record is not the chunk that is listed")
        return _tensors.narrow(chunk, item.storage_offsets, item.lengths)


def _can_fill(target: torch.Tensor, source: Source) -> bool:
    return (
        _tensors.is_array(target)
        and _tensors.DTYPE_NAMES[target.dtype] == source.dtype
        and _tensors.shows_its_values(target)
        and _tensors.has_dense_rows(target)
    )


def _request(row: int, offsets: _tensors.Dims, target: torch.Tensor) -> Any:
    return row, offsets, target.data_ptr(), target.shape, target.stride(), target.itemsize


def _added(first: _tensors.Dims, second: _tensors.Dims) -> list[int]:
    return [a + b for a, b in zip(first, second, strict=True)]


def _batches(values: list[tuple[ReadItem, Source]]) -> Iterator[list[tuple[ReadItem, Source]]]:
    start = size = 0
    for end, (_, source) in enumerate(values, 1):
        size += source.length
        if size >= _BATCH_BYTES or end == len(values):
            yield values[start:end]
            start, size = end, 0
