"""Keeps each rank's copy of the values and unsharded tensors that differ between ranks.

DCP takes all that has one key for equal, and writes any one rank's. So each rank sends digests with
its plan, and the coordinator's reply names the keys that differ. A rank then writes its copy of
those under `dcpfast.ranks.RANK.KEY`, which the core gives back to that rank as `KEY`.
"""

import contextlib
import functools
import marshal
import warnings
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.planner import SavePlan

from dcpfast import _native
from dcpfast._compat.dcp import Caller
from dcpfast._io.garbage import collector_paused
from dcpfast._io.native import Entry
from dcpfast._tensors.digest import digest_of, digests_of
from dcpfast._tensors.shards import sole_shard
from dcpfast.errors import CheckpointError
from dcpfast.plugin import letters
from dcpfast.plugin.packed import PlanItems, unpacked_entries
from dcpfast.plugin.planners import is_standard
from dcpfast.plugin.results import Report
from dcpfast.plugin.writes import PlanWrites

_RANKS, _MARK = _native.SCHEMA["RANKS"], _native.SCHEMA["KEPT_BY_RANKS"]
_COORDINATOR = None


class Claims(NamedTuple):
    """What one rank holds whole. It takes about twelve bytes a key."""

    keys: bytes
    digests: bytes

    @staticmethod
    def of(digests: dict[str, bytes]) -> "Claims":
        # Version 2 writes equal lists as equal bytes.
        return Claims(zlib.compress(marshal.dumps([*digests], 2), 1), b"".join(digests.values()))

    def unpack(self) -> dict[str, bytes]:
        keys = marshal.loads(zlib.decompress(self.keys))
        return {key: self.digests[8 * n : 8 * n + 8] for n, key in enumerate(keys)}


@functools.lru_cache(maxsize=1024)
def _digest_of_kind(dtype: torch.dtype, shape: torch.Size) -> int:
    return int.from_bytes(digest_of(f"{dtype}{shape}"), "little")


@collector_paused()
def _digests(items: PlanItems, planner: Any) -> dict[str, bytes]:
    """The planner is asked only for what its state lacks, since it may give a thing only once."""
    state = getattr(planner, "state_dict", None)
    state = state if isinstance(state, dict) else {}
    digests, tensors = dict[str, bytes](), dict[str, torch.Tensor]()
    for position, key, box, _ in items.rows:
        if box is None:
            # The planner may make this value, or have its own way to serialize it.
            with contextlib.suppress(Exception):
                digests[key] = digest_of(state[key])
        elif (tensor := sole_shard(state.get(key))) is not None:
            tensors[key] = tensor
        if key not in digests and key not in tensors:
            digests[key] = digest_of(planner.resolve_data(items.item_at(position)))
    of_bytes = digests_of([*tensors.values()])
    for (key, tensor), digest in zip(tensors.items(), of_bytes, strict=True):
        digests[key] = (digest ^ _digest_of_kind(tensor.dtype, tensor.shape)).to_bytes(8, "little")
    return digests


def answer(plans: list[SavePlan]) -> list[SavePlan]:
    """On the coordinator, tells the ranks which keys differ, and the lowest rank that has each."""
    claims: dict[Any, Claims] = letters.collect()
    if claims.keys() != set(range(len(plans))):
        return plans
    lowest_with = {claims[rank]: rank for rank in reversed(range(len(plans)))}
    first: dict[str, tuple[int, bytes]] = {}
    owners: dict[str, int] = {}
    for rank in sorted(lowest_with.values()):
        for key, digest in claims[rank].unpack().items():
            owner, expected = first.setdefault(key, (rank, digest))
            if digest != expected:
                owners[key] = owner
    return [letters.attach(plan, owners, _COORDINATOR) for plan in plans]


class Replicas:
    """One rank's part in the comparison of one save."""

    def __init__(self, caller: Caller) -> None:
        self._rank, self._world_size = caller.rank, caller.world_size
        self._whole = PlanItems.of([])

    def claim(self, plan: SavePlan, planner: Any) -> SavePlan:
        # A planner that caches plans sends an empty one in place of one that has not changed.
        items = PlanItems.of((plan if getattr(plan, "usable", True) else planner.plan).items)
        self._whole = items._replace(rows=[row for row in items.rows if row.is_whole])
        # Any letters that are still there are of a save that failed.
        letters.collect()
        return letters.attach(plan, Claims.of(_digests(self._whole, planner)), self._rank)

    def add_own_copies(self, planned: PlanWrites) -> list[Entry]:
        """Changes the planned writes by the coordinator's reply, and returns the new entries."""
        owners: dict[str, int] | None = letters.collect().get(_COORDINATOR)
        if owners is None:
            warnings.warn(
                "the ranks' states were not compared, so of what differs between them only one "
                "rank's is saved. Use FastWriter on every rank, and have a subclass return the "
                "plans of super().prepare_local_plan and super().prepare_global_plan",
                RuntimeWarning,
                stacklevel=1,
            )
        if not owners:
            return []
        added = []
        # A planner's own global step may have made shards of what was whole in the local plans.
        held = owners.keys() - {row.key for row in planned.items.rows if not row.is_whole}
        if takes_over := is_standard(planned.planner, "create_global_plan", "finish_plan"):
            # DCP shares replicas out, which would leave a blend of the ranks under the usual keys.
            planned.drop(held)
        for position, key, _, _ in (row for row in self._whole.rows if row.key in held):
            item = self._whole.item_at(position)
            added.append(planned.add(f"{_RANKS}.{self._rank}.{key}", item))
            if takes_over and owners[key] == self._rank:
                added.append(planned.add(key, item))
        if self._rank == 0:
            added.append(planned.add_value(f"{_MARK}.{self._world_size}", True))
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
    return [*{entry.key: entry for entry in (*planned, *added)}.values()]
