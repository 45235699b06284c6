"""torch's `Metadata` to and from the core's form of it."""

import collections
import functools
import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)

from . import _compat, _inert, _native
from ._tensors import short_name
from .errors import CheckpointError, CorruptCheckpoint

_MEMORY_FORMATS = (torch.contiguous_format, torch.channels_last, torch.preserve_format)
_TABLES = frozenset({"state_dict_metadata", "storage_data"})
_ENTRY_FIELDS = frozenset({"properties", "size", "chunks"})


class StorageTable(collections.UserDict[MetadataIndex, Any]):
    """`Metadata.storage_data`, which is built only if something other than the reader wants it."""

    def __init__(self, checkpoint: _native.Checkpoint) -> None:
        self.checkpoint = checkpoint

    @property
    def is_untouched(self) -> bool:
        return "data" not in vars(self)

    @functools.cached_property
    def data(self) -> dict[MetadataIndex, Any]:  # type: ignore[override]
        indexes = (
            MetadataIndex(key, offsets, n) if properties else MetadataIndex(key)
            for entry, (key, properties, _) in enumerate(self.checkpoint.entries())
            for n, (offsets, _) in enumerate(self.checkpoint.chunks(entry))
        )
        rows = zip(indexes, self.checkpoint.locations(), strict=True)
        return {index: _compat.storage_info(*place) for index, place in rows if place}

    def copy(self) -> dict[MetadataIndex, Any]:  # type: ignore[override]
        return dict(self.data)

    __copy__ = copy  # type: ignore[assignment]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.data.items())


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


def to_torch(checkpoint: _native.Checkpoint, path: Path, trusted: Iterable[Any]) -> Metadata:
    entries: dict[str, Any] = {}
    for n, (key, properties, shape) in enumerate(checkpoint.entries()):
        if properties is None:
            entries[key] = BytesStorageMetadata()
            continue
        dtype, layout, requires_grad, memory_format, pin_memory = properties
        entries[key] = TensorStorageMetadata(
            TensorProperties(
                _constant(dtype, torch.dtype),
                _constant(layout, torch.layout),
                requires_grad,
                _MEMORY_FORMATS[memory_format],
                pin_memory,
            ),
            torch.Size(shape),
            [ChunkStorageMetadata(torch.Size(at), torch.Size(n)) for at, n in checkpoint.chunks(n)],
        )
    metadata = Metadata(entries, storage_data=StorageTable(checkpoint))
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


def planned_entries(metadata: Metadata) -> list[Any]:
    def describe(entry: TensorStorageMetadata) -> tuple[Any, ...]:
        p = entry.properties
        memory_format = _MEMORY_FORMATS.index(p.memory_format)
        dtype, layout = short_name(p.dtype), short_name(p.layout)
        properties = dtype, layout, bool(p.requires_grad), memory_format, bool(p.pin_memory)
        return properties, entry.size, entry.chunks

    return [
        (key, describe(entry) if isinstance(entry, TensorStorageMetadata) else None)
        for key, entry in metadata.state_dict_metadata.items()
    ]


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
