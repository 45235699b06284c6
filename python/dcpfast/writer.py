"""The storage writer."""

import contextlib
import dataclasses
import threading
import time
import uuid
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from . import _compat, _metadata, _native, _options, _rank_local
from ._options import PathLike
from ._results import Report, Results, check_whole, count_results
from ._saving import Saving
from ._staging import Stager
from .errors import CheckpointError, NotSupported
from .planners import FastSavePlanner
from .stats import WriteStats, logger, timed

__all__ = ["FastWriter"]

_LATEST = 0


class _Save(NamedTuple):
    """One save, as it was set up."""

    path: Path
    destination: _native.Destination
    rank: int | None
    commits: bool
    started: float


class FastWriter(StorageWriter, AsyncStager):
    """Writes a checksummed DCP checkpoint, and replaces any that is at `path` atomically.

    It takes the arguments of `FileSystemWriter`, in the same order.

    Args:
        path: A local or mounted directory.
        single_file_per_rank: If false, each item gets a file; if true, each thread at most one.
        sync_files: Make the save durable before it returns. Without this, a power cut can lose
            both the old checkpoint and the new.
        thread_count: By default this rank's share of the cores, from 4 to 16.
        per_thread_copy_ahead: Has no effect: copies from a device run ahead by a fixed ring.
        cache_staged_state_dict: Keep the host buffers of `dcp.async_save` for the next save.
        overwrite: If false, refuse a directory that holds a checkpoint.
        shared_filesystem: False if the ranks write to node-local disks, to be gathered later.
        visibility_timeout: Seconds to wait for other hosts' files to appear. By default 90 on a
            network file system, and 10 on a local one.
        direct_io: Whether to bypass the page cache. By default, on local disks only.
        stock_file_names: Give each rank one file, `__{rank}_0.distcp`, for tools that go by that
            name. Such a save takes only a directory that holds no checkpoint.

    Attributes:
        stats: What this rank did in the last save.
    """

    def __init__(
        self,
        path: PathLike,
        single_file_per_rank: bool = True,
        sync_files: bool = True,
        thread_count: int | None = None,
        per_thread_copy_ahead: int = 10_000_000,
        cache_staged_state_dict: bool = True,
        overwrite: bool = True,
        _extensions: Sequence[object] | None = None,
        serialization_format: object = "torch_save",
        *,
        shared_filesystem: bool = True,
        visibility_timeout: float | None = None,
        direct_io: bool | None = None,
        stock_file_names: bool = False,
    ) -> None:
        if _extensions:
            raise NotSupported("FastWriter does not support _extensions. Use FileSystemWriter")
        if getattr(serialization_format, "value", serialization_format) != "torch_save":
            raise NotSupported(
                f"FastWriter does not support serialization_format={serialization_format}. "
                "Use FileSystemWriter"
            )
        if visibility_timeout is not None and not visibility_timeout >= 0:
            raise NotSupported(f"visibility_timeout must be 0 or more, not {visibility_timeout}")
        self.path = _options.local_path(path)
        self.single_file_per_rank = single_file_per_rank
        self.sync_files = sync_files
        self.thread_count = _options.check_thread_count(thread_count)
        self.per_thread_copy_ahead = per_thread_copy_ahead
        self.cache_staged_state_dict = cache_staged_state_dict
        self.overwrite = overwrite
        self.shared_filesystem = shared_filesystem
        self.visibility_timeout = visibility_timeout
        self.direct_io = direct_io
        self.stock_file_names = stock_file_names
        self.save_id = str(uuid.uuid4())
        self.stats = WriteStats()
        self._stager = Stager()
        self._saves: dict[int, _Save] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_saves": {}}

    @property
    def checkpoint_id(self) -> PathLike:
        return self.path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: PathLike) -> bool:
        return _options.is_local(checkpoint_id)

    def reset(self, checkpoint_id: PathLike | None = None) -> None:
        if checkpoint_id:
            self.path = _options.local_path(checkpoint_id)
        self.save_id = str(uuid.uuid4())

    def storage_meta(self) -> StorageMeta:
        # A string, since a path that Python 3.13 pickled does not load on older versions.
        return StorageMeta(checkpoint_id=str(self.path), save_id=self.save_id)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        rank, alone = kwargs.get("rank"), not kwargs.get("use_collectives", True)
        world_size = dist.get_world_size() if dist.is_initialized() else 1
        caller = _compat.dcp_caller() or _compat.Caller(rank or 0, world_size, None)
        path = self.path.absolute()
        if alone:
            # Ranks that may have lost each other bring a name that they agreed on before.
            self.save_id = kwargs.get("save_id") or _rank_local.save_id(caller)
        destination = _native.Destination(
            path,
            _options.settings(self.thread_count, self.direct_io),
            save_id=self.save_id,
            world_size=caller.world_size,
            alone_as=caller.rank if alone else None,
            overwrite=bool(self.overwrite),
            sync=bool(self.sync_files),
            shared_filesystem=bool(self.shared_filesystem),
            visibility_timeout=self.visibility_timeout,
            stock_file_names=bool(self.stock_file_names),
        )
        self.stats = WriteStats()
        save = _Save(path, destination, rank, is_coordinator or alone, time.perf_counter())
        self._saves[threading.get_ident()] = self._saves[_LATEST] = save

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        save = self._current_save()
        if save.commits or not self.shared_filesystem:
            save.destination.check()
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        own_rank = self._current_save().rank if len(plans) == 1 else None
        return [
            dataclasses.replace(plan, storage_data=_compat.rank_prefix(own_rank or rank))
            for rank, plan in enumerate(plans)
        ]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        save, stats = self._current_save(), self.stats
        stats.seconds["plan"] = time.perf_counter() - save.started
        rank = _compat.rank_of_prefix(plan.storage_data) if save.rank is None else save.rank
        core = _native.Writer(save.destination, rank or 0, not self.single_file_per_rank)
        with timed(stats, "write"), contextlib.closing(core):
            saving = Saving(core)
            saving.write(plan.items, planner)
            saving.check_unchanged()
            table, stats.files, stats.io_mode, synced = core.finish()
        stats.bytes = saving.bytes
        if not synced:
            warnings.warn(
                "this file system cannot fsync, so a checkpoint may not survive a power cut",
                RuntimeWarning,
                stacklevel=1,
            )
        if not save.commits:
            self._end(save)

        results: Any = Results.of(Report(table, saving.records))
        done: Future[list[WriteResult]] = Future()
        # With no item there is no result to carry the report, which may still name a file.
        stays_packed = isinstance(planner, FastSavePlanner) or not saving.records
        done.set_result(results if stays_packed else list(results))
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        save = self._current_save()
        with timed(self.stats, "commit"):
            counts = count_results(results, save.path)
            reports = [report.table for report in counts]
            vars(metadata)["version"] = "1.0.0"
            metadata.storage_meta = self.storage_meta()
            try:
                check_whole(counts, save.path)
                entries = _metadata.planned_entries(metadata)
                attributes = _metadata.pickled_attributes(metadata)
            except BaseException:
                save.destination.discard(reports)
                raise
            committed = save.destination.commit(entries, attributes, reports)
            _metadata.record_storage(metadata, committed, len(results))
        self._end(save)

    def _current_save(self) -> _Save:
        """By thread, since background saves may overlap. Some callers finish on another thread."""
        save = self._saves.get(threading.get_ident()) or self._saves.get(_LATEST)
        if save is None:
            raise CheckpointError("FastWriter was used before set_up_storage_writer")
        return save

    def _end(self, save: _Save) -> None:
        self._saves.pop(threading.get_ident(), None)
        logger.info("saved to %s: %s", save.path, self.stats)
        self.save_id = str(uuid.uuid4())

    # What makes it an AsyncStager.

    @property
    def should_synchronize_after_execute(self) -> bool:
        return False

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Copy the state to host memory for `dcp.async_save`. Training may then go on."""
        staged = self._stager.stage(state_dict)
        if not self.cache_staged_state_dict:
            self._stager.release()
        return staged

    def synchronize_staging(self) -> None:
        """Staging is complete when `stage` returns."""

    def close(self) -> None:
        """Free the staging buffers. The writer can still be used."""
        self._stager.release()
