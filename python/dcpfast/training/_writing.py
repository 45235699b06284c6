"""Writes a snapshot, by DCP's own protocol between a planner and a storage writer.

`dcp.save` would do the same, but it raises a BaseException, sends the metadata to every rank, and
cannot be made to take no collective at all.
"""

import torch
from torch.distributed.checkpoint.planner import SavePlan
from torch.distributed.checkpoint.storage import WriteResult

from .._options import PathLike
from ..writer import FastWriter
from . import _agreement, _planners
from ._agreement import Agreement
from ._contents import Contents
from ._ranks import Ranks
from ._snapshot import Snapshot


def together(path: PathLike, snapshot: Snapshot, ranks: Ranks, step: int | None = None) -> None:
    agreement = Agreement({}, has_stages=False)
    if ranks.size > 1:
        agreement = ranks.decide(lambda: _agreement.claims_of(snapshot), _agreement.judge)
    save = _Save(ranks)
    plan = ranks.share_out(lambda: save.plan(path, snapshot, agreement, step), save.plan_all)
    ranks.decide(lambda: save.write(plan), save.commit)


class _Save:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks

    @torch.no_grad()
    def plan(
        self, path: PathLike, snapshot: Snapshot, agreement: Agreement, step: int | None
    ) -> SavePlan:
        rank = self._ranks.rank
        contents = Contents(snapshot, agreement, rank, self._ranks.size, step)
        self._writer = FastWriter(path)
        self._writer.set_up_storage_writer(rank == 0, rank=rank)
        self._planner = _planners.SavePlanner(contents.paths)
        self._planner.set_up_planner(contents.values, is_coordinator=rank == 0)
        return self._writer.prepare_local_plan(self._planner.create_local_plan())

    def plan_all(self, plans: list[SavePlan]) -> list[SavePlan]:
        plans, self._metadata = self._planner.create_global_plan(plans)
        return self._writer.prepare_global_plan(plans)

    @torch.no_grad()
    def write(self, plan: SavePlan) -> list[WriteResult]:
        return self._writer.write_data(self._planner.finish_plan(plan), self._planner).wait()

    def commit(self, results: list[list[WriteResult]]) -> None:
        self._writer.finish(self._metadata, results)
