"""Reads into wrappers, and makes new tensors of the kind that was saved."""

import collections
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from dcpfast import _native
from dcpfast._io.reads import Read, Records
from dcpfast._tensors import arrays, kinds, wrappers
from dcpfast._tensors.casts import LossyCasts
from dcpfast._tensors.wrappers import Part, Resharder
from dcpfast.errors import CheckpointError

ReadArrays = Callable[[_native.Checkpoint, list[Read]], None]


class _Outline(NamedTuple):
    """A stored wrapper whose inner tensors have not been read."""

    wrapper: torch.Tensor
    """Its inner tensors are stand-ins on the meta device, but for scalars."""
    positions: dict[str, int]
    """Of each stand-in among the rows, by its path."""
    inner: _native.Checkpoint
    first_row: int


class WrapperReader:
    """What one load knows of the rows that are not plain."""

    def __init__(self, records: Records, read_arrays: ReadArrays) -> None:
        self._records, self._read_arrays = records, read_arrays
        self._examined: set[int] = set()
        self._outlines: dict[int, _Outline] = {}
        self._others: set[int] = set()
        self._unpickled: dict[bytes, tuple[torch.Tensor, dict[str, int]] | None] = {}

    def examine(self, reads: Iterable[Read]) -> None:
        """Reads the headers of these rows in one go."""
        keys = {r.row.number: r.key for r in reads if r.row.number not in self._examined}
        if not keys:
            return
        found = self._records.checkpoint.open_wrappers(list(keys))
        self._others |= found.others
        for row, (outline, first_row) in found.outlines.items():
            # The layers of a model have equal outlines.
            if outline not in self._unpickled:
                self._unpickled[outline] = self._unpickle(outline, keys[row])
            if (unpickled := self._unpickled[outline]) is None:
                self._others.add(row)
            else:
                self._outlines[row] = _Outline(*unpickled, found.inner, first_row)
        self._examined.update(keys)

    def _unpickle(self, outline: bytes, key: str) -> tuple[torch.Tensor, dict[str, int]] | None:
        """Returns None unless the stand-ins are exactly the wrapper's inner tensors."""
        try:
            stand_ins, wrapper = self._records.unpickled(outline, key)
            # As unpickled it claims the CPU, and its operators may compare that with its tensors'.
            wrapper = kinds.with_leaves(wrapper, lambda leaf: leaf)
            inner = kinds.inner_tensors(wrapper)
        except CheckpointError:
            raise
        except Exception:
            # The class needs its tensors' values to be rebuilt.
            return None
        storages = {
            id(stand_in.untyped_storage()): (n, stand_in) for n, stand_in in enumerate(stand_ins)
        }
        positions = {}
        for path, leaf in inner.items():
            if leaf.is_meta:
                position, stand_in = storages.get(id(leaf.untyped_storage()), (0, None))
                if stand_in is None or _geometry(stand_in) != _geometry(leaf):
                    return None
                positions[path] = position
        return (wrapper, positions) if len({*positions.values()}) == len(stand_ins) else None

    def is_plain(self, read: Read) -> bool:
        return read.row.number not in self._outlines and read.row.number not in self._others

    def outline_of(self, read: Read) -> torch.Tensor | None:
        outline = self._outlines.get(read.row.number)
        return None if outline is None else outline.wrapper

    def likeness_of(self, read: Read) -> torch.Tensor:
        """Returns a chunk's outline, or the chunk itself if it has none."""
        outline = self.outline_of(read)
        return self.chunk_of(read) if outline is None else outline

    def chunk_of(self, read: Read) -> torch.Tensor:
        """Reads all of a chunk that is not plain into host memory."""
        if (outline := self._outlines.get(read.row.number)) is None:
            return self._records.chunk_of(read)
        chunk = allocated(outline.wrapper, torch.device("cpu"))
        self._read_arrays(outline.inner, _inner_reads(read.key, chunk, outline))
        return chunk

    def check(self, reads: list[Read]) -> None:
        """Raises if a wrapper cannot be resharded, as far as that shows before it is read."""
        self.examine(reads)
        for target, own in _by_target(reads):
            if self._is_resharded(target, own):
                resharder = Resharder(own[0].key, target)
                for read in own:
                    if (outline := self.outline_of(read)) is not None:
                        resharder.check(part_of(read, outline))

    @torch.no_grad()
    def read(self, reads: list[Read], casts: LossyCasts) -> None:
        """Holds at most one chunk and one plain copy of one target at a time."""
        self.check(reads)
        in_place: dict[_native.Checkpoint, list[Read]] = collections.defaultdict(list)
        for target, own in _by_target(reads):
            key, outline = own[0].key, self._outlines.get(own[0].row.number)
            if self._is_resharded(target, own):
                resharder = Resharder(key, target)
                for read in own:
                    resharder.copy(part_of(read, self.chunk_of(read)))
            elif target.shape != tuple(own[0].sizes) or self.is_plain(own[0]):
                casts.copy(key, target, self._assembled(target, own, casts))
            elif outline is not None and wrappers.are_alike(target, outline.wrapper):
                in_place[outline.inner] += _inner_reads(key, target, outline)
            else:
                casts.copy(key, target, self.chunk_of(own[0]), own[0].offsets)
        for inner, inner_reads in in_place.items():
            self._read_arrays(inner, inner_reads)

    def _is_resharded(self, target: torch.Tensor, reads: list[Read]) -> bool:
        """Whether it is filled from boxes of chunks that are, or may be, of its own class."""
        first, outlines = reads[0], [self.outline_of(read) for read in reads]
        if any(map(self.is_plain, reads)):
            return False
        if any(type(outline) not in (type(target), type(None)) for outline in outlines):
            return False
        chunk = target if outlines[0] is None else outlines[0]
        return not target.shape == tuple(first.sizes) == chunk.shape

    def _assembled(
        self, target: torch.Tensor, reads: list[Read], casts: LossyCasts
    ) -> torch.Tensor:
        """A wrapper converts its values all at once, since a scale may depend on all of them."""
        dtype = arrays.DTYPES.get(reads[0].row.dtype or "", target.dtype)
        plain = torch.empty(target.shape, dtype=dtype, device=target.device)
        if sum(math.prod(read.sizes) for read in reads) < plain.numel():
            casts.copy(reads[0].key, plain, target)
        boxes = [r._replace(target=arrays.narrow(plain, r.place, r.sizes)) for r in reads]
        self._read_arrays(self._records.checkpoint, boxes)
        return plain


def allocated(outline: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Returns a wrapper like `outline` over memory of its own."""

    def allocate(leaf: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(leaf, device=device) if leaf.is_meta else leaf.to(device, copy=True)

    return kinds.with_leaves(outline, allocate)


def part_of(read: Read, chunk: torch.Tensor) -> Part:
    return Part(chunk, read.offsets, read.place, read.sizes)


def _geometry(array: torch.Tensor) -> tuple[object, ...]:
    return array.dtype, array.shape, array.stride(), array.storage_offset()


def _by_target(reads: Sequence[Read]) -> list[tuple[torch.Tensor, list[Read]]]:
    groups: dict[tuple[str, int], tuple[torch.Tensor, list[Read]]] = {}
    for read in reads:
        assert read.target is not None
        groups.setdefault((read.key, id(read.target)), (read.target, []))[1].append(read)
    return list(groups.values())


def _inner_reads(key: str, target: torch.Tensor, outline: _Outline) -> list[Read]:
    """Copies the scalars that the outline holds, and lists the reads of the other inner tensors."""
    reads = []
    for path, (own, stored) in wrappers.paired(target, outline.wrapper).items():
        if path in outline.positions:
            row = outline.inner.row(outline.first_row + outline.positions[path])
            assert row is not None
            reads.append(Read(key, row, (0,) * own.dim(), own.shape, own))
        else:
            own.copy_(stored)
    return reads
