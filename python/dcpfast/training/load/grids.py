"""Arranges the ranks that need the same stored bytes in grids.

The ranks of a *ring* hold equal boxes of a set of tensors. Those of a *row* hold different boxes
that are cut from the same bytes, as column shards are. Under DDP a grid is one ring, and under
tensor parallelism alone it is one row.
"""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dcpfast._tensors.shards import Box

_LONGEST_ROW = 64
"""Each rank of a row knows the boxes of all the others, and talks to them all."""

Cut = tuple[tuple[Box, ...], ...]
"""For each form of tensor in a set, a rank's boxes."""


class Offer(NamedTuple):
    cuts: dict[bytes, Cut]
    """By the names of the sets that other ranks may need too."""
    has_device_link: bool


class Position(NamedTuple):
    """One rank's place in a grid."""

    row: dict[int, Cut]
    """By rank."""
    index_in_ring: int
    ring_size: int
    previous_rank: int
    next_rank: int


class Part(NamedTuple):
    """What one rank does in the passing."""

    positions: dict[bytes, Position]
    """By the names of the sets that others do need, in an order that all ranks share."""
    uses_devices: bool
    """The same on all ranks."""


def share_out(offers: Sequence[Offer]) -> Sequence[Part | None]:
    """Returns each rank's part, or None for all if no rank has offered anything."""
    holders: dict[bytes, dict[Cut, list[int]]] = collections.defaultdict(dict)
    for rank, offer in enumerate(offers):
        for name, cut in offer.cuts.items():
            holders[name].setdefault(cut, []).append(rank)
    if not holders:
        return [None] * len(offers)
    positions: list[dict[bytes, Position]] = [{} for _ in offers]
    for name, rings in holders.items():
        for rank, position in itertools.chain(*map(_positions_in, _grids(rings))):
            positions[rank][name] = position
    uses_devices = any(positions) and all(offer.has_device_link for offer in offers)
    return [Part(own, uses_devices) for own in positions]


def _grids(rings: dict[Cut, list[int]]) -> Iterator[dict[Cut, list[int]]]:
    """The rings of a grid have one size."""
    by_size = collections.defaultdict(list)
    for cut, ring in rings.items():
        by_size[len(ring)].append((cut, ring))
    for size, alike in by_size.items():
        for start in range(0, len(alike), _LONGEST_ROW):
            if size * len(grid := dict(alike[start : start + _LONGEST_ROW])) > 1:
                yield grid


def _positions_in(grid: dict[Cut, list[int]]) -> Iterator[tuple[int, Position]]:
    for index, ranks in enumerate(zip(*grid.values(), strict=True)):
        row = dict(zip(ranks, grid, strict=True))
        for ring in grid.values():
            neighbours = ring[index - 1], ring[(index + 1) % len(ring)]
            yield ring[index], Position(row, index, len(ring), *neighbours)
