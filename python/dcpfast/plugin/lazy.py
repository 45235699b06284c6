"""The per-chunk parts of `Metadata`, which stay in the core's columns until they are asked for."""

import collections
import copyreg
import functools
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

from dcpfast import _native
from dcpfast._compat.dcp import storage_info
from dcpfast._io.garbage import collector_paused
from dcpfast._io.native import torch_constant

MEMORY_FORMATS = (torch.contiguous_format, torch.channels_last, torch.preserve_format)
size_of = functools.lru_cache(maxsize=1024)(torch.Size)
"""Equal sizes share an object, since the garbage collector visits each."""


class Columns(NamedTuple):
    table: _native.Table
    travels: bool = False
    """Whether pickles keep the columns, for other ranks. If not, they hold only torch's classes."""


def torch_properties(given: _native.Properties) -> TensorProperties:
    return TensorProperties(*_torch_fields(given))


@functools.lru_cache(maxsize=64)
def _torch_fields(given: _native.Properties) -> tuple[Any, ...]:
    dtype = torch_constant(given.dtype, torch.dtype)
    layout = torch_constant(given.layout, torch.layout)
    return dtype, layout, given.requires_grad, MEMORY_FORMATS[given.memory_format], given.pin_memory


class LazyTensor(TensorStorageMetadata):
    """A tensor's metadata, which becomes a plain `TensorStorageMetadata` when `chunks` is read."""

    _rows: tuple[Columns, int]
    _properties: _native.Properties
    """It stands for `properties` until that is read or set."""

    def __getattr__(self, name: str) -> Any:
        if name == "chunks":
            return self._built().chunks
        if name == "properties":
            return self._fields()[name]
        raise AttributeError(f"'TensorStorageMetadata' object has no attribute {name!r}")

    def _fields(self) -> dict[str, Any]:
        if (given := (own := vars(self)).get("_properties")) is not None:
            own.setdefault("properties", torch_properties(given))
            own.pop("_properties", None)
        return own

    def _built(self) -> TensorStorageMetadata:
        if rows := unbuilt_rows(self):
            columns, n = rows
            self.chunks = [
                ChunkStorageMetadata(size_of(offsets), size_of(sizes))
                for offsets, sizes in columns.table.chunks(n)
            ]
        self._fields().pop("_rows", None)
        self.__class__ = TensorStorageMetadata  # type: ignore[assignment]
        return self

    def __eq__(self, other: object) -> bool:
        return self._built() == other

    def __repr__(self) -> str:
        return repr(self._built())

    def __reduce_ex__(self, protocol: Any) -> Any:
        rows = unbuilt_rows(self)
        if rows and rows[0].travels:
            return copyreg.__newobj__, (LazyTensor,), self._fields()  # type: ignore[attr-defined]
        return self._built().__reduce_ex__(protocol)


@collector_paused()
def entries_of(columns: Columns) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for number, stored in enumerate(columns.table.entries()):
        if (given := stored.properties) is None:
            entries[stored.key] = BytesStorageMetadata()
            continue
        entries[stored.key] = entry = object.__new__(LazyTensor)
        entry.size, entry._properties, entry._rows = size_of(stored.shape), given, (columns, number)
    return entries


def unbuilt_rows(entry: object) -> tuple[Columns, int] | None:
    """Returns an entry's columns and its number there, unless its chunks were read or replaced."""
    return entry._rows if type(entry) is LazyTensor and "chunks" not in entry.__dict__ else None


class _Lazy:
    """A container's `data`, which is unpacked on first use."""

    @property
    def is_untouched(self) -> bool:
        return "data" not in vars(self)

    @functools.cached_property
    def data(self) -> Any:
        return self.unpack()

    def unpack(self) -> Any:
        raise NotImplementedError


class LazyDict(_Lazy, collections.UserDict[Any, Any]):  # type: ignore[override]
    """Its copies are plain dicts."""

    def copy(self) -> dict[Any, Any]:  # type: ignore[override]
        return dict(self.data)

    __copy__ = copy  # type: ignore[assignment]

    def __or__(self, other: Any) -> Any:
        return self.data | dict(other)

    def __ror__(self, other: Any) -> Any:
        return dict(other) | self.data


class StorageTable(LazyDict):
    """`Metadata.storage_data`, which is built only if something other than the reader wants it."""

    def __init__(self, columns: Columns, checkpoint: _native.Checkpoint | None = None) -> None:
        self._columns = columns
        self.checkpoint = checkpoint

    def unpack(self) -> dict[Any, Any]:
        return dict(stored_items(self._columns.table))

    def __reduce__(self) -> tuple[Any, ...]:
        if self.is_untouched and self._columns.travels:
            return StorageTable, (self._columns,)
        return dict, (), None, None, iter(self.data.items())


@collector_paused()
def stored_items(table: _native.Table) -> list[tuple[MetadataIndex, Any]]:
    """Returns the `MetadataIndex` and the `_StorageInfo` of each stored row."""
    indexes = (
        MetadataIndex(entry.key, offsets, n) if entry.properties else MetadataIndex(entry.key)
        for number, entry in enumerate(table.entries())
        for n, (offsets, _) in enumerate(table.chunks(number))
    )
    return [
        (index, storage_info(record.file, record.offset, record.length, record.is_compressed))
        for index, record in zip(indexes, table.records(), strict=True)
        if record
    ]


class LazyList(_Lazy, collections.UserList[Any]):  # type: ignore[override]
    """Until it is unpacked, it pickles in its packed form."""

    def __init__(self, items: Any = None) -> None:
        if items is not None:
            self.data = list(items)

    def __copy__(self) -> Any:
        return list(self.data)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.is_untouched:
            return object.__reduce_ex__(self, protocol)
        return list, (), None, iter(self.data)
