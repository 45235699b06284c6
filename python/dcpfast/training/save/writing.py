"""Writes a snapshot: with collectives for a save, and with none for a rescue."""

import contextlib
import dataclasses
import functools
import io
import uuid
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.distributed.checkpoint.metadata import StorageMeta

from dcpfast import _native
from dcpfast._io.garbage import collector_paused
from dcpfast._io.native import Entry, TableRows, properties_of_shard
from dcpfast._io.options import WriterOptions
from dcpfast._io.plans import PlanCache, PlanMessage, RankPlan, Receipt, assigned_rows
from dcpfast._io.ranks import Ranks
from dcpfast._io.save import DCP_VERSION, Save, new_token, pickled_attributes
from dcpfast._io.writing import Write, serialized
from dcpfast._tensors.shards import ShardFinder
from dcpfast.stats import logger, timed
from dcpfast.training.save import replicas
from dcpfast.training.save.agreement import Agreement, agree, claims_of
from dcpfast.training.save.contents import FlatState
from dcpfast.training.save.refusals import refusals_in
from dcpfast.training.save.sharing import Group, History, Offer
from dcpfast.training.save.snapshot import Elsewhere, Snapshot
from dcpfast.training.save.unchanged import count_of_keys_if_stored
from dcpfast.training.state import schema


class Destination(NamedTuple):
    location: _native.Location
    options: WriterOptions


class Saved(NamedTuple):
    save: Save
    """This rank's part."""
    bytes: int
    """What all ranks wrote."""
    shared_bytes: int
    """What they took over from an earlier checkpoint."""
    warnings: list[str]
    """Of what a load may not give back."""
    has_diverged: bool
    """Whether any replicas differed."""


class PlannedSave:
    """A save on whose contents the ranks have agreed. Each method is a collective."""

    def __init__(self, destination: Destination, snapshot: Snapshot, ranks: Ranks) -> None:
        self._options, self._ranks = destination.options, ranks
        self._snapshot = snapshot
        self._agreement = agreement = agree(snapshot, ranks)
        self._save = save = _RankSave(ranks, str(uuid.uuid4()), is_alone=False)
        plan = functools.partial(save.plan, destination, snapshot, agreement)
        self._share = ranks.decide_for_each(plan, save.assign)

    def is_same_as(self, checkpoint: _native.Location) -> bool:
        """Each rank reads back the share that it would write."""
        save, ranks = self._save, self._ranks
        return ranks.decide(
            lambda: count_of_keys_if_stored(
                checkpoint, self._options, ranks, save.writes_of(self._share)
            ),
            lambda counts: set(counts) == {save.count_of_keys()},
        )

    def find_unchanged(
        self,
        history: History,
        offers: Callable[[], list[Offer]],
        locate: Callable[[str], _native.Location],
    ) -> None:
        """Sets aside what an earlier checkpoint may have. The first rank calls `offers`."""
        save, none = self._save, [Offer(None, [], [])] * self._ranks.size
        folder, *names = self._ranks.decide_for_each(
            lambda: save.sort(history, self._snapshot, self._share),
            lambda have_groups: offers() if any(have_groups) else none,
        )
        save.earlier, save.offered = locate(folder) if folder else None, names

    def write(self) -> Saved:
        save, diverged = self._save, self._agreement.diverged
        with contextlib.closing(save):
            totals = self._ranks.decide(lambda: save.write(self._share), save.commit)
        warnings = [replicas.warning_for(diverged)] if diverged else []
        return Saved(save.save, *totals, warnings + refusals_in(save.values), bool(diverged))


def save_alone(
    destination: Destination,
    snapshot: Snapshot,
    ranks: Ranks,
    has_stages: bool,
    save_id: str,
    check: Callable[[], None],
) -> None:
    """Writes this rank's part of a rank-local save, and commits it only if `check` then passes.

    The rank cannot know what the others have, so it writes all that it has. It adds its
    claims, so that the ranks can be compared afterwards.
    """
    if ranks.size > 1:
        claims = claims_of(snapshot, ranks.size, is_alone=True)
        own = snapshot.own | {schema.CLAIMS: claims.packed()}
        snapshot = dataclasses.replace(snapshot, own=own)
    agreement = Agreement(dict.fromkeys(snapshot.varying, ranks.rank), has_stages, {})
    save = _RankSave(ranks, save_id, is_alone=True)
    (share,) = save.assign([save.plan(destination, snapshot, agreement)])
    with contextlib.closing(save):
        report = save.write(share)
        check()
        save.commit([report])
    save.save.log()
    for message in refusals_in(save.values):
        logger.warning("%s", message)


class _Share(NamedTuple):
    """The coordinator's reply to one rank's plan."""

    assigned: bytes
    receipt: Receipt | None
    token: str


class _Report(NamedTuple):
    files: list[bytes]
    """What the core needs to know of one rank's files."""
    size: int
    shared: int


class _RankSave:
    """The steps of a save on one rank. Only the coordinator takes `assign` and `commit`."""

    def __init__(self, ranks: Ranks, save_id: str, is_alone: bool) -> None:
        self._ranks, self._save_id, self._is_alone = ranks, save_id, is_alone
        self._commits = is_alone or ranks.rank == 0
        # A rescue may run beside a background save, so it leaves the group's cache alone.
        self._cache = PlanCache() if is_alone else ranks.plan_cache()
        self._uncommitted_token: str | None = None
        self._sorted: tuple[History, list[Write], list[Group]] | None = None
        self.earlier: _native.Location | None = None
        self.offered: list[list[str]] = []

    @torch.no_grad()
    @collector_paused()
    def plan(
        self, destination: Destination, snapshot: Snapshot, agreement: Agreement
    ) -> PlanMessage:
        rank, size = self._ranks.rank, self._ranks.size
        state = FlatState(snapshot, agreement, rank, size)
        self.values = {key: it for key, it in state.values.items() if not isinstance(it, Elsewhere)}
        self._paths = state.paths
        alone_as = rank if self._is_alone else None
        self.save = Save(*destination, save_id=self._save_id, world_size=size, alone_as=alone_as)
        self._shown_path = str(destination.location.path)
        if self._commits or not destination.options.shared_filesystem:
            self.save.destination.check()
        entries, finder = [], ShardFinder()
        self._writes: list[Write] = []
        for key, value in state.values.items():
            if isinstance(value, Elsewhere):
                # It is listed with no box, so that the keys keep their order.
                likeness = torch.empty(0, dtype=value.dtype, device="cpu")
                entries.append(Entry(key, properties_of_shard(likeness, False), value.shape, []))
                continue
            if not isinstance(value, torch.Tensor):
                entries.append(Entry(key))
                self._writes.append(Write(key, None, None, None, value))
                continue
            shape, shards = finder.shards(key, value)
            if shards:
                properties = properties_of_shard(shards[0].tensor, value.requires_grad)
                entries.append(Entry(key, properties, shape, [shard.box for shard in shards]))
                self._writes += (Write(key, box, tensor, value) for box, tensor in shards)
        self._plan = RankPlan.of(entries, state.paths)
        return self._cache.message_for(self._plan)

    def assign(self, messages: list[PlanMessage]) -> list[_Share]:
        plans = [message.plan for message in messages]
        self._global_plan, receipt = self._cache.global_plan(plans, to_lowest_rank=False)
        token = self._uncommitted_token = new_token()
        return [_Share(assigned, receipt, token) for assigned in self._global_plan.assigned]

    def count_of_keys(self) -> int:
        return len(self._global_plan.table.entries())

    def writes_of(self, share: _Share) -> list[Write]:
        return [self._writes[row] for row in assigned_rows(share.assigned, len(self._writes))]

    def sort(self, history: History, snapshot: Snapshot, share: _Share) -> bool:
        """Returns whether there is any group of tensors that may be unchanged."""
        self._sorted = history, *history.sort(snapshot, self._paths, self.writes_of(share))
        return bool(self._sorted[2])

    @torch.no_grad()
    def write(self, share: _Share) -> _Report:
        self._cache.note_receipt(self._plan.digest, share.receipt)
        history, writes, groups = self._sorted or (None, self.writes_of(share), [])
        save, rank = self.save, self._ranks.rank
        files = [save.write(rank, share.token, writes, _serialized_value)]
        for number, members in groups:
            file = _native.GroupFile(number, *self.offered)
            files.append(save.write_group(rank, share.token, members, file, self.earlier))
        if history is not None:
            history.note(files)
        return _Report(files, save.stats.bytes, save.shared_bytes)

    def commit(self, reports: list[_Report]) -> tuple[int, int]:
        """Returns the bytes that all ranks wrote, and those that they shared."""
        with timed(self.save.stats, "commit"):
            table = self._global_plan.table
            entries = [
                Entry(entry.key, entry.properties, entry.shape, TableRows(table, number))
                for number, entry in enumerate(table.entries())
            ]
            of_metadata = {
                "planner_data": self._global_plan.paths,
                "storage_meta": StorageMeta(self._shown_path, self._save_id),
                "version": DCP_VERSION,
            }
            attributes = pickled_attributes(of_metadata, {})
            # From here on, only the core can tell whether the files may be removed.
            self._uncommitted_token = None
            self.save.commit(entries, attributes, [it for report in reports for it in report.files])
        return sum(it.size for it in reports), sum(it.shared for it in reports)

    def close(self) -> None:
        """On the coordinator, removes all ranks' files if the save did not reach its commit."""
        if self._uncommitted_token is not None:
            self.save.destination.discard_by_token(self._uncommitted_token)


def _serialized_value(write: Write) -> io.BytesIO:
    return serialized(write.source)
