"""Hands one rank's tensors and values to the Rust core, through the ring where they need a copy."""

import collections
import functools
import io
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from dcpfast import _compat, _native
from dcpfast._compat.serialization import archive_members
from dcpfast._io.garbage import collector_paused
from dcpfast._io.native import Piece, Subclass
from dcpfast._tensors import arrays, digest, kinds, reserve, ring
from dcpfast._tensors.copies import Downloads, piece_limit
from dcpfast._tensors.devices import NO_WORK, Fence, device_to_pin_for
from dcpfast._tensors.pickling import Pickled, pickled
from dcpfast._tensors.shards import AnyBox
from dcpfast.errors import CheckpointError

# Small enough that the core starts early, and writes while Python prepares more.
_BATCH_PIECES = 256
_BATCH_BYTES = 32 << 20
_LARGE_ELEMENTS = 1 << 20
_MOST_LANES = 16
_SLOTS_FOR_THE_HOST = 2
"""This thread makes such copies itself, so more would only let it run further ahead."""


class Write(NamedTuple):
    """One chunk of a tensor, or one value."""

    key: str
    box: AnyBox | None
    """None for a value."""
    tensor: torch.Tensor | None
    """The chunk. If it is None, the chunk or the value is fetched when its turn comes."""
    owner: torch.Tensor | None
    """The tensor of the state whose memory the chunk is. If it is None, the chunk may be a
    temporary or a buffer that is used again, and so is copied before the next is fetched."""
    source: Any = None
    """What the caller needs to fetch it."""
    is_weight: bool = False
    """Whether it is a trained weight, which should be finite."""


Fetch = Callable[[Write], torch.Tensor | io.BytesIO]
Audit = Callable[[list[str], list[torch.Tensor], list[int]], None]
"""It is given the keys and the arrays that were written, and the digest of each one's bytes."""


def audit_live(keys: list[str], written: list[torch.Tensor], digests: list[int]) -> None:
    """Reads the arrays again, since a write through `.data` leaves no other trace.

    If each byte was the same before and after one moment, the save is the state at that moment.
    The writer has checked those that are not contiguous, which are slow to read in this order.
    """
    is_due = [*map(torch.Tensor.is_contiguous, written)]
    live = digest.Digests([*itertools.compress(written, is_due)], are_arrays=True).values()
    have_changed = map(operator.ne, itertools.compress(digests, is_due), live)
    _refuse_any(itertools.compress(keys, is_due), have_changed)


def _refuse_any(keys: Iterable[str], have_changed: Iterable[bool]) -> None:
    if (key := next(itertools.compress(keys, have_changed), None)) is not None:
        raise CheckpointError(
            f"key {key!r} was changed during the save, so nothing was committed. Pause "
            "whatever changes it until the save has returned",
            key=key,
        )


class _Batch(NamedTuple):
    pieces: list[Piece]
    slot: ring.Slot
    copied: Fence


class _Watch:
    """Notices a change in place to any of the tensors that it is given."""

    def __init__(self) -> None:
        self._keys: list[str] = []
        self._tensors: list[torch.Tensor] = []
        self._versions: list[int] = []
        self._contents: list[tuple[str, list[torch.Tensor], digest.Digests]] = []

    def add(self, keys: Iterable[str], tensors: Sequence[torch.Tensor]) -> None:
        self._keys += keys
        self._tensors += tensors
        self._versions += _compat.versions_of(tensors)

    def add_contents(self, key: str, tensors: list[torch.Tensor]) -> None:
        """Also notices a change that torch does not count, at the cost of two reads."""
        self._contents.append((key, tensors, digest.Digests(tensors)))

    def add_owners(self, writes: Iterable[Write]) -> None:
        """A change to a DTensor counts on it, and not on its local tensor."""
        pairs = [(one.key, one.owner) for one in writes if isinstance(one.owner, _compat.DTensor)]
        self.add((key for key, _ in pairs), [owner for _, owner in pairs])

    def check_unchanged(self) -> None:
        _refuse_any(
            self._keys, map(operator.ne, self._versions, _compat.versions_of(self._tensors))
        )
        for key, tensors, before in self._contents:
            _refuse_any([key], [digest.digests_of(tensors) != before.values()])


def _can_be_lent(write: Write) -> bool:
    _, box, tensor, owner, _, _ = write
    return (
        owner is not None
        and box is not None
        and tensor is not None
        and type(tensor) in kinds.PLAIN_TYPES
        and tensor.layout is torch.strided
        and tensor.dtype in arrays.DTYPE_NAMES
        and tensor.is_cpu
        and not tensor.is_nested
        and tensor.shape == box.sizes
        and arrays.is_plain(tensor)
    )


def serialized(value: Any) -> io.BytesIO:
    stream = io.BytesIO()
    torch.save(value, stream)
    return stream


def most_bytes_of(writes: Iterable[Write]) -> int:
    """An estimate that errs on the high side, but leaves the values out."""
    return sum(
        box.sizes.numel() * (8 if tensor is None else tensor.itemsize)
        for _, box, tensor, _, _, _ in writes
        if box is not None
    )


def _size_class(write: Write) -> int:
    return 0 if write.box is None else write.box.sizes.numel() // _LARGE_ELEMENTS


class RankWriter:
    """Writes one rank's share. It holds at most the ring and one batch of serialized bytes.

    The chunks that go through the ring are spread over the core's lanes, which take turns piece by
    piece. So several files are written at once, however large the chunks are.
    """

    def __init__(self, core: _native.Writer, audit: Audit | None) -> None:
        """Only a snapshot, which nothing else can change, needs no `audit`."""
        self._core, self._audit = core, audit
        self._keys: list[str] = []
        self._arrays: list[torch.Tensor] = []
        self._downloads = Downloads()
        self._pieces: list[Any] = []
        self._lane = 0
        self._slot: ring.Slot | None = None
        self._copying: _Batch | None = None
        self._last_batch = 0
        self._bytes_sent = 0
        self._serialized = 0
        self._watch = _Watch()
        self._non_finite: list[str] = []
        self.bytes = 0

    def write(self, writes: Iterable[Write], fetch: Fetch) -> None:
        """Returns once the core has taken every byte. It raises if a tensor changed meanwhile."""
        # Large chunks go first, so that the files end together. Small ones keep their order.
        in_order = sorted(writes, key=_size_class, reverse=True)
        self._watch.add_owners(in_order)
        in_order = self._lend(in_order)
        device = device_to_pin_for(write.tensor for write in in_order if write.box is not None)
        spares = spare.slots if (spare := reserve.active()) else ()
        self._ring = ring.Ring(device, spares, ring.SLOTS if device else _SLOTS_FOR_THE_HOST)
        waiting, lanes = iter(in_order), range(min(self._core.lanes, _MOST_LANES))
        turns = collections.deque((lane, self._add_all(waiting, fetch)) for lane in lanes)
        while turns:
            self._lane, work = turns.popleft()
            if next(work, False):
                turns.append((self._lane, work))
        self._send_all()
        self._watch.check_unchanged()
        if self._audit is not None:
            self._audit(self._keys, self._arrays, self._core.digests())

    def non_finite(self) -> list[str]:
        """Returns the keys of the weights that were written with a NaN or an infinity."""
        return self._non_finite + [self._keys[number] for number in self._core.non_finite()]

    @collector_paused()
    def _lend(self, writes: list[Write]) -> list[Write]:
        """Hands over the arrays that the core can use where they are, and returns the others."""
        others: list[Write] = []
        for start in range(0, len(writes), _BATCH_PIECES):
            is_lent = [*map(_can_be_lent, batch := writes[start : start + _BATCH_PIECES])]
            others += itertools.compress(batch, map(operator.not_, is_lent))
            if not (batch := [*itertools.compress(batch, is_lent)]):
                continue
            keys, boxes, tensors, _, _, are_weights = zip(*batch, strict=True)
            self._watch.add(keys, tensors)
            storages, addresses, sizes = arrays.checked_spans(tensors, keys, are_contiguous=True)
            dtypes = [arrays.DTYPE_NAMES[tensor.dtype] for tensor in tensors]
            columns = storages, addresses, sizes, self._numbered(keys, tensors), are_weights
            rest = map(itertools.repeat, (None, self._lane, False))
            self._pieces += zip(keys, dtypes, boxes, *columns, *rest, strict=False)
            self.bytes += sum(sizes)
            self._send()
        return others

    def _numbered(self, keys: Sequence[str], tensors: Sequence[torch.Tensor]) -> range:
        self._keys += keys
        self._arrays += tensors
        return range(len(self._arrays) - len(tensors), len(self._arrays))

    # These yield True wherever another lane may have a turn.

    def _add_all(self, writes: Iterator[Write], fetch: Fetch) -> Iterator[bool]:
        for write in writes:
            data = fetch(write) if write.tensor is None else write.tensor
            if isinstance(data, io.BytesIO):
                self._add_record(write, None, data)
            else:
                yield from self._add_tensor(write, data)
            del data
            is_full = self.bytes - self._bytes_sent >= _BATCH_BYTES
            if (is_full or len(self._pieces) >= _BATCH_PIECES) and self._slot is None:
                self._send()

    def _add_tensor(self, write: Write, given: torch.Tensor) -> Iterator[bool]:
        key, box, owner = write.key, write.box, write.owner
        assert box is not None
        tensor = kinds.unwrapped(given)
        arrays.check_shape(tensor, box.sizes, key, "says")
        watch = _Watch() if owner is None else self._watch
        watched = [tensor, *kinds.leaves(tensor)] if kinds.is_wrapper(tensor) else [tensor]
        watch.add([key] * len(watched), watched)
        dtype = arrays.short_name(tensor.dtype)
        if kinds.is_array(tensor):
            yield from self._add_array(write, key, tensor)
        elif (parts := _parts_of(tensor)) is not None:
            yield from self._add_wrapper(write, dtype, parts)
        else:
            self._add_archive(write, dtype, tensor, watch)
        if owner is None:
            # The planner may fill the same buffer again for the next chunk.
            self._downloads.flush()
            watch.check_unchanged()

    def _add_wrapper(self, write: Write, dtype: str, parts: Pickled) -> Iterator[bool]:
        subclass = Subclass(parts.pickle, [storage.nbytes for storage in parts.storages])
        self._pieces.append(
            Piece(write.key, dtype, write.box, b"", None, 0, subclass=subclass, lane=self._lane)
        )
        for storage in parts.storages:
            yield from self._add_array(write, None, storage)

    def _add_array(self, write: Write, key: str | None, array: torch.Tensor) -> Iterator[bool]:
        """Starts a record if it is given a key."""
        storage, size = arrays.checked_storage(array, write.key), array.nbytes
        dtype, box = arrays.short_name(array.dtype), write.box
        self.bytes += size
        number = None if write.owner is None else self._numbered([write.key], [array])[0]
        if self._audit is not None and number is not None and not array.is_contiguous():
            # What is copied must be what is watched, even if the tensor is pointed elsewhere.
            array = array.detach()
            self._watch.add_contents(write.key, [array.permute(arrays.memory_order(array))])
        rest = number, write.is_weight, None, self._lane
        is_usable = write.owner is not None and array.is_contiguous()
        if not size or (is_usable and arrays.shows_its_values(array)):
            self._pieces.append(Piece(key, dtype, box, storage, array.data_ptr(), size, *rest))
            return
        for offsets, sizes in arrays.pieces(array.shape, piece_limit(array.dtype)):
            if any(offsets) and write.owner is not None:
                yield True
            source = arrays.narrow(array, offsets, sizes)
            size = source.nbytes
            while (slot := self._slot) is None or (
                start := slot.take(size, array.itemsize)
            ) is None:
                if slot is not None:
                    self._send()
                self._slot = self._ring.next_slot()
            self._downloads.start(source, slot.memory, start)
            storage, address = slot.memory.untyped_storage(), slot.address + start
            self._pieces.append(Piece(key, dtype, box, storage, address, size, *rest, True))
            key = None

    def _add_archive(self, write: Write, dtype: str, tensor: torch.Tensor, watch: _Watch) -> None:
        """The core sees no arrays in what `torch.save` writes, so they are examined here."""
        leaves = kinds.leaves(tensor) if kinds.is_wrapper(tensor) else [tensor]
        readable = [leaf for leaf in leaves if not _compat.has_own_operators(leaf)]
        if self._audit is not None:
            watch.add_contents(write.key, readable)
        if write.is_weight and not all(map(_is_finite, digest.arrays_of_all(readable)[0])):
            self._non_finite.append(write.key)
        self._add_record(write, dtype, _archive_of(tensor))

    def _add_record(self, write: Write, dtype: str | None, stream: io.BytesIO) -> None:
        record = stream.getvalue()
        piece = Piece(write.key, dtype, write.box, record, None, len(record), lane=self._lane)
        self._pieces.append(piece)
        self.bytes += len(record)
        self._serialized += len(record)
        if self._serialized >= _BATCH_BYTES:
            self._send_all()

    def _send(self) -> None:
        """Ends the batch. Copies from a device get until the end of the next batch to land."""
        pieces, slot, copied = self._pieces, self._slot, self._downloads.fence()
        self._pieces, self._slot, self._bytes_sent = [], None, self.bytes
        self._send_copied()
        if slot is None:
            self._last_batch = self._core.write(pieces, self._audit is not None)
        else:
            self._copying = _Batch(pieces, slot, copied)
            if copied is NO_WORK:
                self._send_copied()

    def _send_copied(self) -> None:
        if self._copying is not None:
            (pieces, slot, copied), self._copying = self._copying, None
            copied.wait_on_host()
            self._last_batch = self._core.write(pieces, self._audit is not None)
            slot.release = functools.partial(self._core.wait, self._last_batch)

    def _send_all(self) -> None:
        """Returns once the core holds no memory of ours."""
        self._send()
        self._send_copied()
        self._core.wait(self._last_batch)
        self._serialized = 0


def is_record_of(record: bytes, tensor: torch.Tensor) -> bool:
    """Whether writing a chunk that is no array would give this record. Nothing is unpickled."""
    parts = _parts_of(tensor)
    if parts is None:
        return record == _archive_of(tensor).getvalue()
    names = ["data.pkl", *(f"data/{n}" for n in range(len(parts.storages)))]
    pickle, *storages = archive_members(record, names)
    live = (bytes(arrays.row_major_bytes(array)) for array in parts.storages)
    return pickle == parts.pickle and all(map(operator.eq, live, storages))


def _parts_of(tensor: torch.Tensor) -> Pickled | None:
    """Returns None for a chunk that is no array, and that only `torch.save` can write."""
    if not kinds.is_wrapper(tensor):
        return None
    # The twin has none of the attributes that a framework hangs on a parameter.
    return pickled(kinds.with_leaves(tensor, lambda leaf: leaf))


def _archive_of(tensor: torch.Tensor) -> io.BytesIO:
    is_wrapper = kinds.is_wrapper(tensor)
    return serialized(kinds.with_leaves(tensor, _compact) if is_wrapper else _compact(tensor))


def _is_finite(array: torch.Tensor) -> bool:
    # torch has no such test for floats of 8 bits or fewer.
    return array.itemsize == 1 or bool(array.isfinite().all())


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    """`torch.save` stores all of a view's storage, so a view is cloned first."""
    tensor = tensor.detach().cpu()
    has_storage = tensor.layout is torch.strided and not _compat.has_own_operators(tensor)
    is_view = has_storage and tensor.untyped_storage().nbytes() != tensor.nbytes
    return tensor.clone() if is_view else tensor
