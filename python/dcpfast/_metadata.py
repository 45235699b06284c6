"""torch's `Metadata` to and from the core's form of it."""

import functools
import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    Metadata,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)

from . import _inert, _native
from ._garbage import collector_paused
from ._lazy import Columns, LazyTensor, StorageTable, stored_items, unbuilt_rows
from ._tensors import short_name
from .errors import CheckpointError, CorruptCheckpoint

Fields = tuple[str, str, bool, int, bool]
"""Those of `TensorProperties`."""

_MEMORY_FORMATS = (torch.contiguous_format, torch.channels_last, torch.preserve_format)
_TABLES = frozenset({"state_dict_metadata", "storage_data"})
_ENTRY_FIELDS = frozenset({"properties", "size", "chunks", "_rows"})


class Unreadable(Metadata):
    """Raises, wherever it is first used, the error that kept the real metadata from being read."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def __getattribute__(self, name: str) -> Any:
        if name in Metadata.__dataclass_fields__:
            self.fail()
        return super().__getattribute__(name)

    def fail(self) -> NoReturn:
        raise self._error


@functools.cache
def _constant(name: str, kind: type) -> Any:
    """A dtype or a layout; a stand-in for one that this torch lacks."""
    found = vars(torch).get(name)
    return found if isinstance(found, kind) else _inert.inert_class("torch", name)


def properties_of(fields: Fields) -> TensorProperties:
    dtype, layout, requires_grad, memory_format, pin_memory = fields
    return TensorProperties(
        _constant(dtype, torch.dtype),
        _constant(layout, torch.layout),
        requires_grad,
        _MEMORY_FORMATS[memory_format],
        pin_memory,
    )


def fields_of(p: TensorProperties) -> Fields:
    dtype, layout = short_name(p.dtype), short_name(p.layout)
    memory_format = _MEMORY_FORMATS.index(p.memory_format)
    return dtype, layout, bool(p.requires_grad), memory_format, bool(p.pin_memory)


def fields_of_shard(shard: torch.Tensor, requires_grad: bool) -> Fields:
    """DCP calls every tensor contiguous, whatever its strides."""
    return short_name(shard.dtype), short_name(shard.layout), requires_grad, 0, shard.is_pinned()


@collector_paused()
def entries_of(columns: Columns) -> dict[str, Any]:
    return {
        key: BytesStorageMetadata()
        if fields is None
        else LazyTensor.of(columns, n, properties_of(fields), torch.Size(shape))
        for n, (key, fields, shape) in enumerate(columns.table.entries())
    }


def to_torch(checkpoint: _native.Checkpoint, path: Path, trusted: Iterable[Any]) -> Metadata:
    columns = Columns(checkpoint.table)
    entries = entries_of(columns)
    metadata = Metadata(entries, storage_data=StorageTable(columns, checkpoint))
    attributes = checkpoint.attributes()
    try:
        top, per_entry = _inert.loads(attributes, trusted)
        vars(metadata).update(_without(top, _TABLES))
        for key in per_entry.keys() & entries.keys():
            vars(entries[key]).update(_without(per_entry[key], _ENTRY_FIELDS))
        # An older torch saved fewer fields, or none.
        saved = metadata.storage_meta or StorageMeta()
        vars(saved).update(vars(StorageMeta()) | vars(saved))
        metadata.storage_meta = saved
    except Exception as error:
        raise CorruptCheckpoint(
            f"{path}: its metadata holds objects that cannot be rebuilt ({error!r}). "
            "Restore .metadata from a copy, or use an earlier checkpoint",
            str(path),
        ) from None
    return metadata


def _without(attributes: dict[str, Any], known: frozenset[str]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if name not in known}


@collector_paused()
def planned_entries(metadata: Metadata) -> list[Any]:
    def describe(entry: TensorStorageMetadata) -> tuple[Any, ...]:
        rows = unbuilt_rows(entry)
        chunks = list(entry.chunks) if rows is None else (rows[0].table, rows[1])
        return fields_of(entry.properties), entry.size, chunks

    return [
        (key, describe(entry) if isinstance(entry, TensorStorageMetadata) else None)
        for key, entry in metadata.state_dict_metadata.items()
    ]


def record_storage(metadata: Metadata, committed: _native.Table, ranks: int) -> None:
    """Say in the planner's metadata, which every rank gets back, where everything is stored."""
    entries = metadata.state_dict_metadata.values()
    lazy = [(n, entry) for n, entry in enumerate(entries) if unbuilt_rows(entry)]
    if not lazy:
        # A default planner may cache it for the stock writer, so it gets only torch's classes.
        metadata.storage_data = dict(stored_items(committed))
        return
    columns = Columns(committed, travels=ranks > 1)
    metadata.storage_data = StorageTable(columns)
    for n, entry in lazy:
        vars(entry)["_rows"] = columns, n


def pickled_attributes(metadata: Metadata) -> bytes:
    """All that is not in the two tables: `planner_data`, and whatever a planner added."""
    per_entry = {
        key: _without(vars(entry), _ENTRY_FIELDS)
        for key, entry in metadata.state_dict_metadata.items()
        if not vars(entry).keys() <= _ENTRY_FIELDS
    }
    try:
        return pickle.dumps((_without(vars(metadata), _TABLES), per_entry), protocol=4)
    except Exception as error:
        raise CheckpointError(
            f"the planner put something in the metadata that cannot be pickled ({error!r})"
        ) from None
