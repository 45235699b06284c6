"""Passes what one rank has read and verified to the others that need it.

Each row of a grid takes a share of a set of tensors. Its ranks read that in slabs, and deal each
other their boxes; a rank that is a row by itself reads it straight into place, in stages. The
shares go around the rings while the later stages are read. Every rank works out the same schedule,
and keeps to it whatever fails.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

import torch

from dcpfast._compat import Boxed
from dcpfast._io.batches import batches
from dcpfast._io.reads import Read
from dcpfast._tensors import arrays, devices
from dcpfast._tensors.casts import LossyCasts
from dcpfast._tensors.copies import copy_bits, piece_limit, typed
from dcpfast._tensors.moves import overlap, part_within, volume
from dcpfast._tensors.shards import Box, Shard
from dcpfast.training.load.grids import Cut, Position
from dcpfast.training.load.keymap import Target
from dcpfast.training.load.links import Link, Message, messages, room_for
from dcpfast.training.load.saved.contents import Saved

_BATCH_BYTES = 32 << 20
"""What a rank of a row reads at once."""


class Member(NamedTuple):
    """A tensor of a set."""

    target: Target
    shards: list[Shard]
    hulls: list[Box]
    """What this rank would read to fill the shards. All ranks of a grid have the same."""
    form: int
    """The place of its boxes in a `Cut`."""

    @property
    def size(self) -> int:
        return volume(self.hulls) * self.target[1].dtype.itemsize


class _Slab(NamedTuple):
    """A box that one rank of a row reads for all."""

    member: Member
    box: Box
    dtypes: list[torch.dtype]
    """The stored one, and then the live one if that is another. Its reader has a copy in each."""

    @property
    def size(self) -> int:
        return sum(room_for(self.box.sizes.numel() * dtype.itemsize) for dtype in self.dtypes)


class _Batch(NamedTuple):
    """Slabs in their reader's memory."""

    slabs: list[tuple[_Slab, list[torch.Tensor]]]
    reads: list[Read]


class _Stage(NamedTuple):
    """Neighbours in a share that are read into place together."""

    members: list[Member]
    reads: list[Read]


_Sized = TypeVar("_Sized", Member, _Slab)


class Passing:
    """Making one checks and allocates all that it needs, and changes no tensor.

    Attributes:
        first_reads: What this rank must have done before `run`.
    """

    def __init__(
        self, saved: Saved, link: Link, rank: int, sets: list[tuple[list[Member], Position]]
    ) -> None:
        self._saved, self._link, self._rank, self._casts = saved, link, rank, LossyCasts()
        filled = [(own.target[0], *shard) for one, _ in sets for own in one for shard in own.shards]
        for key, box, tensor in filled:
            arrays.check_shape(tensor, box.sizes, key, "reads")
        self._filled = [tensor for *_, tensor in filled]
        arrays.checked_spans(self._filled, (key for key, *_ in filled))
        self.first_reads, self._steps = list[Read](), list[Callable[[], None]]()
        for members, position in sets:
            shares = _divided(members, position.ring_size)
            own, later = shares[position.index_in_ring], []
            if len(position.row) == 1:
                first, *later = self._stages_of(own)
                self.first_reads += first.reads
            else:
                self._plan_deals(own, position.row)
            if position.ring_size > 1:
                self._steps.append(functools.partial(self._circulate, shares, position, later))

    @torch.inference_mode()
    def run(self) -> None:
        """A collective."""
        # As copy_ would, so that autograd notices if it has saved one of them.
        torch.autograd.graph.increment_version(self._filled)
        steps, self._steps = self._steps, []
        with self._link.opened():
            for step in steps:
                step()
        self._casts.warn(self._saved.path)
        self._saved.load.casts.warn(self._saved.path)

    def _stages_of(self, share: list[Member]) -> list[_Stage]:
        limit = max(sum(map(_size_of, share)) // self._link.stages, self._saved.load.least_batch)
        return [
            _Stage(members, self._saved.reads_for(member.target for member in members))
            for members in batches(share, _size_of, limit)
        ]

    def _plan_deals(self, share: list[Member], row: dict[int, Cut]) -> None:
        bounds = [_bounds(itertools.chain(*boxes)) for boxes in zip(*row.values(), strict=True)]
        slabs = [slab for member in share for slab in self._slabs_of(member, bounds[member.form])]
        of_ranks = (batches(own, _size_of, _BATCH_BYTES) for own in _divided(slabs, len(row)))
        for turn in itertools.zip_longest(*of_ranks, fillvalue=list[_Slab]()):
            by_rank = dict(zip(row, turn, strict=True))
            own = self._placed(by_rank[self._rank])
            self._steps.append(functools.partial(self._deal, own, by_rank, row))

    def _slabs_of(self, member: Member, bounds: Box | None) -> Iterator[_Slab]:
        """Nothing is read beyond the `bounds` of the row's boxes."""
        key, tensor = member.target
        entry = self._saved.entries[key]
        assert entry is not None
        dtypes = [*dict.fromkeys([entry.dtype, tensor.dtype])]
        for hull in filter(None, (bounds and overlap(hull, bounds) for hull in member.hulls)):
            for start, sizes in arrays.pieces(hull.sizes, min(map(piece_limit, dtypes))):
                offsets = map(sum, zip(hull.offsets, start, strict=True))
                yield _Slab(member, Box(torch.Size(offsets), torch.Size(sizes)), dtypes)

    @functools.cached_property
    def _memory(self) -> torch.Tensor:
        return self._link.memory(_BATCH_BYTES)

    def _placed(self, slabs: list[_Slab]) -> _Batch:
        placed, targets, end = [], [], 0
        for slab in slabs:
            copies = []
            for dtype in slab.dtypes:
                copies.append(typed(self._memory, end, dtype, slab.box.sizes))
                end += room_for(copies[-1].nbytes)
            placed.append((slab, copies))
            key, live = slab.member.target
            targets.append((key, Boxed(live.shape, copies[0].dtype, {slab.box.offsets: copies[0]})))
        return _Batch(placed, self._saved.reads_for(targets))

    def _deal(self, own: _Batch, by_rank: dict[int, list[_Slab]], row: dict[int, Cut]) -> None:
        """Each rank of the row reads a batch, and gives every rank its boxes of that."""
        link, ranks = self._link, [*row]

        def given_to(rank: int) -> Iterator[torch.Tensor]:
            for slab, copies in own.slabs:
                parts = (overlap(slab.box, box) for box in row[rank][slab.member.form])
                yield from (part_within(Shard(slab.box, copies[-1]), at) for at in parts if at)

        def taken_from(rank: int) -> Iterator[torch.Tensor]:
            for slab in by_rank[rank]:
                parts = ((shard, overlap(slab.box, shard.box)) for shard in slab.member.shards)
                yield from (part_within(shard, at) for shard, at in parts if at)

        with link.keeping_errors():
            if not link.has_failed:
                self._read(own)
                for target, source in zip(
                    taken_from(self._rank), given_to(self._rank), strict=True
                ):
                    copy_bits(target, source)
        index = ranks.index(self._rank)
        for step in range(1, len(ranks)):
            to_rank, from_rank = ranks[(index + step) % len(ranks)], ranks[index - step]
            both = messages(given_to(to_rank)), messages(taken_from(from_rank))
            for pair in itertools.zip_longest(*both, fillvalue=Message()):
                out, into = map(link.parcel, pair, link.buffers)
                link.pack(out)
                with link.exchanging(out, to_rank, into, from_rank):
                    pass
                link.unpack(into)

    def _read(self, batch: _Batch) -> None:
        self._saved.fill(batch.reads)
        for slab, (stored, *others) in batch.slabs:
            for cast in others:
                self._casts.copy(slab.member.target[0], cast, stored)

    def _circulate(
        self, shares: list[list[Member]], position: Position, unread: list[_Stage]
    ) -> None:
        """Takes one message from each rank around the ring, and then the next."""
        link, index = self._link, position.index_in_ring
        with self._reading(unread) as once_read:
            of_ranks = [
                messages(part for own in map(once_read, one) for _, part in own.shards)
                for one in shares
            ]
            for turn in itertools.zip_longest(*of_ranks, fillvalue=Message()):
                link.pack(out := link.parcel(turn[index], link.buffers[0]))
                for hop in range(1, position.ring_size):
                    into = link.parcel(turn[index - hop], link.buffers[hop % 2])
                    with link.exchanging(out, position.next_rank, into, position.previous_rank):
                        if hop > 1:
                            link.unpack(out)
                    out = into
                link.unpack(out)

    @contextlib.contextmanager
    def _reading(self, stages: list[_Stage]) -> Iterator[Callable[[Member], Member]]:
        """Reads the stages on another thread. Yields a function that waits for a member's stage."""
        link, readings = self._link, dict[int, Future[None]]()
        shards = (shard for stage in stages for member in stage.members for shard in member.shards)
        in_use = devices.with_streams(part.device for _, part in shards)
        streams = {device: devices.current_stream(device) for device in in_use}

        def read(stage: _Stage) -> None:
            with torch.inference_mode(), devices.using(streams):
                if not link.has_failed:
                    self._saved.fill(stage.reads)

        def once_read(member: Member) -> Member:
            if reading := readings.get(id(member)):
                with link.keeping_errors():
                    reading.result()
            return member

        with self._saved.load.in_background() as reader:
            with link.keeping_errors():
                for stage in stages:
                    readings |= dict.fromkeys(map(id, stage.members), reader.submit(read, stage))
            yield once_read


def _size_of(item: Member | _Slab) -> int:
    return item.size


def _divided(items: Sequence[_Sized], count: int) -> list[list[_Sized]]:
    """Cuts them into stretches of about equal size, since neighbours are neighbours on disk."""
    shares: list[list[_Sized]] = [[] for _ in range(count)]
    total = sum(sizes := [*map(_size_of, items)])
    for item, size, end in zip(items, sizes, itertools.accumulate(sizes), strict=True):
        shares[(end - size // 2) * count // (total + 1)].append(item)
    return shares


def _bounds(boxes: Iterable[Box]) -> Box | None:
    """Returns the smallest box that holds their elements, if they have any."""
    if not (full := [box for box in boxes if box.sizes.numel()]):
        return None
    starts = [*map(min, zip(*(box.offsets for box in full), strict=True))]
    ends = map(max, zip(*(map(int.__add__, *box) for box in full), strict=True))
    return Box(torch.Size(starts), torch.Size(map(int.__sub__, ends, starts)))
