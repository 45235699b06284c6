"""The save planner."""

import dataclasses
from typing import Any

from torch.distributed.checkpoint.default_planner import (
    DefaultSavePlanner,
    create_default_local_save_plan,
)
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, WriteItem, WriteItemType

from dcpfast import _compat
from dcpfast._compat.dcp import dcp_caller
from dcpfast._io.garbage import collector_paused
from dcpfast._io.native import Entry, from_rows, properties_of_shard
from dcpfast._io.plans import GlobalPlan, RankPlan
from dcpfast._tensors.layouts import check_layout
from dcpfast._tensors.shards import ShardFinder, sole_shard
from dcpfast.plugin.lazy import Columns, entries_of
from dcpfast.plugin.packed import PackedItems, PackedPaths, entry_of
from dcpfast.plugin.plan_cache import PlanCache, PlanMessage
from dcpfast.plugin.planners import set_up_quickly


class FastSavePlanner(DefaultSavePlanner):
    """`DefaultSavePlanner` for large jobs. It has the same arguments, hooks and results.

    Plans are sent as packed tables, and only when they have changed. Replicas are assigned to ranks
    so as to balance the bytes written. A key that differs between ranks in type, dtype or shape is
    refused.

    A subclass may edit the plans. The default planner's slower global step then runs instead.
    """

    def __init__(
        self,
        flatten_state_dict: bool = True,
        flatten_sharded_tensors: bool = True,
        dedup_replicated_tensors: bool | None = None,
        dedup_save_to_lowest_rank: bool = False,
        enable_plan_caching: bool = True,
    ) -> None:
        super().__init__(
            flatten_state_dict,
            flatten_sharded_tensors,
            dedup_replicated_tensors,
            dedup_save_to_lowest_rank,
        )
        self.enable_plan_caching = enable_plan_caching
        self._cache: PlanCache | None = None
        self._own: PackedItems | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cache": None, "_own": None}

    @collector_paused()
    def set_up_planner(
        self,
        state_dict: dict[str, Any],
        storage_meta: StorageMeta | None = None,
        is_coordinator: bool = False,
    ) -> None:
        set_up_quickly(self, state_dict, super().set_up_planner, storage_meta, is_coordinator)

    @collector_paused()
    def create_local_plan(self) -> SavePlan:
        entries, item_types, originals = self._local_entries()
        plan = RankPlan.of(entries, self.mappings, item_types)
        self._cache = self._find_cache()
        message = self._cache.message_for(plan) if self._cache else PlanMessage(plan, False)
        self._own = PackedItems.of(message, entries=entries, originals=originals)
        self.plan = self._plan_of(self._own)
        return self.plan

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        if not all(map(self._is_as_packed, all_plans)):
            return super().create_global_plan(all_plans)
        plans = [plan.items.message.plan for plan in all_plans]  # type: ignore[attr-defined]
        to_lowest_rank = bool(self.dedup_save_to_lowest_rank)
        if cache := self._cache or self._find_cache():
            shared, receipt = cache.global_plan(plans, to_lowest_rank)
        else:
            shared, receipt = GlobalPlan.of(plans, to_lowest_rank), None
        replies = (
            PackedItems.of(PlanMessage(plan, True), assigned=assigned, receipt=receipt)
            for plan, assigned in zip(plans, shared.assigned, strict=True)
        )
        self.global_plan = [*map(self._plan_of, replies, all_plans)]
        mappings = dict(shared.paths) if self.flatten_state_dict else None
        self.metadata = Metadata(entries_of(Columns(shared.table)), mappings)
        return self.global_plan, self.metadata

    def finish_plan(self, new_plan: SavePlan) -> SavePlan:
        reply, own = new_plan.items, self._own
        items: Any = None
        if own is not None and isinstance(reply, PackedItems) and reply.is_untouched:
            if reply.message.digest == own.message.digest:
                whole = PlanMessage(own.message.plan, receiver_has_it=False)
                items = PackedItems.of(
                    whole, assigned=reply.assigned, entries=own.entries, originals=own.originals
                )
            if self._cache is not None:
                self._cache.note_receipt(reply.message.digest, reply.receipt)
        self.plan = dataclasses.replace(new_plan, items=list(reply) if items is None else items)
        return self.plan

    def _find_cache(self) -> PlanCache | None:
        if not self.enable_plan_caching:
            return None
        caller = dcp_caller()
        return PlanCache.of_group(caller.group if caller else None)

    def _local_entries(self) -> tuple[list[Entry], bytes, dict[int, WriteItem]]:
        """Returns the entries, the type of each one's item, and the items that torch made."""
        entries: list[tuple[Any, ...]] = []
        item_types, originals, shards = bytearray(), {}, ShardFinder()
        plain, sharded = WriteItemType.TENSOR.value, WriteItemType.SHARD.value
        for key, value in self.state_dict.items():
            if (shard := sole_shard(value)) is not None:
                if boxes := shards.boxes(key, value):
                    properties = properties_of_shard(shard, value.requires_grad)
                    entries.append((key, properties, value.shape, boxes))
                    item_types.append(plain if shard is value else sharded)
                continue
            if isinstance(value, _compat.DTensor):
                check_layout(key, value)
            for item in create_default_local_save_plan({key: value}, self.is_coordinator).items:
                originals[len(entries)] = item
                entries.append(entry_of(item))
                item_types.append(item.type.value)
        return from_rows(Entry, entries), bytes(item_types), originals

    def _plan_of(self, items: Any, like: SavePlan | None = None) -> SavePlan:
        mappings = PackedPaths(items.message) if self.flatten_state_dict else None
        return SavePlan(items, like and like.storage_data, mappings)

    def _is_as_packed(self, plan: SavePlan) -> bool:
        items, mappings = plan.items, plan.planner_data
        if not (isinstance(items, PackedItems) and items.is_untouched):
            return False
        if isinstance(mappings, PackedPaths):
            return mappings.is_untouched and mappings.message.digest == items.message.digest
        return mappings is None and not self.flatten_state_dict
