"""Keeps each rank's copy of the values, tensors and shards that differ between ranks.

DCP takes all that has one key and one place for equal, and writes any one rank's. So each rank
sends digests with its plan, and the coordinator's reply names the keys that differ. A rank then
writes its copy of those under `dcpfast.ranks.`, and the core gives that back under the usual key.
"""

import contextlib
import functools
import marshal
import math
import warnings
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.planner import SavePlan

from dcpfast import _native
from dcpfast._compat import Boxed, DTensor, ShardedTensor, ranks_sharing
from dcpfast._compat.dcp import Caller
from dcpfast._compat.dtensor import sharding_of
from dcpfast._io.garbage import collector_paused
from dcpfast._io.native import Entry
from dcpfast._tensors.digest import digest_of, digests_of, exact_digest_of
from dcpfast._tensors.shards import sole_shard
from dcpfast.errors import CheckpointError
from dcpfast.plugin import letters
from dcpfast.plugin.packed import PlanItems, Planned, unpacked_entries
from dcpfast.plugin.planners import is_standard
from dcpfast.plugin.results import Report
from dcpfast.plugin.writes import PlanWrites

_RANKS, _MARK = _native.SCHEMA["RANKS"], _native.SCHEMA["KEPT_BY_RANKS"]
_COORDINATOR = None
Place = tuple[str, tuple[int, ...]]
"""A key, and a shard's offsets. What is whole has none."""


class RankDigests(NamedTuple):
    """What one rank holds that others may hold too. It takes about twelve bytes a key."""

    places: bytes
    digests: bytes

    @staticmethod
    def of(digests: dict[Place, bytes]) -> "RankDigests":
        # Version 2 writes equal lists as equal bytes.
        return RankDigests(
            zlib.compress(marshal.dumps([*digests], 2), 1), b"".join(digests.values())
        )

    def unpack(self) -> dict[Place, bytes]:
        places = marshal.loads(zlib.decompress(self.places))
        return {place: self.digests[8 * n : 8 * n + 8] for n, place in enumerate(places)}


def _place_of(row: Planned) -> Place:
    return row.key, () if row.box is None or row.is_whole else tuple(map(int, row.box.offsets))


def _state_of(planner: object) -> dict[str, Any]:
    state = getattr(planner, "state_dict", None)
    return state if isinstance(state, dict) else {}


def _compared_rows(rows: list[Planned], state: dict[str, Any], world_size: int) -> list[Planned]:
    """Returns what is whole, and the shards of which another rank may have a replica."""
    by_sharding: dict[object, bool] = {}

    def may_have_replica(tensor: object) -> bool:
        if isinstance(tensor, ShardedTensor):
            return ranks_sharing(tensor) < world_size
        if type(tensor) is not DTensor:
            return type(tensor) is Boxed
        if (sharding := sharding_of(tensor)) not in by_sharding:
            cuts = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
            shards = math.prod(size for placement, size in cuts if not placement.is_replicate())
            by_sharding[sharding] = shards < world_size
        return by_sharding[sharding] and sole_shard(tensor) is not None

    return [
        row
        for row in rows
        if row.is_whole or (may_have_replica(state.get(row.key)) and row.box and all(row.box.sizes))
    ]


@functools.lru_cache(maxsize=1024)
def _digest_of_kind(dtype: torch.dtype, shape: torch.Size) -> int:
    return int.from_bytes(digest_of(f"{dtype}{shape}"), "little")


def _digests(rows: list[Planned], items: PlanItems, planner: Any) -> dict[Place, bytes]:
    """The planner is asked only for what its state lacks, since it may give a thing only once."""
    state, digests, tensors = _state_of(planner), dict[Place, bytes](), dict[Place, torch.Tensor]()
    for row in rows:
        place = _place_of(row)
        if row.box is None:
            # The planner may make this value, or have its own way to serialize it.
            with contextlib.suppress(Exception):
                digests[place] = exact_digest_of(state[row.key])
        elif (tensor := sole_shard(state.get(row.key))) is not None:
            tensors[place] = tensor
        elif type(boxed := state.get(row.key)) is Boxed:
            tensors[place] = boxed.boxes[row.box.offsets]
        elif isinstance(sharded := state.get(row.key), ShardedTensor):
            shards = sharded.local_shards()
            at = [*row.box.offsets]
            tensors[place] = next(one.tensor for one in shards if one.metadata.shard_offsets == at)
        if place not in digests and place not in tensors:
            digests[place] = digest_of(planner.resolve_data(items.item_at(row.position)))
    of_bytes = digests_of([*tensors.values()])
    for (place, tensor), digest in zip(tensors.items(), of_bytes, strict=True):
        digest ^= _digest_of_kind(tensor.dtype, tensor.shape)
        digests[place] = digest.to_bytes(8, "little")
    return digests


def answer(plans: list[SavePlan]) -> list[SavePlan]:
    """On the coordinator, tells each rank which keys differ, and if it has the first copy."""
    claims: dict[Any, RankDigests] = letters.collect()
    if claims.keys() != set(range(len(plans))):
        return plans
    lowest_with = {claims[rank]: rank for rank in reversed(range(len(plans)))}
    first: dict[Place, tuple[int, bytes]] = {}
    differing: dict[str, bool] = {}
    for rank in sorted(lowest_with.values()):
        for place, digest in claims[rank].unpack().items():
            if digest != first.setdefault(place, (rank, digest))[1]:
                differing[place[0]] = False
    replies = [differing.copy() for _ in plans]
    for (key, _), (rank, _) in first.items():
        if key in differing:
            replies[rank][key] = True
    return [letters.attach(*pair, _COORDINATOR) for pair in zip(plans, replies, strict=True)]


class Replicas:
    """One rank's part in the comparison of one save."""

    def __init__(self, caller: Caller) -> None:
        self._rank, self._world_size = caller.rank, caller.world_size
        self._items, self._compared = PlanItems.of([]), list[Planned]()

    @collector_paused()
    def claim(self, plan: SavePlan, planner: Any) -> SavePlan:
        # A planner that caches plans sends an empty one in place of one that has not changed.
        items = PlanItems.of((plan if getattr(plan, "usable", True) else planner.plan).items)
        rows = _compared_rows(items.rows(), _state_of(planner), self._world_size)
        self._items, self._compared = items, rows
        # Any letters that are still there are of a save that failed.
        letters.collect()
        return letters.attach(plan, RankDigests.of(_digests(rows, items, planner)), self._rank)

    def add_own_copies(self, planned: PlanWrites) -> list[Entry]:
        """Changes the planned writes by the coordinator's reply, and returns the new entries."""
        is_first: dict[str, bool] | None = letters.collect().get(_COORDINATOR)
        if is_first is None:
            warnings.warn(
                "the ranks' states were not compared, so of what differs between them only one "
                "rank's is saved. Use FastWriter on every rank, and have a subclass return the "
                "plans of super().prepare_local_plan and super().prepare_global_plan",
                RuntimeWarning,
                stacklevel=1,
            )
        if not is_first:
            return []
        added, held = [], dict[str, Planned]()
        for row in self._compared:
            if row.key in is_first and held.setdefault(row.key, row) is not row:
                raise CheckpointError(
                    f"replicas of {row.key!r} differ between ranks, and rank {self._rank} has "
                    "several shards of it, of which only one could be kept as its own. Give each "
                    "replica a key of its own. Nothing was committed",
                    key=row.key,
                )
        # A planner's own global step may have cut up what the local plans had.
        for row in planned.items.rows():
            if row.key in held and _place_of(row) != _place_of(held[row.key]):
                del held[row.key]
        if takes_over := is_standard(planned.planner, "create_global_plan", "finish_plan"):
            # DCP shares replicas out, which would leave a blend of the ranks under the usual keys.
            planned.drop(held)
        for key, row in held.items():
            item, (_, offsets) = self._items.item_at(row.position), _place_of(row)
            holder = f"{self._rank}@{'x'.join(map(str, offsets))}" if offsets else self._rank
            added.append(planned.add(f"{_RANKS}.{holder}.{key}", item, as_whole=True))
            if takes_over and is_first[key]:
                added.append(planned.add(key, item, as_whole=False))
        if self._rank == 0:
            added.append(planned.add_mark(f"{_MARK}.{self._world_size}"))
        return added


def with_own_copies(planned: list[Entry], reports: Iterable[Report]) -> list[Entry]:
    """Adds the entries that the ranks have added. The planned ones keep their places."""
    added = [
        entry for report in reports if report.added for entry in unpacked_entries(report.added)
    ]
    if not added:
        return planned
    for key in (entry.key for entry in planned if entry.key.startswith(f"{_RANKS}.")):
        raise CheckpointError(
            f"key {key!r} has the place of a rank's own copy, and the ranks' states differ. "
            "Rename it. Nothing was committed",
            key=key,
        )
    entries = {entry.key: entry for entry in planned}
    # The plan may describe another rank's copy than the one that was written under the usual key.
    for entry in added:
        if entry.key not in entries or _form_of(entries[entry.key]) != _form_of(entry):
            entries[entry.key] = entry
    return [*entries.values()]


def _form_of(entry: Entry) -> object:
    return entry.properties and (entry.properties.dtype, tuple(entry.shape))
