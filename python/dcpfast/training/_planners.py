"""The planners of every training save and load. They are given flat state."""

import dataclasses
import io
from typing import Any

from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import ReadItem, SavePlan

from ._trees import Path


class SavePlanner(DefaultSavePlanner):
    """Records each key's path, as flattening would have, for tools that nest the keys again."""

    def __init__(self, paths: dict[str, Path]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._paths = paths

    def create_local_plan(self) -> SavePlan:
        return dataclasses.replace(super().create_local_plan(), planner_data=self._paths)

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        paths = {key: path for plan in all_plans for key, path in plan.planner_data.items()}
        plans, metadata = super().create_global_plan(
            [dataclasses.replace(plan, planner_data=None) for plan in all_plans]
        )
        metadata.planner_data = paths
        return plans, metadata


class LoadPlanner(DefaultLoadPlanner):
    """Leaves non-tensor values as their bytes, since the default would run any pickle."""

    def __init__(self, targets: dict[str, Any], metadata: Metadata) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.set_up_planner(targets, metadata)

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        self.state_dict[read_item.dest_index.fqn] = value
