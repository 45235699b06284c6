"""Finds the ranks that hold the same parts of the same tensors, and divides those among them."""

import collections
import dataclasses
import hashlib
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch

from dcpfast._compat import DTensor
from dcpfast._tensors import kinds
from dcpfast._tensors.shards import ShardFinder

# Less than this is not worth dividing.
LEAST_BYTES = 256 << 10
IRREGULAR = "boxes"

_Label = TypeVar("_Label")


class Seat(NamedTuple):
    """One rank's place in a ring of the ranks that hold one set of tensors."""

    position: int
    size: int
    previous_rank: int
    next_rank: int


Seats = dict[bytes, Seat]
"""By the digests of the sets that other ranks hold too, in an order that all ranks share."""


def long_digest(value: object) -> bytes:
    return hashlib.blake2b(repr(value).encode(errors="backslashreplace"), digest_size=16).digest()


class Layouts:
    def __init__(self) -> None:
        self._meshes: dict[Hashable, int] = {}

    def of(self, tensor: torch.Tensor) -> Hashable:
        """Unless it is `IRREGULAR`, two ranks have equal boxes of all such tensors, or of none."""
        if isinstance(tensor, DTensor):
            # Two meshes of one shape may give a rank different coordinates.
            mesh = tensor.device_mesh
            return self._meshes.setdefault(mesh, len(self._meshes)), mesh.shape, tensor.placements
        return IRREGULAR if kinds.is_distributed(tensor) else None


def is_on_one_rank_only(tensor: torch.Tensor, world_size: int) -> bool:
    return (
        isinstance(tensor, DTensor)
        and tensor.device_mesh.size() == world_size
        and not any(placement.is_replicate() for placement in tensor.placements)
    )


@dataclasses.dataclass
class Held(Generic[_Label]):
    label: _Label
    tensor: torch.Tensor
    size: int
    """Of this rank's part, in bytes."""


def sets_of(
    tensors: Iterable[tuple[_Label, Hashable, torch.Tensor]],
) -> dict[bytes, list[Held[_Label]]]:
    """Sorts tensors, each with a label and a kind, into sets that other ranks may hold as a whole.

    A set's digest is equal on two ranks if its labels, dtypes and boxes are.
    """
    finder, held, described = (
        ShardFinder(),
        collections.defaultdict(list),
        collections.defaultdict(list),
    )
    layout_of = Layouts().of
    for label, kind, tensor in tensors:
        boxes = [(*box.offsets, *box.sizes) for box, _ in finder.shards(str(label), tensor)[1]]
        where = kind, layout_of(tensor)
        held[where].append(Held(label, tensor, sum(leaf.nbytes for leaf in kinds.leaves(tensor))))
        described[where].append((label, tensor.dtype, boxes))
    return {
        long_digest(described[where]): members
        for where, members in held.items()
        if sum(it.size for it in members) >= LEAST_BYTES
    }


def assign_seats(digests_by_rank: Sequence[Iterable[bytes]]) -> list[Seats]:
    holders = collections.defaultdict(list)
    for rank, digests in enumerate(digests_by_rank):
        for digest in digests:
            holders[digest].append(rank)
    seats: list[Seats] = [{} for _ in digests_by_rank]
    for digest, ring in holders.items():
        for position, rank in enumerate(ring if len(ring) > 1 else ()):
            neighbours = ring[position - 1], ring[(position + 1) % len(ring)]
            seats[rank][digest] = Seat(position, len(ring), *neighbours)
    return seats


def divided(members: list[Held[_Label]], count: int) -> list[list[Held[_Label]]]:
    """Cuts a set into stretches of about equal size, since neighbours are neighbours on disk."""
    shares: list[list[Held[_Label]]] = [[] for _ in range(count)]
    total = sum(it.size for it in members)
    for member, end in zip(members, itertools.accumulate(it.size for it in members), strict=True):
        shares[(end - member.size // 2) * count // (total + 1)].append(member)
    return shares
