"""What a process group remembers of its last saves, so that an unchanged plan is not sent again.

A rank leaves its plan out only if the coordinator's last reply said that it holds that very plan.
Any change gives another digest, and so is sent.
"""

import collections
import uuid
import weakref
from typing import Any, NamedTuple

import torch.distributed as dist

from .. import _native
from ._packed import Body, unpack_mappings

# A job may save its model and its optimizer in turn, so several plans are kept. The coordinator
# keeps one more than it promises, in case a save fails before the ranks hear of what it dropped.
_PROMISED = 3
_KEPT = _PROMISED + 1


class GlobalPlan(NamedTuple):
    name: str
    bodies: list[Body]
    """Held so that they can be found by their digests."""
    table: _native.Table
    assigned: list[bytes]
    mappings: dict[str, Any]

    @staticmethod
    def of(bodies: list[Body], to_lowest_rank: bool) -> "GlobalPlan":
        table, assigned = _native.plan_save([body.table for body in bodies], to_lowest_rank)
        mappings: dict[str, Any] = {}
        for packed in reversed(dict.fromkeys(body.mappings for body in bodies)):
            mappings.update(unpack_mappings(packed))
        return GlobalPlan(uuid.uuid4().hex, bodies, table, assigned, mappings)


class Receipt(NamedTuple):
    plan: str
    promised: tuple[str, ...]


class Memory:
    def __init__(self) -> None:
        self._plans: collections.OrderedDict[object, GlobalPlan] = collections.OrderedDict()
        self._delivered: dict[str, set[bytes]] = {}

    def global_plan(self, bodies: list[Body], to_lowest_rank: bool) -> tuple[GlobalPlan, Receipt]:
        """On the coordinator."""
        key = to_lowest_rank, tuple(body.digest for body in bodies)
        plan = self._plans.pop(key, None) or GlobalPlan.of(bodies, to_lowest_rank)
        self._plans[key] = plan
        while len(self._plans) > _KEPT:
            self._plans.popitem(last=False)
        return plan, Receipt(plan.name, tuple(p.name for p in self._plans.values())[-_PROMISED:])

    def take_delivery(self, digest: bytes) -> bool:
        """Whether the coordinator has this plan. After a save that fails, it is sent again."""
        holders = [digests for digests in self._delivered.values() if digest in digests]
        for digests in holders:
            digests.remove(digest)
        return bool(holders)

    def note_delivery(self, digest: bytes, receipt: Receipt) -> None:
        self._delivered = {plan: self._delivered.get(plan, set()) for plan in receipt.promised}
        self._delivered[receipt.plan].add(digest)


_by_group: "weakref.WeakKeyDictionary[dist.ProcessGroup, Memory]" = weakref.WeakKeyDictionary()
_without_group = Memory()


def of_group(group: dist.ProcessGroup | None) -> Memory:
    """None stands for the default group."""
    group = group or (dist.group.WORLD if dist.is_initialized() else None)
    return _without_group if group is None else _by_group.setdefault(group, Memory())
