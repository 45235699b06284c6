"""The parts of a `SavePlan`, which stay packed until something reads them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from dcpfast import _native
from dcpfast._io.garbage import collector_paused
from dcpfast._io.native import Entry, from_columns
from dcpfast._io.plans import assigned_rows
from dcpfast._tensors.arrays import Dims
from dcpfast._tensors.shards import AnyBox, Box
from dcpfast.plugin.lazy import LazyDict, LazyList, torch_properties
from dcpfast.plugin.metadata import native_properties
from dcpfast.plugin.plan_cache import PlanMessage, Receipt


def entry_of(item: WriteItem) -> Entry:
    if (data := item.tensor_data) is None:
        return Entry(item.index.fqn)
    return Entry(item.index.fqn, native_properties(data.properties), data.size, [data.chunk])


def unpacked_entries(packed: bytes) -> list[Entry]:
    """Of a table in which each entry has one row."""
    table = _native.Table(packed)
    return [
        Entry(row.key, row.properties, row.shape, [Box(*map(torch.Size, *table.chunks(n)))])
        for n, row in enumerate(table.entries())
    ]


class PackedItems(LazyList):
    """`SavePlan.items`: all of a rank's items, or in the coordinator's reply, those to write."""

    message: PlanMessage
    assigned: bytes | None = None
    """One bit for each item, set if this rank is to write it. None stands for all items."""
    receipt: Receipt | None = None
    originals: Mapping[int, WriteItem] = MappingProxyType({})
    """The items that torch or a tensor's hook made, by position. Their entries may say less."""

    @classmethod
    def of(cls, message: PlanMessage, **attributes: Any) -> "PackedItems":
        items = cls()
        vars(items).update(attributes, message=message)
        return items

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in vars(self).keys() - {"entries", "originals"}}

    @functools.cached_property
    def entries(self) -> list[Entry]:
        """The plan's entries: one for each item, each with a single box."""
        return unpacked_entries(self.message.plan.table)

    def positions(self) -> Sequence[int]:
        count = len(self.entries)
        return range(count) if self.assigned is None else assigned_rows(self.assigned, count)

    def item_at(self, position: int) -> WriteItem:
        if position in self.originals:
            return self.originals[position]
        entry, kind = self.entries[position], WriteItemType(self.message.plan.item_types[position])
        if entry.properties is None:
            return WriteItem(MetadataIndex(entry.key), kind)
        box: Any = entry.boxes[0]
        chunk = ChunkStorageMetadata(box.offsets, box.sizes)
        data = TensorWriteData(chunk, torch_properties(entry.properties), torch.Size(entry.shape))
        return WriteItem(MetadataIndex(entry.key, box.offsets), kind, tensor_data=data)

    @collector_paused()
    def unpack(self) -> list[Any]:
        return [*map(self.item_at, self.positions())]


class Planned(NamedTuple):
    position: int
    key: str
    box: AnyBox | None = None
    """None for a value."""
    shape: Dims = ()

    @property
    def is_whole(self) -> bool:
        return self.box is None or self.box.sizes == self.shape


class PlanItems(NamedTuple):
    """A plan's items, packed or not."""

    positions: Sequence[int]
    keys: list[str]
    boxes: list[AnyBox | None]
    shapes: list[Dims]
    item_at: Callable[[int], WriteItem]

    def rows(self) -> list[Planned]:
        return from_columns(Planned, self.positions, self.keys, self.boxes, self.shapes)

    @staticmethod
    def of(items: Any) -> "PlanItems":
        if isinstance(items, PackedItems) and items.is_untouched:
            positions = items.positions()
            entries: list[Any] = [*map(items.entries.__getitem__, positions)]
            keys, shapes = [one.key for one in entries], [one.shape for one in entries]
            boxes = [one.properties and one.boxes[0] for one in entries]
            return PlanItems(positions, keys, boxes, shapes, items.item_at)
        items = list(items)
        keys, data = [one.index.fqn for one in items], [one.tensor_data for one in items]
        boxes = [one and one.chunk for one in data]
        shapes = [one.size if one else () for one in data]
        return PlanItems(range(len(items)), keys, boxes, shapes, items.__getitem__)


class PackedPaths(LazyDict):
    """`SavePlan.planner_data`: where each flat key is in the nested state."""

    def __init__(self, message: PlanMessage) -> None:
        self.message = message

    def unpack(self) -> dict[Any, Any]:
        return self.message.plan.unpack_paths()

    def __reduce__(self) -> tuple[Any, ...]:
        return (PackedPaths, (self.message,)) if self.is_untouched else (dict, (self.data,))
