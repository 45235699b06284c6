"""Converts torch's `Metadata` to and from the core's form of it."""

import itertools
from typing import Any

from torch.distributed.checkpoint.metadata import (
    Metadata,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)

from dcpfast import _native
from dcpfast._io.garbage import collector_paused
from dcpfast._io.load import Load
from dcpfast._io.native import Entry, from_rows, properties
from dcpfast._io.save import pickled_attributes
from dcpfast.plugin.lazy import (
    MEMORY_FORMATS,
    Columns,
    StorageTable,
    entries_of,
    stored_items,
    unbuilt_rows,
)

_TABLES = frozenset({"state_dict_metadata", "storage_data"})
_ENTRY_FIELDS = frozenset({"properties", "size", "chunks", "_properties", "_rows"})


class Unreadable(Metadata):
    """Stands in for metadata that could not be read, and raises that error when it is used."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def __getattribute__(self, name: str) -> Any:
        if name in Metadata.__dataclass_fields__:
            raise self._error
        return super().__getattribute__(name)


def native_properties(given: TensorProperties) -> _native.Properties:
    flags = bool(given.requires_grad), bool(given.pin_memory)
    return properties(given.dtype, given.layout, *flags, MEMORY_FORMATS.index(given.memory_format))


@collector_paused()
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
    def describe(key: str, entry: Any) -> tuple[Any, ...]:
        if not isinstance(entry, TensorStorageMetadata):
            return Entry(key)
        rows, own = unbuilt_rows(entry), entry.__dict__
        boxes = list(entry.chunks) if rows is None else (rows[0].table, rows[1])
        is_packed = rows is not None and "properties" not in own
        given = own["_properties"] if is_packed else native_properties(entry.properties)
        return key, given, entry.size, boxes

    return from_rows(Entry, itertools.starmap(describe, metadata.state_dict_metadata.items()))


@collector_paused()
def record_storage(metadata: Metadata, committed: _native.Table, ranks: int) -> None:
    """Fills in `storage_data` in the planner's metadata, which DCP returns to every rank."""
    entries = metadata.state_dict_metadata.values()
    if not any(is_lazy := [*map(unbuilt_rows, entries)]):
        # A default planner may cache this metadata and reuse it with the stock writer, so it must
        # hold only torch's classes.
        metadata.storage_data = dict(stored_items(committed))
        return
    columns = Columns(committed, travels=ranks > 1)
    metadata.storage_data = StorageTable(columns)
    for n, entry in itertools.compress(enumerate(entries), is_lazy):
        vars(entry)["_rows"] = columns, n


def attributes_of(metadata: Metadata) -> bytes:
    """Pickles the metadata outside its two tables: `planner_data`, and whatever a planner added."""
    per_entry = {
        key: _without(vars(entry), _ENTRY_FIELDS)
        for key, entry in metadata.state_dict_metadata.items()
        if not _ENTRY_FIELDS.issuperset(entry.__dict__)
    }
    return pickled_attributes(_without(vars(metadata), _TABLES), per_entry)
