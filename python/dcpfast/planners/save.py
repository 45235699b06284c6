"""The save planner."""

import dataclasses
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint.default_planner import (
    DefaultSavePlanner,
    create_default_local_save_plan,
)
from torch.distributed.checkpoint.metadata import (
    Metadata,
    StorageMeta,
)
from torch.distributed.checkpoint.planner import SavePlan, WriteItem, WriteItemType

from .. import _compat, _metadata
from .._garbage import collector_paused
from .._layouts import check_layout
from .._lazy import Columns
from .._lending import sole_shard
from . import _memory
from ._packed import Body, Entry, Items, Mappings, Parcel, entry_of
from ._shards import Shards


class FastSavePlanner(DefaultSavePlanner):
    """`DefaultSavePlanner` for large jobs. It has the same arguments, hooks and results.

    Plans travel as packed tables, and only when changed. Replicas are shared out by bytes.
    A key that differs between ranks in type, dtype or shape is refused.

    A subclass may edit the plans. It then gets the default planner's global step, at its speed.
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
        self._memory: _memory.Memory | None = None
        self._own: Items | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_memory": None, "_own": None}

    @collector_paused()
    def set_up_planner(
        self,
        state_dict: dict[str, Any],
        storage_meta: StorageMeta | None = None,
        is_coordinator: bool = False,
    ) -> None:
        # Flattening ShardedTensors walks the whole state again, so see first if there are any.
        if self.flatten_state_dict and self.flatten_sharded_tensors:
            self.flatten_sharded_tensors = False
            try:
                super().set_up_planner(state_dict, storage_meta, is_coordinator)
            finally:
                self.flatten_sharded_tensors = True
            kinds = set(map(type, self.state_dict.values()))
            if not any(issubclass(kind, _compat.ShardedTensor) for kind in kinds):
                return
        super().set_up_planner(state_dict, storage_meta, is_coordinator)

    @collector_paused()
    def create_local_plan(self) -> SavePlan:
        entries, kinds, originals = self._local_entries()
        body = Body.of(entries, kinds, self.mappings)
        self._memory = _memory.of_group(self._process_group()) if self.enable_plan_caching else None
        parcel = Parcel(body, self._memory is not None and self._memory.take_delivery(body.digest))
        self._own = Items.of(parcel, entries=entries, originals=originals)
        self.plan = self._plan_of(self._own)
        return self.plan

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        if not all(map(self._is_as_packed, all_plans)):
            return super().create_global_plan(all_plans)
        bodies = [plan.items.parcel.body for plan in all_plans]  # type: ignore[attr-defined]
        to_lowest_rank, receipt = bool(self.dedup_save_to_lowest_rank), None
        if self.enable_plan_caching and len(bodies) > 1:
            memory = self._memory or _memory.of_group(self._process_group())
            shared, receipt = memory.global_plan(bodies, to_lowest_rank)
        else:
            # A rank that plans alone has promised the other ranks nothing.
            shared = _memory.GlobalPlan.of(bodies, to_lowest_rank)
        self.global_plan = [
            self._plan_of(Items.of(Parcel(body, True), assigned=assigned, receipt=receipt), plan)
            for plan, body, assigned in zip(all_plans, bodies, shared.assigned, strict=True)
        ]
        mappings = dict(shared.mappings) if self.flatten_state_dict else None
        self.metadata = Metadata(_metadata.entries_of(Columns(shared.table)), mappings)
        return self.global_plan, self.metadata

    def finish_plan(self, new_plan: SavePlan) -> SavePlan:
        reply, own = new_plan.items, self._own
        items: Any = None
        if own is not None and isinstance(reply, Items) and reply.is_untouched:
            if reply.parcel.digest == own.parcel.digest:
                whole = Parcel(own.parcel.body, known_there=False)
                items = Items.of(
                    whole, assigned=reply.assigned, entries=own.entries, originals=own.originals
                )
            if self._memory is not None and reply.receipt is not None:
                self._memory.note_delivery(reply.parcel.digest, reply.receipt)
        self.plan = dataclasses.replace(new_plan, items=list(reply) if items is None else items)
        return self.plan

    def _process_group(self) -> dist.ProcessGroup | None:
        """The ranks of this save."""
        caller = _compat.dcp_caller()
        return caller.group if caller else None

    def _local_entries(self) -> tuple[list[Entry], bytes, dict[int, WriteItem]]:
        """With the type of each, and the items that were left to torch."""
        entries: list[Entry] = []
        kinds, originals, shards = bytearray(), {}, Shards()
        plain, sharded = WriteItemType.TENSOR.value, WriteItemType.SHARD.value
        for key, value in self.state_dict.items():
            if (shard := sole_shard(value)) is not None:
                if boxes := shards.of(key, value):
                    fields = _metadata.fields_of_shard(shard, value.requires_grad)
                    entries.append((key, (fields, value.shape, boxes)))
                    kinds.append(plain if shard is value else sharded)
                continue
            if isinstance(value, _compat.DTensor):
                check_layout(key, value)
            for item in create_default_local_save_plan({key: value}, self.is_coordinator).items:
                originals[len(entries)] = item
                entries.append(entry_of(item))
                kinds.append(item.type.value)
        return entries, bytes(kinds), originals

    def _plan_of(self, items: Any, like: SavePlan | None = None) -> SavePlan:
        mappings = Mappings(items.parcel) if self.flatten_state_dict else None
        return SavePlan(items, like and like.storage_data, mappings)

    def _is_as_packed(self, plan: SavePlan) -> bool:
        items, mappings = plan.items, plan.planner_data
        if not (isinstance(items, Items) and items.is_untouched):
            return False
        if isinstance(mappings, Mappings):
            return mappings.is_untouched and mappings.parcel.digest == items.parcel.digest
        return mappings is None and not self.flatten_state_dict
