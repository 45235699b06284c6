"""Converts torch's `Metadata` to and from the core's form of it."""

import functools
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    Metadata,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)

from dcpfast import _native
from dcpfast._io.garbage import collector_paused
from dcpfast._io.load import Load
from dcpfast._io.native import Entry, TableRows, properties, torch_constant
from dcpfast._io.save import pickled_attributes
from dcpfast.plugin.lazy import Columns, LazyTensor, StorageTable, stored_items, unbuilt_rows

_MEMORY_FORMATS = (torch.contiguous_format, torch.channels_last, torch.preserve_format)
_TABLES = frozenset({"state_dict_metadata", "storage_data"})
_ENTRY_FIELDS = frozenset({"properties", "size", "chunks", "_rows"})


class Unreadable(Metadata):
    """Stands in for metadata that could not be read, and raises that error when it is used."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def __getattribute__(self, name: str) -> Any:
        if name in Metadata.__dataclass_fields__:
            raise self._error
        return super().__getattribute__(name)


def torch_properties(given: _native.Properties) -> TensorProperties:
    return TensorProperties(*_torch_fields(given))


@functools.lru_cache(maxsize=64)
def _torch_fields(given: _native.Properties) -> tuple[Any, ...]:
    dtype = torch_constant(given.dtype, torch.dtype)
    layout = torch_constant(given.layout, torch.layout)
    return (
        dtype,
        layout,
        given.requires_grad,
        _MEMORY_FORMATS[given.memory_format],
        given.pin_memory,
    )


def native_properties(given: TensorProperties) -> _native.Properties:
    flags = bool(given.requires_grad), bool(given.pin_memory)
    return properties(given.dtype, given.layout, *flags, _MEMORY_FORMATS.index(given.memory_format))


@collector_paused()
def entries_of(columns: Columns) -> dict[str, Any]:
    return {
        entry.key: BytesStorageMetadata()
        if (given := entry.properties) is None
        else LazyTensor.of(columns, n, torch_properties(given), torch.Size(entry.shape))
        for n, entry in enumerate(columns.table.entries())
    }


def to_torch(load: Load) -> Metadata:
    columns = Columns(load.checkpoint.table)
    entries = entries_of(columns)
    metadata = Metadata(entries, storage_data=StorageTable(columns, load.checkpoint))
    with load.attributes() as (top, per_entry):
        vars(metadata).update(_without(top, _TABLES))
        for key in per_entry.keys() & entries.keys():
            vars(entries[key]).update(_without(per_entry[key], _ENTRY_FIELDS))
        # An older torch saved fewer fields, or none.
        saved = metadata.storage_meta or StorageMeta()
        vars(saved).update(vars(StorageMeta()) | vars(saved))
        metadata.storage_meta = saved
    return metadata


def _without(attributes: dict[str, Any], known: frozenset[str]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if name not in known}


@collector_paused()
def planned_entries(metadata: Metadata) -> list[Entry]:
    def describe(key: str, entry: object) -> Entry:
        if not isinstance(entry, TensorStorageMetadata):
            return Entry(key)
        rows = unbuilt_rows(entry)
        boxes = list(entry.chunks) if rows is None else TableRows(rows[0].table, rows[1])
        return Entry(key, native_properties(entry.properties), entry.size, boxes)

    return [describe(key, entry) for key, entry in metadata.state_dict_metadata.items()]


def record_storage(metadata: Metadata, committed: _native.Table, ranks: int) -> None:
    """Fills in `storage_data` in the planner's metadata, which DCP returns to every rank."""
    entries = metadata.state_dict_metadata.values()
    lazy = [(n, entry) for n, entry in enumerate(entries) if unbuilt_rows(entry)]
    if not lazy:
        # A default planner may cache this metadata and reuse it with the stock writer, so it must
        # hold only torch's classes.
        metadata.storage_data = dict(stored_items(committed))
        return
    columns = Columns(committed, travels=ranks > 1)
    metadata.storage_data = StorageTable(columns)
    for n, entry in lazy:
        vars(entry)["_rows"] = columns, n


def attributes_of(metadata: Metadata) -> bytes:
    """Pickles the metadata outside its two tables: `planner_data`, and whatever a planner added."""
    per_entry = {
        key: _without(vars(entry), _ENTRY_FIELDS)
        for key, entry in metadata.state_dict_metadata.items()
        if not vars(entry).keys() <= _ENTRY_FIELDS
    }
    return pickled_attributes(_without(vars(metadata), _TABLES), per_entry)
