"""`LoadPlan.items`, which stay plain tuples until something asks for a `ReadItem`."""

import functools
import marshal
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem

from dcpfast._io.garbage import collector_paused
from dcpfast._tensors.arrays import Dims
from dcpfast.plugin.lazy import LazyList, size_of

Fields = tuple[Any, ...]
"""One item's part of each of the `ItemColumns`."""
_OF_AN_INDEX = "fqn", "offset", "index"
_FIELDS = operator.attrgetter(
    *(f"dest_index.{name}" for name in _OF_AN_INDEX),
    *(f"storage_index.{name}" for name in _OF_AN_INDEX),
    *("dest_offsets", "storage_offsets", "lengths"),
)


def fields_of(item: ReadItem) -> Fields:
    return item.type is LoadItemType.BYTE_IO, *_FIELDS(item)


def _item_of(fields: Fields) -> ReadItem:
    kind = LoadItemType.BYTE_IO if fields[0] else LoadItemType.TENSOR
    wanted, stored, (place, start, sizes) = fields[1:4], fields[4:7], map(size_of, fields[7:])
    return ReadItem(kind, MetadataIndex(*wanted), place, MetadataIndex(*stored), start, sizes)


class PackedReads(LazyList):
    """Until it is unpacked, it pickles as one byte string, which a coordinator leaves unopened."""

    _fields: list[Fields] | bytes

    @classmethod
    def of(cls, fields: list[Fields]) -> "PackedReads":
        items = cls()
        items._fields = fields
        return items

    @property
    def fields(self) -> list[Fields]:
        if isinstance(self._fields, bytes):
            self._fields = marshal.loads(self._fields)
        return self._fields

    @collector_paused()
    def unpack(self) -> list[Any]:
        return [*map(_item_of, self.fields)]

    def __getstate__(self) -> dict[str, Any]:
        packed = self._fields
        return {"_fields": packed if isinstance(packed, bytes) else marshal.dumps(packed)}


class ItemColumns(NamedTuple):
    """A plan's items, packed or not."""

    are_values: Sequence[bool] = ()
    keys: Sequence[str] = ()
    offsets: Sequence[Dims | None] = ()
    hints: Sequence[int | None] = ()
    stored_keys: Sequence[str] = ()
    stored_offsets: Sequence[Dims | None] = ()
    stored_hints: Sequence[int | None] = ()
    places: Sequence[Dims] = ()
    """Where the box starts in the wanted chunk."""
    starts: Sequence[Dims] = ()
    """Where it starts in the stored chunk."""
    sizes: Sequence[Dims] = ()


@collector_paused()
def columns_of(items: Any) -> tuple[ItemColumns, Callable[[int], ReadItem]]:
    """The function gives the item at a position, and the same object each time."""
    if isinstance(items, PackedReads) and items.is_untouched:
        fields = items.fields
        item_at = functools.cache(lambda position: _item_of(fields[position]))
        return ItemColumns(*zip(*fields, strict=True)), item_at
    items = list(items)
    return ItemColumns(*zip(*map(fields_of, items), strict=True)), items.__getitem__
