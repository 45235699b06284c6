"""Finds the tensors whose stored bytes other ranks may need too, so that only one reads them."""

import collections
import hashlib
import math
from collections.abc import Iterable, Iterator

import torch
from torch.distributed.tensor import Replicate

from dcpfast._compat import DTensor
from dcpfast._compat.dtensor import sharding_of
from dcpfast._io.ranks import Ranks
from dcpfast._io.reads import Read
from dcpfast._tensors import arrays, kinds
from dcpfast._tensors.shards import Box, Shard, ShardFinder
from dcpfast.training.load.grids import Cut, Offer, Part
from dcpfast.training.load.keymap import Target
from dcpfast.training.load.links import DeviceLink, Link
from dcpfast.training.load.passing import Member, Passing
from dcpfast.training.load.rank_copies import RankCopies
from dcpfast.training.load.saved.contents import Saved

# Less than this is not worth dividing.
LEAST_BYTES = 256 << 10
_LONGEST_SHARED_RUN = 16 << 20
"""Shards that cut longer runs of stored bytes than this have few blocks in common."""

_Sharded = tuple[Target, list[Shard]]


class SharedReads:
    """Attributes:

    offer: The sets of targets that other ranks may need too. A set has one name on two ranks only
        if it has the same stored tensors, dtypes and hulls on both.
    unshared: The other targets.
    """

    def __init__(self, copies: RankCopies, targets: Iterable[Target], ranks: Ranks) -> None:
        self._ranks, self._saved, self._sets = ranks, copies.saved, dict[bytes, list[Member]]()
        targets, cuts = list(targets), dict[bytes, Cut]()
        candidates = [own for own in _maybe_shared(targets, ranks.size) if copies.is_common(own[0])]
        most = sum(tensor.shape.numel() * tensor.dtype.itemsize for _, tensor in candidates)
        if most >= LEAST_BYTES:
            aliased = _aliased(targets)
            apart = [target for target in candidates if id(target) not in aliased]
            for name, members, cut in _sets_of(apart, self._saved, ranks.size):
                self._sets[name], cuts[name] = members, cut
        shared = {id(member.target) for members in self._sets.values() for member in members}
        self.unshared = [target for target in targets if id(target) not in shared]
        self._device = DeviceLink.device_for(ranks, (tensor for _, tensor in targets))
        self.offer = Offer(cuts, self._device is not None)

    def take_share(self, part: Part) -> list[Read]:
        """Returns what this rank reads first. It checks and allocates what passing needs."""
        sets = [(self._sets.pop(name), position) for name, position in part.positions.items()]
        link: Link
        if part.uses_devices and self._device is not None:
            link = DeviceLink(self._ranks, self._device)
        else:
            link = Link(
                self._ranks, (part for one, _ in sets for own in one for _, part in own.shards)
            )
        self._passing = Passing(self._saved, link, self._ranks.rank, sets)
        unshared = (member.target for members in self._sets.values() for member in members)
        return self._passing.first_reads + self._saved.reads_for(unshared)

    def pass_on(self) -> None:
        """A collective, for when every rank has done those reads."""
        self._passing.run()


def _maybe_shared(targets: list[Target], world_size: int) -> Iterator[Target]:
    """Leaves out a DTensor of which every rank has other rows."""
    has_own_rows: dict[object, bool] = {}
    for target in targets if world_size > 1 else ():
        if isinstance(tensor := target[1], DTensor):
            if (sharding := sharding_of(tensor)) not in has_own_rows:
                dims = {getattr(placement, "dim", None) for placement in tensor.placements}
                has_own_rows[sharding] = dims == {0} and not _may_have_replicas(tensor, world_size)
            if has_own_rows[sharding]:
                continue
        yield target


def _may_have_replicas(tensor: torch.Tensor, world_size: int) -> bool:
    if not isinstance(tensor, DTensor):
        return True
    return Replicate in map(type, tensor.placements) or tensor.device_mesh.size() < world_size


def _aliased(targets: list[Target]) -> set[int]:
    """The ids of those that may share memory with another, whose values a rank would pass on."""
    spans = sorted(
        (leaf.get_device(), leaf.data_ptr(), arrays.span(leaf) * leaf.itemsize, id(target))
        for target in targets
        for leaf in kinds.leaves(target[1])
        if kinds.is_array(leaf) and leaf.numel()
    )
    found, furthest, owner = set[int](), (-2, 0), 0
    for device, start, size, target in spans:
        if (device, start) < furthest and target != owner:
            found |= {target, owner}
        if (device, start + size) > furthest:
            furthest, owner = (device, start + size), target
    return found


def _sets_of(
    targets: list[Target], saved: Saved, world_size: int
) -> Iterator[tuple[bytes, list[Member], Cut]]:
    """Tensors that are sharded alike form a set: two ranks have equal hulls of all, or of none."""
    finder, sets = ShardFinder(), collections.defaultdict[tuple[object, int], list[_Sharded]](list)
    for target in targets:
        key, tensor = target
        shape, shards = finder.shards(key, tensor)
        shards = [Shard(box, kinds.unwrapped(part)) for box, part in shards]
        entry, parts = saved.entries[key], (part for _, part in shards)
        if entry is not None and entry.shape == shape and all(map(kinds.is_array, parts)):
            sharding = (
                sharding_of(tensor) if isinstance(tensor, DTensor) else kinds.is_distributed(tensor)
            )
            sets[sharding, _first_short_dim(saved, key)].append((target, shards))
    for (_, dim), alike in sets.items():
        is_widened = any(
            saved.cuts_chunks(key, box, hull)
            for (key, _), shards in alike
            for box, _ in shards
            if (hull := _widened(box, saved, key, dim)) != box
        )
        if is_widened or _may_have_replicas(alike[0][0][1], world_size):
            name, members, cut = _described(alike, saved, dim if is_widened else None)
            if sum(member.size for member in members) >= LEAST_BYTES:
                yield name, members, cut


def _first_short_dim(saved: Saved, key: str) -> int:
    """From there on, a shard needs some of nearly every block that its neighbours need."""
    entry = saved.entries[key]
    assert entry is not None
    if saved.may_be_subclass(key) or entry.dtype not in arrays.DTYPE_NAMES:
        # Only torch can decode it, and not in slabs.
        return len(entry.shape)
    dim, limit = 1, _LONGEST_SHARED_RUN // entry.dtype.itemsize
    while math.prod(entry.shape[dim:]) > limit:
        dim += 1
    return dim


def _widened(box: Box, saved: Saved, key: str, dim: int | None) -> Box:
    """Returns the box with the whole of every dimension from `dim` on."""
    entry = saved.entries[key]
    if entry is None or dim is None or box.sizes[dim:] == (whole := entry.shape[dim:]):
        return box
    return Box(box.offsets[:dim] + (0,) * len(whole), box.sizes[:dim] + whole)


def _described(
    alike: list[_Sharded], saved: Saved, dim: int | None
) -> tuple[bytes, list[Member], Cut]:
    members, named, forms = [], [], dict[tuple[torch.Size, tuple[Box, ...]], int]()
    for target, shards in alike:
        (key, tensor), boxes = target, tuple(box for box, _ in shards)
        hulls = [*dict.fromkeys(_widened(box, saved, key, dim) for box in boxes)]
        form = forms.setdefault((tensor.shape, boxes), len(forms))
        members.append(Member(target, shards, hulls, form))
        # Not the key, since ranks may each have renamed another to it.
        named.append(
            (saved.numbers[key], tensor.dtype, form, [(*at, *sizes) for at, sizes in hulls])
        )
    name = hashlib.sha256(ascii(named).encode()).digest()
    return name, members, tuple(boxes for _, boxes in forms)
