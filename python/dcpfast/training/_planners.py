"""The planners of every training save and load. They are given flat state."""

import io
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import ReadItem

from ..planners import FastLoadPlanner, FastSavePlanner
from ._trees import Path


class SavePlanner(FastSavePlanner):
    """Records each key's path, as flattening would have, for tools that nest the keys again."""

    def __init__(self, paths: dict[str, Path], group: dist.ProcessGroup | None) -> None:
        super().__init__()
        self.mappings, self._group = paths, group

    def _process_group(self) -> dist.ProcessGroup | None:
        return self._group

    def set_up_planner(
        self,
        state_dict: dict[str, Any],
        storage_meta: StorageMeta | None = None,
        is_coordinator: bool = False,
    ) -> None:
        self.state_dict, self.is_coordinator = state_dict, is_coordinator


class LoadPlanner(FastLoadPlanner):
    """Leaves non-tensor values as their bytes, since the default would run any pickle."""

    def __init__(self, targets: dict[str, Any], metadata: Metadata) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.set_up_planner(targets, metadata)

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        self.state_dict[read_item.dest_index.fqn] = value
