"""A rank's save plan as it travels: packed, or, if the other side has it, only its digest."""

import hashlib
import pickle
import weakref
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from .. import _metadata, _native
from .._lazy import LazyDict, LazyList
from ..errors import CheckpointError

_bodies: "weakref.WeakValueDictionary[bytes, Body]" = weakref.WeakValueDictionary()


class Body:
    """All that the coordinator needs of a rank's plan. Equal ones in a process are one object."""

    def __init__(self, digest: bytes, table: bytes, kinds: bytes, mappings: bytes) -> None:
        self.digest, self.table, self.kinds, self.mappings = digest, table, kinds, mappings

    def __reduce__(self) -> tuple[Any, ...]:
        return _intern, (self.digest, self.table, self.kinds, self.mappings)

    @staticmethod
    def of(items: Sequence[WriteItem], mappings: object) -> "Body":
        parts = (
            _native.Table.pack([_entry(item) for item in items]),
            bytes(item.type.value for item in items),
            zlib.compress(pickle.dumps(mappings), 1),
        )
        digest = hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()
        return _intern(digest, *parts)

    def items(self) -> list[WriteItem]:
        table, items = _native.Table(self.table), []
        for n, (key, properties, shape) in enumerate(table.entries()):
            index, data = MetadataIndex(key), None
            if properties is not None:
                chunk = ChunkStorageMetadata(*map(torch.Size, table.chunks(n)[0]))
                index = MetadataIndex(key, chunk.offsets)
                data = TensorWriteData(
                    chunk, _metadata.properties_of(properties), torch.Size(shape)
                )
            items.append(WriteItem(index, WriteItemType(self.kinds[n]), tensor_data=data))
        return items


def unpack_mappings(packed: bytes) -> dict[str, Any]:
    return dict(pickle.loads(zlib.decompress(packed)))


def _intern(digest: bytes, table: bytes, kinds: bytes, mappings: bytes) -> Body:
    return _bodies.setdefault(digest, Body(digest, table, kinds, mappings))


def _entry(item: WriteItem) -> Any:
    data = item.tensor_data
    tensor = data and (_metadata.fields_of(data.properties), data.size, [data.chunk])
    return item.index.fqn, tensor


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
    originals: list[WriteItem] | None = None

    @classmethod
    def of(cls, parcel: Parcel, **attributes: Any) -> "Items":
        items = cls()
        vars(items).update(attributes, parcel=parcel)
        return items

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"originals": None}

    def unpack(self) -> list[Any]:
        items = self.parcel.body.items() if self.originals is None else self.originals
        if (bits := self.assigned) is None:
            return list(items)
        return [item for n, item in enumerate(items[: 8 * len(bits)]) if bits[n >> 3] >> n % 8 & 1]


class Mappings(LazyDict):
    """`SavePlan.planner_data`: where each flat key is in the nested state."""

    def __init__(self, parcel: Parcel) -> None:
        self.parcel = parcel

    def unpack(self) -> dict[Any, Any]:
        return unpack_mappings(self.parcel.body.mappings)

    def __reduce__(self) -> tuple[Any, ...]:
        return (Mappings, (self.parcel,)) if self.is_untouched else (dict, (self.data,))
