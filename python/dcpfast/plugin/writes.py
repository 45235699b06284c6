"""Turns the items of a save plan into writes."""

import io
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.checkpoint.planner import SavePlanner, WriteItem

from dcpfast._io.garbage import collector_paused
from dcpfast._io.writing import Fetch, Write
from dcpfast._tensors.shards import sole_shard
from dcpfast.errors import CheckpointError
from dcpfast.plugin.lending import lent_tensors
from dcpfast.plugin.packed import PackedItems


@collector_paused()
def writes_of(items: Any, planner: SavePlanner) -> tuple[list[Write], Fetch]:
    """Returns a plan's writes, and a function that fetches a write's data from the planner.

    For a packed plan, a `WriteItem` is built only when the planner has to resolve it.
    """
    item_at: Callable[[int], WriteItem]
    if isinstance(items, PackedItems) and items.is_untouched:
        planned, item_at = items.keys_and_boxes(), items.item_at
    else:
        items = list(items)
        chunks = (item.tensor_data and item.tensor_data.chunk for item in items)
        planned = zip(range(len(items)), (item.index.fqn for item in items), chunks, strict=True)
        item_at = items.__getitem__
    lent, writes = lent_tensors(planner), []
    for position, key, box in planned:
        owner = None if box is None else lent.get(key)
        writes.append(Write(key, box, sole_shard(owner), owner, position))

    def fetch(write: Write) -> torch.Tensor | io.BytesIO:
        item = item_at(write.source)
        data = planner.resolve_data(item)
        if not isinstance(data, io.BytesIO if write.box is None else torch.Tensor):
            raise CheckpointError(
                f"key {write.key!r}: the planner resolved a {item.type.name} item to a "
                f"{type(data).__name__}. If it caches plans, the state has changed under it",
                key=write.key,
            )
        return data

    return writes, fetch
