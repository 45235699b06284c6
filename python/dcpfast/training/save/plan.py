"""Decides which rank writes each row. A run that has not changed uses its last plan again."""

import array
import functools
import weakref
from collections.abc import Callable, Container, Hashable
from typing import Any, NamedTuple

from dcpfast._io.garbage import collector_paused
from dcpfast._io.native import Entry
from dcpfast._io.plans import GlobalPlan, RankPlan, assigned_rows
from dcpfast._io.ranks import Ranks
from dcpfast._io.save import new_token
from dcpfast.errors import CheckpointError
from dcpfast.training.save import agreement
from dcpfast.training.save.listing import Differences, Listing
from dcpfast.training.state import schema
from dcpfast.training.state.contents import Item, own_item
from dcpfast.training.state.inventory import Inventory, Snapshot

# A job may save several models in turn.
_PLANS_KEPT = 3
# Replicas must be compared before one rank can stage them for all, which makes the host wait for
# the device. Sparing less than these bytes, or this share of the copies, is not worth that.
_LEAST_SPARED, _LEAST_SHARE = 256 << 10, 1 / 8


class _Share(NamedTuple):
    """The coordinator's reply to one rank's listing."""

    name: str
    assigned: bytes
    holders: bytes
    is_second: bytes
    """For each set of ranks, whether it has a lower one than this."""
    is_divided: bool


class Plan:
    """Making one is a collective.

    Attributes:
        name: It is the same on every rank.
        rows: What this rank writes.
        parts: The numbers of the inventory's parts that are in those.
        is_divided: Whether each rank is to stage only its own rows.
    """

    def __init__(
        self,
        inventory: Inventory,
        differences: Differences,
        ranks: Ranks,
        rank: int,
        seconds: Container[int] = (),
    ) -> None:
        """A rank that plans alone has `ranks` of its own, and keeps its `rank` in the job."""
        self.inventory, self.differences, self.rank = inventory, differences, rank
        listings: list[Listing] = []

        @collector_paused()
        def local() -> tuple[RankPlan, int]:
            listings.append(listing := Listing(inventory, differences, rank, seconds))
            return RankPlan.of(listing.entries, listing.paths), inventory.size

        share = ranks.decide_for_each(local, self._join)
        rows, self.name, self.is_divided = listings.pop().rows, share.name, share.is_divided
        self.rows = [rows[number] for number in assigned_rows(share.assigned, len(rows))]
        self.parts = [*{row.part: None for row in self.rows if row.part is not None}]
        pairs = zip(rows, array.array("I", share.holders), strict=True)
        holders = {row.part: number for row, number in pairs if number and row.part is not None}
        self._seconds = {part for part, number in holders.items() if share.is_second[number - 1]}
        self._holders = holders
        # Two saves may settle it at once, and the ranks of each must agree on what is known.
        self._amended = weakref.WeakKeyDictionary[Ranks, Plan]()

    def _join(self, listings: list[tuple[RankPlan, int]]) -> list[_Share]:
        joined = GlobalPlan.of([plan for plan, _ in listings], to_lowest_rank=False)
        self.table, self.all_paths, replicas = joined.table, joined.paths, joined.replicas
        least = max(_LEAST_SPARED, _LEAST_SHARE * sum(size for _, size in listings))
        is_divided, firsts = replicas.spared_bytes >= least, replicas.first_holders
        return [
            _Share(joined.name, assigned, holders, bytes(map(rank.__gt__, firsts)), is_divided)
            for rank, (assigned, holders) in enumerate(
                zip(joined.assigned, replicas.holders, strict=True)
            )
        ]

    @functools.cached_property
    def _buckets(self) -> dict[Hashable, agreement.Bucket]:
        return agreement.buckets_of(self.inventory, self._holders) if self._holders else {}

    @functools.cached_property
    def entries(self) -> list[Entry]:
        """On the coordinator, all ranks' keys and boxes."""
        return [
            Entry(entry.key, entry.properties, entry.shape, (self.table, number))
            for number, entry in enumerate(self.table.entries())
        ]

    def settled(self, snapshot: Callable[[], Snapshot], ranks: Ranks) -> "Plan":
        """A collective. Compares the replicas, and returns the plan that keeps all that differ."""
        if ranks.size == 1:
            return self
        comparisons: list[agreement.Comparison] = []

        def local() -> dict[Hashable, bytes]:
            comparisons.append(agreement.Comparison(snapshot(), self._buckets))
            return comparisons[0].summaries()

        if (wanted := ranks.decide_for_each(local, agreement.buckets_wanted)) is None:
            return self
        units = ranks.decide(lambda: comparisons[0].claims(wanted), agreement.differing)
        differences = self.differences._replace(by_rank=units)
        if not units:
            return self
        if ranks not in self._amended or self._amended[ranks].differences != differences:
            self._amended[ranks] = Plan(
                self.inventory, differences, ranks, ranks.rank, self._seconds
            )
        return self._amended[ranks]


class PlannedSave(NamedTuple):
    snapshot: Snapshot
    plan: Plan
    """Its replicas have yet to be compared."""
    token: str
    """Of the save's files."""


class _Offer(NamedTuple):
    """What a rank says first."""

    step: int | None
    tag: str | None
    structure: bytes | None
    """None if it cannot be saved yet."""
    plans: list[str]
    """The names of those that it has for its inventory."""


class Planner:
    """What one rank remembers of the last saves of one group of ranks."""

    def __init__(self) -> None:
        self._plans: list[tuple[Plan, bytes]] = []

    def plan(
        self,
        take: Callable[[], list[Item] | None],
        ranks: Ranks,
        step: int | None = None,
        tag: str | None = None,
    ) -> PlannedSave | None:
        """A collective. Returns None on every rank if `take` does on any."""
        taken: list[tuple[Snapshot, bytes]] = []

        @collector_paused()
        def local() -> tuple[Any, ...]:
            if (items := take()) is None:
                return step, tag, None, []
            items += facts_of(step, ranks.size)
            snapshot = Snapshot.of(items, (plan.inventory for plan, _ in self._plans))
            inventory = snapshot.inventory
            known = {plan.name: own for plan, own in self._plans if plan.inventory is inventory}
            structure = next(iter(known.values()), None) or _structure(inventory)
            taken.append((snapshot, structure))
            return step, tag, structure, [*known]

        reply = ranks.decide(local, lambda offers: _reply([_Offer(*one) for one in offers]))
        if reply is None:
            return None
        (name, senders, token), (snapshot, structure) = reply, taken.pop()
        inventory = snapshot.inventory
        known = next((pair for pair in self._plans if pair[0].name == name), None)
        if known is None:
            claims = functools.partial(agreement.structure_of, inventory)
            differences = agreement.compare_structures(claims, ranks, senders)
            known = Plan(inventory, differences, ranks, ranks.rank), structure
        self._plans = [known, *(pair for pair in self._plans if pair is not known)][:_PLANS_KEPT]
        return PlannedSave(snapshot, known[0], token)


def facts_of(step: int | None, world_size: int) -> list[Item]:
    facts = {schema.VERSION: schema.CURRENT_VERSION, schema.WORLD_SIZE: world_size}
    return [
        own_item(*fact) for fact in (facts | {schema.STEP: step}).items() if fact[1] is not None
    ]


def _structure(inventory: Inventory) -> bytes:
    return agreement.summary_of(agreement.structure_of(inventory))


def _reply(offers: list[_Offer]) -> tuple[str | None, list[int], str] | None:
    """Returns a plan that all ranks have, the lowest rank with each structure, and the token."""
    if len({offer.tag for offer in offers}) > 1:
        raise CheckpointError("nothing was saved: the ranks passed different tags to save()")
    agreement.check_steps(offer.step for offer in offers)
    if any(offer.structure is None for offer in offers):
        return None
    if common := set(offers[0].plans).intersection(*(offer.plans for offer in offers)):
        return min(common), [], new_token()
    return None, agreement.senders_of([offer.structure for offer in offers]), new_token()
