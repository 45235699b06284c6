"""The load planner."""

import io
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
)
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem

from dcpfast import _compat
from dcpfast._io.garbage import collector_paused
from dcpfast._tensors.layouts import check_layout
from dcpfast._tensors.shards import Box, ShardFinder, sole_shard
from dcpfast.plugin.lazy import unbuilt_rows
from dcpfast.plugin.planners import hand_back_value, set_up_quickly
from dcpfast.plugin.read_items import Fields, PackedReads, fields_of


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
        set_up_quickly(self, state_dict, super().set_up_planner, metadata, is_coordinator)

    @collector_paused()
    def create_local_plan(self) -> LoadPlan:
        metadata = self.metadata
        assert metadata is not None
        saved = metadata.state_dict_metadata
        if self.state_dict.keys() != saved.keys():
            self._settle_keys(metadata)
        items, shards = list[Fields](), ShardFinder()
        for key, value in self.state_dict.items():
            if key not in saved:
                continue
            rows = unbuilt_rows(entry := saved[key])
            chunks = None if rows is None else _local_chunks(key, value, shards)
            if rows is None or chunks is None or value.shape != entry.size:  # type: ignore[union-attr]
                if isinstance(value, _compat.DTensor):
                    check_layout(key, value)
                made = create_default_local_load_plan({key: value}, metadata).items
                items += (tuple(map(_plain, fields_of(item))) for item in made)
                continue
            for found in rows[0].table.overlaps(rows[1], chunks):
                wanted = key, found.wanted_offsets, found.wanted
                stored = key, found.stored_offsets, found.stored
                items.append(
                    (False, *wanted, *stored, found.in_wanted, found.in_stored, found.sizes)
                )
        return LoadPlan(PackedReads.of(items))  # type: ignore[arg-type]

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


def _plain(field: Any) -> Any:
    """A `torch.Size` keeps NumPy's integers, which marshal would take for bytes."""
    return tuple(map(int, field)) if isinstance(field, tuple) else field
