"""Reads one rank's tensors through the Rust core, and through the ring where they need a copy."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from dcpfast import _native
from dcpfast._io.garbage import collector_paused
from dcpfast._io.reads import Hooks, Read, Records, checked_target
from dcpfast._io.ring_reading import RingReader, Staged
from dcpfast._tensors import arrays, kinds
from dcpfast._tensors.casts import LossyCasts

_BATCH_BYTES = 32 << 20
_KEY, _ROW, _OFFSETS, _SIZES, _STORED_DTYPE = map(
    operator.attrgetter, ("key", "row.number", "offsets", "sizes", "row.dtype")
)
_DTYPE, _SHAPE, _ITEMSIZE, _BYTES = map(
    operator.attrgetter, ("dtype", "shape", "itemsize", "nbytes")
)


class RankReader:
    """Fills plain host tensors where they are, and all other tensors through the ring."""

    def __init__(
        self, core: _native.Reader, records: Records, casts: LossyCasts, hooks: Hooks | None
    ) -> None:
        self._core, self._records, self._casts, self._hooks = core, records, casts, hooks
        self.bytes = 0

    def read_values(self, reads: Sequence[Read]) -> Iterator[tuple[Read, bytes]]:
        """Yields each value's verified bytes, holding only a batch of them at a time."""
        start = size = 0
        for end, read in enumerate(reads, 1):
            size += read.row.length
            if size >= _BATCH_BYTES or end == len(reads):
                records = self._core.read_records([read.row.number for read in reads[start:end]])
                self.bytes += sum(map(len, records))
                yield from zip(reads[start:end], records, strict=True)
                start, size = end, 0

    def read_tensors(self, reads: list[Read]) -> None:
        direct, targets, staged = _sorted(reads)
        foreign = set(self._core.read(_requests(direct, targets)))
        for read, target in zip(direct, targets, strict=True) if foreign else ():
            if read.row.number in foreign:
                self._casts.copy(read.key, target, self._records.chunk_of(read), read.offsets)
        self.bytes += sum(map(_BYTES, targets))
        # As copy_ would, so that autograd notices if it has saved one of them.
        torch.autograd.graph.increment_version(targets)
        if staged:
            reader = RingReader(self._core, self._records, self._casts, self._hooks)
            reader.read(staged)
            self.bytes += reader.bytes


@collector_paused()
def _sorted(reads: list[Read]) -> tuple[list[Read], list[torch.Tensor], list[Staged]]:
    """Returns the reads that need no copy, their targets, and the other reads."""
    targets: list[Any] = [read.target for read in reads]
    if kinds.are_arrays(targets) and arrays.are_plain_on_host(targets):
        # Aliases stay where they are, even if another thread points the tensors elsewhere.
        targets = [*map(torch.Tensor.detach, targets)]
        dtypes = map(arrays.DTYPES.get, map(_STORED_DTYPE, reads))
        are_alike = all(map(operator.is_, dtypes, map(_DTYPE, targets)))
        if are_alike and all(map(operator.eq, map(_SIZES, reads), map(_SHAPE, targets))):
            arrays.checked_spans(targets, map(_KEY, reads), are_contiguous=True)
            return reads, targets, []
    direct, targets, staged = [], [], []
    # Staged reads are filled last, so a later key that shares memory with one must be too.
    staged_memory: set[int] = set()
    for read in reads:
        if read.target is None:
            staged.append(Staged(read))
            continue
        target = checked_target(read, read.target)
        if _can_fill(target, read.row) and target.data_ptr() not in staged_memory:
            direct.append(read)
            targets.append(target)
        else:
            staged.append(Staged(read, target))
            staged_memory.add(target.data_ptr() if kinds.is_array(target) else 0)
    return direct, targets, staged


def _can_fill(target: torch.Tensor, row: _native.Row) -> bool:
    return (
        kinds.is_array(target)
        and arrays.DTYPE_NAMES[target.dtype] == row.dtype
        and arrays.shows_its_values(target)
        and arrays.has_dense_rows(target)
    )


@collector_paused()
def _requests(reads: list[Read], targets: list[torch.Tensor]) -> list[Any]:
    """Each has the fields of a `Request`."""
    of_targets = torch.Tensor.data_ptr, _SHAPE, torch.Tensor.stride, _ITEMSIZE
    columns = map(_ROW, reads), map(_OFFSETS, reads), *(map(get, targets) for get in of_targets)
    return [*zip(*columns, strict=True)]
