"""Finds weights that ranks hold under one name with different values, and keeps each rank's."""

import collections
import math
import operator
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import torch

from dcpfast import _names
from dcpfast._compat import Boxed
from dcpfast._tensors import arrays, kinds
from dcpfast._tensors.copies import on_host
from dcpfast._tensors.shards import ShardFinder
from dcpfast.errors import CheckpointError
from dcpfast.training.load import rings
from dcpfast.training.load.rings import long_digest
from dcpfast.training.save.snapshot import Elsewhere, Snapshot
from dcpfast.training.state import schema, trees
from dcpfast.training.state.digests import digest_of_samples

_HEAD_SIZE = 256


class Place(NamedTuple):
    """What replicas have in common: a parameter's weight or its state, and which boxes of it."""

    name: str
    is_state: bool
    boxes: Hashable


Outline = dict[bytes, tuple[bytes, bytes]]
"""For each layout of tensors, by a digest of it and of their names: digests of the rank's boxes of
them, and of its samples."""


class Samples(NamedTuple):
    """One rank's."""

    digests: dict[Place, bytes]
    heads: dict[Place, bytes]
    """The signs of each matrix's first elements, which tell two stages' weights from replicas."""
    outline: Outline | None = None


Owners = dict[str, dict[Place, int]]
"""For each parameter whose replicas differ, the rank that saves each place under the usual key."""


class Places:
    def __init__(self) -> None:
        self._finder = ShardFinder()

    def of(self, name: str, is_state: bool, tensor: torch.Tensor) -> Place:
        if not kinds.is_distributed(tensor):
            return Place(name, is_state, None if is_state else tuple(tensor.shape))
        boxes = (box for box, _ in self._finder.shards(name, tensor)[1])
        return Place(name, is_state, tuple((*box.offsets, *box.sizes) for box in boxes))


def samples_of(snapshot: Snapshot, world_size: int, has_digests: bool) -> Samples:
    places, heads, layout_of = Places(), {}, rings.Layouts().of
    layouts: dict[Place, tuple[Hashable, torch.Size]] = {}
    tensors: dict[Place, list[tuple[str, torch.Tensor]]] = collections.defaultdict(list)
    for name, path, tensor in replicated_in(snapshot, world_size):
        place, leaves = places.of(name, path is not None, tensor), kinds.leaves(tensor)
        for leaf in filter(kinds.is_array, leaves):
            arrays.checked_storage(leaf, name)
        if has_digests:
            tensors[place] += ((trees.key_of(path or ()), leaf) for leaf in leaves if leaf.numel())
            layouts.setdefault(place, (layout_of(tensor), tensor.shape))
        for leaf in leaves[:1] if path is None else ():
            if kinds.is_array(leaf) and leaf.dim() > 1 and leaf.is_floating_point():
                count = min(_HEAD_SIZE, leaf.numel()) if leaf.is_contiguous() else 0
                heads[place] = bytes((on_host(leaf.as_strided([count], [1])).float() > 0).tolist())
    digests = {place: digest_of_samples(own) for place, own in tensors.items()}
    return Samples(digests, heads, _outline(digests, layouts))


def _outline(
    digests: dict[Place, bytes], layouts: dict[Place, tuple[Hashable, torch.Size]]
) -> Outline | None:
    by_layout = collections.defaultdict(list)
    for place, (layout, shape) in layouts.items():
        by_layout[layout].append(((place.name, place.is_state, shape), place.boxes, digests[place]))
    if rings.IRREGULAR in by_layout:
        return None
    outline = {}
    for layout, members in by_layout.items():
        names, boxes, values = zip(*members, strict=True)
        outline[long_digest((layout, names))] = long_digest(boxes), long_digest(values)
    return outline


def are_all_equal(outlines: list[Outline | None]) -> bool:
    """Whether the outlines alone show that no two replicas differ."""
    values: dict[tuple[bytes, bytes], bytes] = {}
    return all(
        outline is not None
        and outline.keys() == (outlines[0] or {}).keys()
        and all(values.setdefault((it, boxes), own) == own for it, (boxes, own) in outline.items())
        for outline in outlines
    )


def replicated_in(
    snapshot: Snapshot, world_size: int
) -> Iterator[tuple[str, trees.Path | None, torch.Tensor]]:
    """Yields what other ranks may hold too. A weight's path is None, unlike that of its state."""

    def is_unique(name: str, tensor: torch.Tensor) -> bool:
        if snapshot.shard_counts.get(name) == world_size and isinstance(tensor, Boxed):
            return True
        return rings.is_on_one_rank_only(tensor, world_size)

    for name, weight in snapshot.weights.items():
        if not is_unique(name, weight):
            yield name, None, weight
    for name, tree in snapshot.optimizer_state.items():
        for path, leaf in tree.leaves.items():
            if is_sampled(snapshot, name, leaf) and not is_unique(name, leaf):
                yield name, path, leaf


def is_sampled(snapshot: Snapshot, name: str, leaf: object) -> bool:
    """Whether a leaf of a parameter's optimizer state is compared here. Any other must be equal."""
    if kinds.is_distributed(leaf) or isinstance(leaf, Elsewhere):
        return True
    weight: object = snapshot.weights.get(name)
    is_sharded = (
        weight.is_distributed if isinstance(weight, Elsewhere) else kinds.is_distributed(weight)
    )
    return isinstance(leaf, torch.Tensor) and leaf.dim() > 0 and not is_sharded


def find_owners(of_ranks: list[Samples]) -> Owners:
    _check_related(of_ranks)
    first: dict[Place, tuple[int, bytes]] = {}
    owners: Owners = {}
    for rank, samples in enumerate(of_ranks):
        for place, digest in samples.digests.items():
            if first.setdefault(place, (rank, digest))[1] != digest:
                owners[place.name] = {}
    for place, (rank, _) in first.items():
        if place.name in owners:
            owners[place.name][place] = rank
    return owners


def _check_related(of_ranks: list[Samples]) -> None:
    """Refuses ranks that have nothing in common but names. They are stages, not replicas."""
    first: dict[Place, tuple[int, bytes]] = {}
    for rank, samples in enumerate(of_ranks):
        others = {place: first.setdefault(place, (rank, it)) for place, it in samples.heads.items()}
        shared = [(p, other, head) for p, (other, head) in others.items() if other != rank and head]
        if shared and all(_are_unrelated(head, samples.heads[place]) for place, _, head in shared):
            key = trees.key_of(schema.weight_path(shared[0][0].name))
            raise CheckpointError(
                f"ranks {shared[0][1]} and {rank} have different weights under one name, {key!r}, "
                "and no weight in common. Give each pipeline stage's parameters names of their "
                "own; start replicas from the same weights",
                key=key,
            )


def _are_unrelated(first: bytes, second: bytes) -> bool:
    """Independent weights agree in half of their signs, within three standard deviations."""
    if len(first) != len(second):
        return False
    agreement = sum(map(operator.eq, first, second)) / len(first)
    return agreement < min(0.5 + 1.5 / math.sqrt(len(first)), 0.8)


def warning_for(owners: Owners) -> str:
    return (
        f"ranks hold different values for {_names.listed(owners, 3)}, or for the optimizer's state "
        "of it. Each rank's is saved, but only this world size resumes with them all, and other "
        "tools see one rank's. If they are experts, give each rank's a name of its own"
    )
