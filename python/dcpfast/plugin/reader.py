"""`FastReader`: fits one rank's load to DCP's storage reader protocol."""

import os
import time
import uuid
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from dcpfast import _native
from dcpfast._compat.dcp import Caller, dcp_caller, stock_attributes
from dcpfast._io.load import Load, different_saves, open_checkpoint
from dcpfast._io.options import (
    Located,
    PathLike,
    ReaderOptions,
    StorageOptions,
    is_supported,
    locate,
    options_of,
)
from dcpfast.errors import CheckpointError, NotSupported
from dcpfast.plugin.callers import ranks_of
from dcpfast.plugin.lazy import StorageTable
from dcpfast.plugin.metadata import Unreadable, to_torch
from dcpfast.plugin.planners import box_interleaved
from dcpfast.plugin.read_items import columns_of
from dcpfast.plugin.reads import PlanReader, fingerprint_of, with_fingerprint
from dcpfast.plugin.repairs import Repair, Repairs, prepare_repairs
from dcpfast.stats import ReadStats, timed

_WORLD_SIZE = _native.SCHEMA["WORLD_SIZE"]


class FastReader(StorageReader, Located):
    """Reads a DCP checkpoint, ours or stock torch's, and verifies every byte that it uses.

    A load is right or it raises. After one that raised, the destinations are undefined.

    Args:
        path: A local or mounted directory, or an s3://, gs:// or az:// URL.
        verify: Check checksums. Files, sizes and coverage are checked either way.
        thread_count: By default this rank's share of the cores, from 4 to 16. Under direct I/O,
            it has at least its share of 16.
        direct_io: Whether to bypass the page cache. By default, on local disks only.
        trusted_classes: Classes that a planner put in the metadata, to be rebuilt for real.
            Objects of any other class come back as inert stand-ins.
        repair: Under `dcp.load` and a default planner, match keys across wrappers such as
            `_orig_mod.`, give fresh optimizer state to a parameter that was saved with none, keep
            the optimizer's switches that an older torch did not save, and warn of saved optimizer
            state that is left unread.
        process_group: The ranks that load. It is needed only where `dcp.load` is not the caller.
        storage_options: For a URL, its endpoint, keys and so on, under fsspec's names.

    Attributes:
        stats: What this rank did in the last load, and how far it was verified.
        report: What this rank repaired in the last load.
    """

    def __init__(
        self,
        path: PathLike,
        _extension_registry: object = None,
        *,
        verify: bool = True,
        thread_count: int | None = None,
        direct_io: bool | None = None,
        trusted_classes: Iterable[type] = (),
        repair: bool = True,
        process_group: dist.ProcessGroup | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        if _extension_registry is not None:
            raise NotSupported(
                "FastReader does not support _extension_registry. It reads stream.zstd without "
                "one; for other extensions, use FileSystemReader"
            )
        vars(self).update(stock_attributes("Reader"))
        self._location = locate(path, storage_options)
        self.verify = verify
        self.thread_count = thread_count
        self.direct_io = direct_io
        self.trusted_classes = tuple(trusted_classes)
        self.repair = repair
        self.process_group = process_group
        options_of(ReaderOptions, self)
        self.load_id = str(uuid.uuid4())
        self.stats = ReadStats()
        self.report: list[Repair] = []
        self.storage_data: Any = {}
        self._caller: Caller | None = None
        self._plans: PlanReader | None = None
        self._repairs: Repairs | None = None
        self._set_up_at = time.perf_counter()

    def __getstate__(self) -> dict[str, Any]:
        of_a_load = dict.fromkeys(["_caller", "_plans", "_repairs", "process_group"])
        return vars(self) | of_a_load | {"storage_data": {}}

    @property
    def path(self) -> Any:
        """A `Path` for a local location, and text for a URL."""
        return self._location.path

    @path.setter
    def path(self, path: PathLike) -> None:
        self._location = self._location.with_path(os.fsdecode(path))

    @property
    def checkpoint_id(self) -> PathLike:
        return self._location.path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: PathLike) -> bool:
        return is_supported(checkpoint_id)

    def reset(self, checkpoint_id: PathLike | None = None) -> None:
        if checkpoint_id:
            self._location = self._location.with_path(os.fsdecode(checkpoint_id))
        self.load_id = str(uuid.uuid4())
        self._plans, self.storage_data = None, {}

    # It takes no kwargs, or DCP would retry a failure by rank and leave the collectives.
    def read_metadata(self) -> Metadata:
        """Reads the checkpoint's metadata; of a rank-local save, the union. It executes nothing."""
        self.stats, caller = ReadStats(), dcp_caller()
        try:
            with timed(self.stats, "metadata"):
                load = self._load_of(self._open(caller))
                metadata = to_torch(load)
        except (CheckpointError, OSError) as error:
            # dcp.load would turn the error into "metadata is None".
            if caller is None:
                raise
            return Unreadable(error)
        vars(metadata.storage_meta)["load_id"] = self.load_id
        self._caller, self._plans = caller, PlanReader(load)
        return metadata

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        caller, self._caller = self._caller or dcp_caller(), None
        ranks_of(self.process_group, caller, warn_as="FastReader")
        self.rank, self.use_collectives = kwargs.get("rank"), kwargs.get("use_collectives", True)
        self.storage_data = table = metadata.storage_data
        if isinstance(table, StorageTable) and table.checkpoint is not None:
            checkpoint = table.checkpoint
        else:
            checkpoint = self._open(caller) if self._plans is None else self._plans.load.checkpoint
        self.stats = ReadStats(seconds=dict(self.stats.seconds))
        self._plans = PlanReader(self._load_of(checkpoint), table)
        self._set_up_at = time.perf_counter()
        self.report, self._repairs = [], None
        if self.repair and caller is not None:
            value_of = self._plans.value_of
            self._repairs = prepare_repairs(caller.planner, metadata, is_coordinator, value_of)
        for key, target in box_interleaved(caller and caller.planner).items():
            entry = metadata.state_dict_metadata.get(key)
            if isinstance(entry, TensorStorageMetadata) and entry.size == target.shape:
                self._plans.load.check_order(key, entry.chunks, target)

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        # An error here reaches every rank before any of them touches a tensor.
        self._plan_reader().rows_of(columns_of(plan.items)[0])
        return self._signed(plan)

    def _signed(self, plan: LoadPlan) -> LoadPlan:
        """Has the plan say which save this rank has opened."""
        return with_fingerprint(plan, self._plan_reader().load.checkpoint.fingerprint)

    def _is_of_another_save(self, plan: LoadPlan) -> bool:
        return fingerprint_of(plan) not in (None, self._plan_reader().load.checkpoint.fingerprint)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        if others := [rank for rank, plan in enumerate(plans) if self._is_of_another_save(plan)]:
            raise different_saves(self.path, f"the coordinator and ranks {others}")
        # A planner may have dropped the ranks' own fingerprints. They then check for themselves.
        fingerprint = self._plan_reader().load.checkpoint.fingerprint
        return [with_fingerprint(plan, fingerprint) for plan in plans]

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        reader = self._plan_reader()
        self.stats.seconds["plan"] = time.perf_counter() - self._set_up_at
        if self._is_of_another_save(plan):
            raise different_saves(self.path, "the coordinator and this rank")
        reader.read(plan.items, planner)
        reader.load.log()
        if self._repairs is not None:
            self.report, self._repairs = self._repairs.finish(reader.load.path), None
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _reported_by_repairs(self) -> list[str]:
        """The keys that this rank will warn of as unread."""
        unread = {} if self._repairs is None else self._repairs.unread
        return [key for keys in unread.values() for key in keys]

    def _open(self, caller: Caller | None) -> _native.Checkpoint:
        # A rank that loads by itself still takes its own copies.
        in_a_job = caller if caller is not None and caller.world_size > 1 else None
        ranks = ranks_of(self.process_group, in_a_job)
        readers = ranks_of(self.process_group, caller or Caller(0, 1, None)).world_size
        options = options_of(ReaderOptions, self)
        checkpoint = open_checkpoint(self._location, options, ranks.rank, ranks.world_size, readers)
        if not checkpoint.has_copies():
            return checkpoint
        saved_size = PlanReader(self._load_of(checkpoint)).value_of(_WORLD_SIZE)
        if not isinstance(saved_size, int):
            return checkpoint
        return checkpoint.with_own_copies(ranks.rank, ranks.world_size, saved_size)

    def _load_of(self, checkpoint: _native.Checkpoint) -> Load:
        return Load(self.path, checkpoint, options_of(ReaderOptions, self), self.stats)

    def _plan_reader(self) -> PlanReader:
        if self._plans is None:
            raise CheckpointError("FastReader was used before set_up_storage_reader")
        self._plans.use(self.storage_data)
        return self._plans
