"""A rank's save plan as it travels: packed, or, if the other side has it, only its digest."""

import functools
import hashlib
import pickle
import weakref
import zlib
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from .. import _metadata, _native
from .._garbage import collector_paused
from .._lazy import LazyDict, LazyList
from ..errors import CheckpointError
from ._shards import Box

Entry = tuple[str, tuple[_metadata.Fields, torch.Size, list[Any]] | None]
"""A `WriteItem` as the core takes it: a key and, of a tensor, its properties, shape and chunk."""

_bodies: "weakref.WeakValueDictionary[bytes, Body]" = weakref.WeakValueDictionary()


class Body:
    """All that the coordinator needs of a rank's plan. Equal ones in a process are one object."""

    def __init__(self, digest: bytes, table: bytes, kinds: bytes, mappings: bytes) -> None:
        self.digest, self.table, self.kinds, self.mappings = digest, table, kinds, mappings

    def __reduce__(self) -> tuple[Any, ...]:
        return _intern, (self.digest, self.table, self.kinds, self.mappings)

    @staticmethod
    def of(entries: list[Entry], kinds: bytes, mappings: object) -> "Body":
        parts = _native.Table.pack(entries), kinds, zlib.compress(pickle.dumps(mappings), 1)
        digest = hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()
        return _intern(digest, *parts)

    def entries(self) -> list[Entry]:
        table = _native.Table(self.table)

        def boxes(n: int) -> list[Box]:
            return [Box(*map(torch.Size, chunk)) for chunk in table.chunks(n)]

        return [
            (key, fields and (fields, torch.Size(shape), boxes(n)))
            for n, (key, fields, shape) in enumerate(table.entries())
        ]


def unpack_mappings(packed: bytes) -> dict[str, Any]:
    return dict(pickle.loads(zlib.decompress(packed)))


def _intern(digest: bytes, table: bytes, kinds: bytes, mappings: bytes) -> Body:
    return _bodies.setdefault(digest, Body(digest, table, kinds, mappings))


def entry_of(item: WriteItem) -> Entry:
    if (data := item.tensor_data) is None:
        return item.index.fqn, None
    return item.index.fqn, (_metadata.fields_of(data.properties), data.size, [data.chunk])


class Parcel:
    """A body, or after a trip on which it was left out, the digest to find it by."""

    def __init__(self, body: Body, known_there: bool) -> None:
        self.digest = body.digest
        self._body: Body | None = body
        self._known_there = known_there

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | ({"_body": None} if self._known_there else {})

    @property
    def body(self) -> Body:
        # Not looked up while unpickling, where an error would leave the other ranks waiting.
        self._body = self._body or _bodies.get(self.digest)
        if self._body is None:
            raise CheckpointError(
                "a rank left out a save plan that the coordinator does not have. Save again, or "
                "pass enable_plan_caching=False if the coordinator changes from save to save"
            )
        return self._body


class Items(LazyList):
    """`SavePlan.items`: those of a rank's plan, or in the coordinator's reply, those to write."""

    parcel: Parcel
    assigned: bytes | None = None
    """A bit for each item."""
    receipt: Any = None
    originals: Mapping[int, WriteItem] = MappingProxyType({})
    """By position, those that torch or a tensor's own hook made, which an entry may not tell."""

    @classmethod
    def of(cls, parcel: Parcel, **attributes: Any) -> "Items":
        items = cls()
        vars(items).update(attributes, parcel=parcel)
        return items

    def __getstate__(self) -> dict[str, Any]:
        return {name: it for name, it in vars(self).items() if name not in ("entries", "originals")}

    @functools.cached_property
    def entries(self) -> list[Entry]:
        return self.parcel.body.entries()

    def positions(self) -> Sequence[int]:
        """Of its items, among the entries."""
        every = range(len(self.entries))
        if (bits := self.assigned) is None:
            return every
        return [n for n in every[: 8 * len(bits)] if bits[n >> 3] >> n % 8 & 1]

    def item_at(self, position: int) -> WriteItem:
        if position in self.originals:
            return self.originals[position]
        key, tensor = self.entries[position]
        kind = WriteItemType(self.parcel.body.kinds[position])
        if tensor is None:
            return WriteItem(MetadataIndex(key), kind)
        fields, shape, (box,) = tensor
        chunk = ChunkStorageMetadata(box.offsets, box.sizes)
        data = TensorWriteData(chunk, _metadata.properties_of(fields), shape)
        return WriteItem(MetadataIndex(key, box.offsets), kind, tensor_data=data)

    @collector_paused()
    def unpack(self) -> list[Any]:
        return [*map(self.item_at, self.positions())]


class Mappings(LazyDict):
    """`SavePlan.planner_data`: where each flat key is in the nested state."""

    def __init__(self, parcel: Parcel) -> None:
        self.parcel = parcel

    def unpack(self) -> dict[Any, Any]:
        return unpack_mappings(self.parcel.body.mappings)

    def __reduce__(self) -> tuple[Any, ...]:
        return (Mappings, (self.parcel,)) if self.is_untouched else (dict, (self.data,))
