"""Decides which rank writes what, and avoids sending a plan that the coordinator already has.

A rank leaves its plan out only if the coordinator's last reply said that it holds that very plan.
Any change gives another digest, and so the plan is sent.
"""

import collections
import hashlib
import pickle
import uuid
import weakref
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from dcpfast import _native
from dcpfast._io.native import Entry
from dcpfast.errors import CheckpointError

# A job may save its model and its optimizer in turn, so several plans are kept. The coordinator
# keeps one more than it promises, in case a save fails before the ranks hear of what it dropped.
_PROMISED = 3
_KEPT = _PROMISED + 1

_rank_plans: "weakref.WeakValueDictionary[bytes, RankPlan]" = weakref.WeakValueDictionary()


class RankPlan:
    """Everything that one rank could write, packed. Equal plans in a process share one object.

    Attributes:
        table: The rank's keys and boxes.
        paths: Where each key is in the nested state.
        item_types: For DCP's planner, the type of each `WriteItem`.
    """

    def __init__(self, digest: bytes, table: bytes, paths: bytes, item_types: bytes) -> None:
        self.digest, self.table, self.paths, self.item_types = digest, table, paths, item_types

    def __reduce__(self) -> tuple[Any, ...]:
        return _intern, (self.digest, self.table, self.paths, self.item_types)

    @staticmethod
    def of(entries: list[Entry], paths: object, item_types: bytes = b"") -> "RankPlan":
        parts = _native.Table.pack(entries), zlib.compress(pickle.dumps(paths), 1), item_types
        digest = hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()
        return _intern(digest, *parts)

    def unpack_paths(self) -> dict[str, Any]:
        return dict(pickle.loads(zlib.decompress(self.paths)))


def _intern(digest: bytes, table: bytes, paths: bytes, item_types: bytes) -> RankPlan:
    return _rank_plans.setdefault(digest, RankPlan(digest, table, paths, item_types))


class PlanMessage:
    """Carries a rank's plan to another process, or only its digest if the receiver has the plan."""

    def __init__(self, plan: RankPlan, receiver_has_it: bool) -> None:
        self.digest = plan.digest
        self._plan: RankPlan | None = plan
        self._receiver_has_it = receiver_has_it

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | ({"_plan": None} if self._receiver_has_it else {})

    @property
    def plan(self) -> RankPlan:
        # The lookup waits until here, since an error in unpickling would hang the other ranks.
        self._plan = self._plan or _rank_plans.get(self.digest)
        if self._plan is None:
            raise CheckpointError(
                "a rank left out a save plan that the coordinator does not have. Save again, or "
                "pass enable_plan_caching=False if the coordinator changes from save to save"
            )
        return self._plan


class GlobalPlan(NamedTuple):
    name: str
    rank_plans: list[RankPlan]
    """Keeps the ranks' plans alive, so that they can be found by their digests."""
    table: _native.Table
    assigned: list[bytes]
    """For each rank, a bit for each row of its own table, set if it is to write that row."""
    replicas: _native.Replicas
    paths: dict[str, Any]

    @staticmethod
    def of(plans: list[RankPlan], to_lowest_rank: bool) -> "GlobalPlan":
        table, assigned, replicas = _native.plan_save(
            [plan.table for plan in plans], to_lowest_rank
        )
        paths: dict[str, Any] = {}
        for plan in reversed({plan.paths: plan for plan in plans}.values()):
            paths.update(plan.unpack_paths())
        return GlobalPlan(uuid.uuid4().hex, plans, table, assigned, replicas, paths)


def assigned_rows(bits: bytes, count: int) -> Sequence[int]:
    """Unpacks one rank's part of `GlobalPlan.assigned`, for a table of `count` rows."""
    return [n for n in range(min(count, 8 * len(bits))) if bits[n >> 3] >> n % 8 & 1]


class Receipt(NamedTuple):
    """The coordinator's promise to keep certain global plans, and the rank plans in them."""

    plan: str
    promised: tuple[str, ...]


class PlanCache:
    """What one process remembers of the last saves of one process group."""

    def __init__(self) -> None:
        self._plans: collections.OrderedDict[object, GlobalPlan] = collections.OrderedDict()
        self._delivered: dict[str, set[bytes]] = {}

    @staticmethod
    def of_group(group: dist.ProcessGroup | None) -> "PlanCache":
        """Returns the cache of a process group. None stands for the default group."""
        group = group or (dist.group.WORLD if dist.is_initialized() else None)
        return _without_group if group is None else _by_group.setdefault(group, PlanCache())

    def message_for(self, plan: RankPlan) -> PlanMessage:
        """Wraps a plan for sending. Its receipt is used up, so a failed save resends the plan."""
        holders = [digests for digests in self._delivered.values() if plan.digest in digests]
        for digests in holders:
            digests.remove(plan.digest)
        return PlanMessage(plan, receiver_has_it=bool(holders))

    def global_plan(
        self, plans: list[RankPlan], to_lowest_rank: bool
    ) -> tuple[GlobalPlan, Receipt | None]:
        """On the coordinator, joins the ranks' plans or reuses a cached result."""
        if len(plans) == 1:
            # A rank that plans alone must not drop what it has promised to the others.
            return GlobalPlan.of(plans, to_lowest_rank), None
        key = to_lowest_rank, tuple(plan.digest for plan in plans)
        plan = self._plans.pop(key, None) or GlobalPlan.of(plans, to_lowest_rank)
        self._plans[key] = plan
        while len(self._plans) > _KEPT:
            self._plans.popitem(last=False)
        return plan, Receipt(plan.name, tuple(p.name for p in self._plans.values())[-_PROMISED:])

    def note_receipt(self, digest: bytes, receipt: Receipt | None) -> None:
        if receipt is not None:
            self._delivered = {plan: self._delivered.get(plan, set()) for plan in receipt.promised}
            self._delivered[receipt.plan].add(digest)


_by_group: "weakref.WeakKeyDictionary[dist.ProcessGroup, PlanCache]" = weakref.WeakKeyDictionary()
_without_group = PlanCache()
