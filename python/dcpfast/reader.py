"""The storage reader."""

import dataclasses
import time
import uuid
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from . import _compat, _metadata, _native, _options, _repairs
from ._lazy import StorageTable
from ._loading import Loading
from ._options import PathLike
from ._repairs import Repair
from ._sources import Load
from ._tensors import short_name
from .errors import CheckpointError, LossyCastWarning, NotSupported
from .stats import ReadStats, logger, timed

__all__ = ["FastReader", "Repair"]


class FastReader(StorageReader):
    """Reads a DCP checkpoint, ours or stock torch's, and verifies every byte that it uses.

    A load is right or it raises. After one that raised, the destinations are undefined.

    Args:
        path: A local or mounted directory.
        verify: Check checksums. Files, sizes and coverage are checked either way.
        thread_count: By default this rank's share of the cores, from 4 to 16. Under direct I/O,
            it has at least its share of 16.
        direct_io: Whether to bypass the page cache. By default, on local disks only.
        trusted_classes: Classes that a planner put in the metadata, to be rebuilt for real.
            Objects of any other class come back as inert stand-ins.
        repair: Under `dcp.load` and a default planner, match keys across wrappers such as
            `_orig_mod.`, give fresh optimizer state to a parameter that was saved with none, and
            warn of saved optimizer state that is left unread.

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
    ) -> None:
        if _extension_registry is not None:
            raise NotSupported(
                "FastReader does not support _extension_registry. It reads stream.zstd without "
                "one; for other extensions, use FileSystemReader"
            )
        self.path = _options.local_path(path)
        self.verify = verify
        self.thread_count = _options.check_thread_count(thread_count)
        self.direct_io = direct_io
        self.trusted_classes = tuple(trusted_classes)
        self.repair = repair
        self.load_id = str(uuid.uuid4())
        self.stats = ReadStats()
        self.report: list[Repair] = []
        self._load: Load | None = None
        self._repairs: _repairs.Repairs | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_load": None, "_repairs": None}

    @property
    def checkpoint_id(self) -> PathLike:
        return self.path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: PathLike) -> bool:
        return _options.is_local(checkpoint_id)

    def reset(self, checkpoint_id: PathLike | None = None) -> None:
        if checkpoint_id:
            self.path = _options.local_path(checkpoint_id)
        self.load_id = str(uuid.uuid4())
        self._load = None

    # It takes no kwargs, or DCP would retry a failure by rank and leave the collectives.
    def read_metadata(self) -> Metadata:
        """The checkpoint's metadata; of a rank-local save, the union. It executes nothing."""
        self.stats = ReadStats()
        try:
            with timed(self.stats, "metadata"):
                checkpoint = self._open()
                metadata = _metadata.to_torch(checkpoint, self.path, self.trusted_classes)
        except (CheckpointError, OSError) as error:
            # dcp.load would turn the error into "metadata is None".
            if _compat.dcp_caller() is None:
                raise
            return _metadata.Unreadable(error)
        vars(metadata.storage_meta)["load_id"] = self.load_id
        self._load = Load(self.path, checkpoint)
        return metadata

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        table = metadata.storage_data
        if isinstance(table, StorageTable) and table.checkpoint is not None:
            checkpoint = table.checkpoint
        else:
            checkpoint = self._open() if self._load is None else self._load.checkpoint
        self._load = Load(self.path, checkpoint, table)
        self.report = []
        self._repairs = _repairs.prepare(metadata, is_coordinator) if self.repair else None

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        # An error here reaches every rank before any of them touches a tensor.
        self._current_load().sources_of(plan.items)
        return self._signed(plan)

    def _signed(self, plan: LoadPlan) -> LoadPlan:
        """The plan, saying which save this rank has opened."""
        return dataclasses.replace(plan, storage_data=self._current_load().checkpoint.fingerprint)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        own = self._current_load().checkpoint.fingerprint
        if others := [n for n, plan in enumerate(plans) if plan.storage_data not in (None, own)]:
            raise self._different_saves(f"the coordinator and ranks {others}")
        # A planner may have dropped the ranks' own fingerprints. They then check for themselves.
        return [dataclasses.replace(plan, storage_data=own) for plan in plans]

    def _different_saves(self, who: str) -> CheckpointError:
        return CheckpointError(
            f"{self.path}: {who} opened different saves. Give every rank the same path; if "
            "another job has just saved to it, load again",
            str(self.path),
        )

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        load, stats = self._current_load(), self.stats
        stats.seconds["plan"] = time.perf_counter() - load.started
        with timed(stats, "read"):
            if plan.storage_data not in (None, load.checkpoint.fingerprint):
                raise self._different_saves("the coordinator and this rank")
            # A shard that lies wholly in a hole has no item in the plan.
            load.check_keys(getattr(planner, "state_dict", None) or ())
            sources = load.sources_of(plan.items)
            core = _native.Reader(load.checkpoint, bool(self.verify))
            loading = Loading(core, planner)
            loading.read(zip(plan.items, sources, strict=True))
            stats.io_mode, stats.bytes_read, stats.unverifiable = core.finish()
        stats.bytes = loading.bytes
        if self.verify:
            stats.verified = "checkpoint" if load.checkpoint.is_ours else "records"
        if stats.unverifiable:
            stats.verified = "partly"
        logger.info("loaded from %s: %s", load.path, stats)
        warn_of_casts(load.path, loading.lossy_casts)
        if self._repairs is not None:
            self.report, self._repairs = self._repairs.finish(load.path), None
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _open(self) -> _native.Checkpoint:
        caller = _compat.dcp_caller()
        in_job = caller is not None and caller.world_size > 1
        rank = caller.rank if caller and in_job else dist.get_rank() if dist.is_initialized() else 0
        settings = _options.settings(self.thread_count, self.direct_io)
        return _native.Checkpoint(self.path.absolute(), settings, rank)

    def _current_load(self) -> Load:
        if self._load is None:
            raise CheckpointError("FastReader was used before set_up_storage_reader")
        return self._load


def warn_of_casts(path: Path, casts: dict[str, tuple[torch.dtype, torch.dtype]]) -> None:
    by_kind: dict[tuple[torch.dtype, torch.dtype], list[str]] = {}
    for key, kind in casts.items():
        by_kind.setdefault(kind, []).append(key)
    for (saved, wanted), keys in by_kind.items():
        others = f" and {len(keys) - 1} more" if len(keys) > 1 else ""
        warnings.warn(
            f"{path}: {keys[0]!r}{others} went from {short_name(saved)} to {short_name(wanted)}, "
            "which can lose information",
            LossyCastWarning,
            stacklevel=1,
        )
