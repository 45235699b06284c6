"""Writes a snapshot, by DCP's own protocol between a planner and a storage writer.

`dcp.save` would do the same, but it raises a BaseException, sends the metadata to every rank, and
cannot be made to take no collective at all.
"""

from collections.abc import Callable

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


def together(path: PathLike, snapshot: Snapshot, ranks: Ranks) -> None:
    agreement = Agreement({}, has_stages=False)
    if ranks.size > 1:
        agreement = ranks.decide(lambda: _agreement.claims_of(snapshot), _agreement.judge)
    save = _Save(ranks)
    plan = ranks.share_out(lambda: save.plan(path, snapshot, agreement), save.plan_all)
    ranks.decide(lambda: save.write(plan), save.commit)


def alone(
    path: PathLike,
    snapshot: Snapshot,
    ranks: Ranks,
    has_stages: bool,
    save_id: str,
    check: Callable[[], None],
) -> None:
    """This rank's part of a rank-local save, which is committed only if `check` then passes.

    It cannot know what the others have, so it writes all that it has.
    """
    agreement = Agreement(dict.fromkeys(snapshot.varying, ranks.rank), has_stages)
    save = _Save(ranks, alone_as=save_id)
    (plan,) = save.plan_all([save.plan(path, snapshot, agreement)])
    results = save.write(plan)
    check()
    save.commit([results])


class _Save:
    def __init__(self, ranks: Ranks, alone_as: str | None = None) -> None:
        self._ranks, self._alone_as = ranks, alone_as

    @torch.no_grad()
    def plan(self, path: PathLike, snapshot: Snapshot, agreement: Agreement) -> SavePlan:
        rank, size, is_alone = self._ranks.rank, self._ranks.size, self._alone_as is not None
        contents = Contents(snapshot, agreement, rank, size)
        self._writer = FastWriter(path)
        self._writer.set_up_storage_writer(
            rank == 0, rank=rank, use_collectives=not is_alone, save_id=self._alone_as
        )
        self._planner = _planners.SavePlanner(contents.paths, self._ranks.group)
        self._planner.set_up_planner(contents.values, is_coordinator=is_alone or rank == 0)
        return self._writer.prepare_local_plan(self._planner.create_local_plan())

    def plan_all(self, plans: list[SavePlan]) -> list[SavePlan]:
        plans, self._metadata = self._planner.create_global_plan(plans)
        return self._writer.prepare_global_plan(plans)

    @torch.no_grad()
    def write(self, plan: SavePlan) -> list[WriteResult]:
        return self._writer.write_data(self._planner.finish_plan(plan), self._planner).wait()

    def commit(self, results: list[list[WriteResult]]) -> None:
        self._writer.finish(self._metadata, results)
