"""Avoids sending a plan that the coordinator already has, since DCP exchanges them at every save.

A rank leaves its plan out only if the coordinator's last reply said that it holds that very plan.
Any change gives another digest, and so the plan is sent.
"""

import collections
import functools
import weakref
from typing import Any, NamedTuple

import torch.distributed as dist

from dcpfast._io.plans import GlobalPlan, RankPlan
from dcpfast.errors import CheckpointError

# A job may save its model and its optimizer in turn, so several plans are kept. The coordinator
# keeps one more than it promises, in case a save fails before the ranks hear of what it dropped.
_PROMISED = 3
_KEPT = _PROMISED + 1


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
        self._plan = self._plan or RankPlan.with_digest(self.digest)
        if self._plan is None:
            raise CheckpointError(
                "a rank left out a save plan that the coordinator does not have. Save again, or "
                "pass enable_plan_caching=False if the coordinator changes from save to save"
            )
        return self._plan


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
            return _plan_alone(plans[0], to_lowest_rank), None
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


@functools.lru_cache(maxsize=_PROMISED)
def _plan_alone(plan: RankPlan, to_lowest_rank: bool) -> GlobalPlan:
    return GlobalPlan.of([plan], to_lowest_rank)


_by_group: "weakref.WeakKeyDictionary[dist.ProcessGroup, PlanCache]" = weakref.WeakKeyDictionary()
_without_group = PlanCache()
