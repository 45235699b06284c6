"""Turns the items of a save plan into writes."""

import io
import itertools
from collections.abc import Collection

import torch
from torch.distributed.checkpoint.planner import SavePlanner, WriteItem

from dcpfast._io.garbage import collector_paused
from dcpfast._io.native import Entry, from_columns
from dcpfast._io.writing import Write, serialized
from dcpfast._tensors.shards import AnyBox, Box, sole_shard
from dcpfast.errors import CheckpointError
from dcpfast.plugin.packed import PlanItems, entry_of
from dcpfast.plugin.planners import lent_tensors, resolved_early


class PlanWrites:
    """A plan's writes. A `WriteItem` of a packed plan is built only if the planner must see it."""

    @collector_paused()
    def __init__(self, items: PlanItems, planner: SavePlanner) -> None:
        self.items, self.planner = items, planner
        self._lent = lent_tensors(planner)
        positions, keys, boxes, _, _ = items
        pairs = zip(keys, boxes, strict=True)
        owners = [None if box is None else self._lent.get(key) for key, box in pairs]
        columns = keys, boxes, map(sole_shard, owners), owners, positions, itertools.repeat(False)
        self.writes = writes = from_columns(Write, *columns)
        chunks = ((n, write.key) for n, write in enumerate(writes) if write.box is not None)
        for n, own in resolved_early(planner, chunks, lambda n: self.fetch(writes[n])).items():
            writes[n] = writes[n]._replace(tensor=own, owner=own)

    def drop(self, keys: Collection[str]) -> None:
        self.writes = [write for write in self.writes if write.key not in keys]

    def add(self, key: str, item: WriteItem, as_whole: bool) -> Entry:
        """Writes an item that the plan does not give this rank. A shard can stand `as_whole`."""
        entry = entry_of(item)._replace(key=key)
        box: AnyBox | None = item.tensor_data.chunk if item.tensor_data else None
        if box is not None and as_whole:
            box = Box(torch.Size([0] * len(box.sizes)), box.sizes)
            entry = entry._replace(shape=box.sizes, boxes=[box])
        owner = None if box is None else self._lent.get(item.index.fqn)
        self.writes.append(Write(key, box, sole_shard(owner), owner, item))
        return entry

    def add_mark(self, key: str) -> Entry:
        """Writes a key that says all by its name."""
        self.writes.append(Write(key, None, None, None))
        return Entry(key)

    def fetch(self, write: Write) -> torch.Tensor | io.BytesIO:
        """A write's source is its position in the plan, or an added item, or None for a mark."""
        if (source := write.source) is None:
            return serialized(True)
        item = self.items.item_at(source) if isinstance(source, int) else source
        data, key = self.planner.resolve_data(item), item.index.fqn
        if not isinstance(data, io.BytesIO if item.tensor_data is None else torch.Tensor):
            raise CheckpointError(
                f"key {key!r}: the planner resolved a {item.type.name} item to a "
                f"{type(data).__name__}. If it caches plans, the state has changed under it",
                key=key,
            )
        return data
