"""The load planner."""

import copy
import functools
import io
import marshal
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import (
    DefaultLoadPlanner,
    create_default_local_load_plan,
)
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
)
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, ReadItem

from dcpfast import _compat
from dcpfast._io.garbage import collector_paused
from dcpfast._tensors.arrays import Dims
from dcpfast._tensors.layouts import check_layout
from dcpfast._tensors.shards import Box, ShardFinder, sole_shard
from dcpfast.plugin.lazy import LazyList, unbuilt_rows
from dcpfast.plugin.planners import hand_back_value, set_up_quickly

# Items share equal `torch.Size` objects, since the garbage collector visits every object.
_size = functools.lru_cache(maxsize=1024)(torch.Size)
_Index = tuple[str, Dims | None, int | None]
"""The arguments of a `MetadataIndex`."""


class FastLoadPlanner(DefaultLoadPlanner):
    """`DefaultLoadPlanner` for large checkpoints. It has the same arguments, hooks and results.

    With `FastReader` it finds the chunks that it needs without making an object of each.
    """

    @collector_paused()
    def set_up_planner(
        self,
        state_dict: dict[str, Any],
        metadata: Metadata | None = None,
        is_coordinator: bool = False,
    ) -> None:
        set_up = super().set_up_planner
        set_up_quickly(self, lambda: set_up(state_dict, metadata, is_coordinator))

    @collector_paused()
    def create_local_plan(self) -> LoadPlan:
        metadata = self.metadata
        assert metadata is not None
        saved = metadata.state_dict_metadata
        if self.state_dict.keys() != saved.keys():
            self._settle_keys(metadata)
        items, shards = [], ShardFinder()
        for key, value in self.state_dict.items():
            if key not in saved:
                continue
            rows = unbuilt_rows(entry := saved[key])
            chunks = None if rows is None else _local_chunks(key, value, shards)
            if rows is None or chunks is None or value.size() != entry.size:  # type: ignore[union-attr]
                if isinstance(value, _compat.DTensor):
                    check_layout(key, value)
                items += create_default_local_load_plan({key: value}, metadata).items
                continue
            for found in rows[0].table.overlaps(rows[1], chunks):
                wanted = key, chunks[found.wanted].offsets, found.wanted
                stored = key, found.stored_offsets, found.stored
                items.append(_item(wanted, found.in_wanted, stored, found.in_stored, found.sizes))
        return LoadPlan(_Items(items))  # type: ignore[arg-type]

    def finish_plan(self, new_plan: LoadPlan) -> LoadPlan:
        # Unlike `dataclasses.replace`, a copy keeps the attributes that a reader has added.
        plan = copy.copy(new_plan)
        plan.items = list(new_plan.items)
        return plan

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        super().load_bytes(read_item, value)
        hand_back_value(self, read_item.dest_index.fqn)

    def _settle_keys(self, metadata: Metadata) -> None:
        """Lets the default planner refuse missing keys, or flatten the state as torch 2.3 did.

        The metadata that it is given has no tensors, so that it builds no chunks.
        """
        self.metadata = Metadata(
            dict.fromkeys(metadata.state_dict_metadata, BytesStorageMetadata())
        )
        try:
            super().create_local_plan()
        finally:
            self.metadata = metadata


def _local_chunks(
    key: str, value: Any, shards: ShardFinder
) -> Sequence[ChunkStorageMetadata | Box] | None:
    """Returns this rank's boxes of `value`, or None for a type that is left to torch."""
    if sole_shard(value) is not None:
        return shards.boxes(key, value)
    if type(value) is _compat.Boxed:
        return value.__create_chunk_list__()
    if type(value) is _compat.ShardedTensor:
        places = (shard.metadata for shard in value.local_shards())
        return [
            ChunkStorageMetadata(torch.Size(at.shard_offsets), torch.Size(at.shard_sizes))
            for at in places
        ]
    return None


def _item(wanted: _Index, to: Dims, stored: _Index, start: Dims, lengths: Dims) -> ReadItem:
    index = MetadataIndex(*wanted)
    return ReadItem(
        LoadItemType.BYTE_IO if index.offset is None else LoadItemType.TENSOR,
        index,
        _size(to),
        index if stored == wanted else MetadataIndex(*stored),
        _size(start),
        _size(lengths),
    )


def _fields(item: ReadItem) -> tuple[Any, ...]:
    def ints(sizes: torch.Size) -> tuple[int, ...]:
        # A torch.Size keeps NumPy's integers, which marshal would take for bytes.
        return tuple(map(int, sizes))

    def of(index: MetadataIndex) -> tuple[Any, ...]:
        return index.fqn, None if index.offset is None else ints(index.offset), index.index

    to, start, lengths = map(ints, (item.dest_offsets, item.storage_offsets, item.lengths))
    return of(item.dest_index), to, of(item.storage_index), start, lengths


class _Items(LazyList):
    """`LoadPlan.items`, pickled as one byte string, which the coordinator returns unopened."""

    _packed: bytes

    def unpack(self) -> list[Any]:
        return [_item(*fields) for fields in marshal.loads(self._packed)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not self.is_untouched and all(map(_is_ordinary, self.data)):
            return _Items, (), {"_packed": marshal.dumps([*map(_fields, self.data)])}
        return super().__reduce_ex__(protocol)


def _is_ordinary(item: ReadItem) -> bool:
    is_value = item.type is LoadItemType.BYTE_IO
    return type(item) is ReadItem and is_value == (item.dest_index.offset is None)
