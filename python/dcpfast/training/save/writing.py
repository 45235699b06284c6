"""Writes a snapshot by its plan: with collectives for a save, and with none for a rescue."""

import io
import uuid
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch.distributed.checkpoint.metadata import StorageMeta

from dcpfast import _names, _native
from dcpfast._io.options import WriterOptions
from dcpfast._io.ranks import Ranks
from dcpfast._io.save import DCP_VERSION, Save, pickled_attributes
from dcpfast._io.writing import Audit, Write, serialized
from dcpfast.stats import timed
from dcpfast.training.save.plan import Plan
from dcpfast.training.save.refusals import Refusals
from dcpfast.training.save.sharing import Shares
from dcpfast.training.state import schema
from dcpfast.training.state.inventory import Snapshot


class Destination(NamedTuple):
    location: _native.Location
    options: WriterOptions

    def opened(
        self,
        world_size: int,
        save_id: str = "",
        alone_as: int | None = None,
        *,
        is_blocking: bool = False,
    ) -> Save:
        """A save that `is_blocking` leaves no cores to training."""
        return Save(
            *self,
            save_id=save_id or str(uuid.uuid4()),
            world_size=world_size,
            is_beside_training=not is_blocking,
            alone_as=alone_as,
        )


class Written(NamedTuple):
    bytes: int
    """What all ranks wrote."""
    shared_bytes: int
    """What they took over from an earlier checkpoint."""
    warnings: list[str]
    """Of what a load may not give back."""


class _Report(NamedTuple):
    files: list[bytes]
    """What the core needs to know of one rank's files."""
    size: int
    shared: int
    non_finite: list[str]


def writes_of(snapshot: Snapshot, plan: Plan) -> list[Write]:
    inventory, parts, owners = snapshot
    return [
        Write(key, None, None, None, layout if part is None else parts[part])
        if box is None or part is None
        else Write(key, box, parts[part], owners[part], None, inventory.is_trained[part])
        for key, box, part, layout in plan.rows
    ]


def write(
    save: Save,
    plan: Plan,
    token: str,
    ranks: Ranks,
    shares: Shares,
    *,
    audit: Audit | None,
    before_commit: Callable[[], object] = lambda: None,
    after_commit: Callable[[], None] = lambda: None,
) -> Written:
    """A collective. The first of the `ranks` commits, and calls the two functions."""
    refusals, is_committing = Refusals(), False

    def fetch(value: Write) -> io.BytesIO:
        refusals.note_value(value.key, value.source)
        return serialized(value.source)

    @torch.no_grad()
    def local() -> tuple[_Report, Refusals]:
        files = shares.write(save, plan.rank, token, fetch, audit)
        refusals.note_tensors(shares.writes)
        return _Report(files, save.stats.bytes, save.shared_bytes, save.non_finite), refusals

    def commit(results: list[tuple[_Report, Refusals]]) -> Written:
        nonlocal is_committing
        reports = [report for report, _ in results]
        non_finite = sorted({key for report in reports for key in report.non_finite})
        before_commit()
        with timed(save.stats, "commit"):
            meta = StorageMeta(save.shown_path, save.save_id)
            fields = {"planner_data": plan.all_paths, "storage_meta": meta, "version": DCP_VERSION}
            finiteness = schema.NON_FINITE_WEIGHTS if non_finite else schema.FINITE_WEIGHTS
            attributes = pickled_attributes(fields | {finiteness: True}, {})
            # From here on, only the core can tell whether the files may be removed.
            is_committing = True
            save.commit(plan.entries, attributes, [file for one in reports for file in one.files])
        after_commit()
        size, shared = sum(one.size for one in reports), sum(one.shared for one in reports)
        warnings = [
            *_warnings_of(plan, non_finite),
            *Refusals.warnings(found for _, found in results),
        ]
        return Written(size, shared, warnings)

    try:
        return ranks.decide(local, commit)
    finally:
        if ranks.rank == 0 and not is_committing:
            save.destination.discard_by_token(token)


def _warnings_of(plan: Plan, non_finite: list[str]) -> Iterator[str]:
    if non_finite:
        yield (
            f"the weights {_names.listed(non_finite, 3)} were saved with NaNs or infinities. A "
            "Checkpointer keeps its newest checkpoint whose weights are finite: `dcpfast ls` shows "
            "which that is, and resume(at=) goes back to it"
        )
    if names := plan.differences.diverged:
        yield (
            f"ranks hold different values for {_names.listed(names, 3)}, or for the optimizer's "
            "state of it. Each rank's is saved, but only this world size resumes with them all, "
            "and other tools see one rank's. If they are experts or pipeline stages, give each "
            "rank's a name of its own"
        )
