"""`FastWriter`: fits one rank's save to DCP's storage writer protocol."""

import contextlib
import dataclasses
import os
import sys
import threading
import uuid
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from dcpfast import _native
from dcpfast._compat.dcp import (
    Caller,
    dcp_caller,
    rank_prefix,
    stages_for_its_own_thread,
    stock_attributes,
    take_prefix,
)
from dcpfast._io.options import (
    Located,
    PathLike,
    StorageOptions,
    WriterOptions,
    is_supported,
    locate,
    options_of,
)
from dcpfast._io.save import DCP_VERSION, Save, new_token
from dcpfast._tensors.devices import Fence
from dcpfast._tensors.staging import Stager
from dcpfast.errors import CheckpointError, NotSupported
from dcpfast.plugin import unfinished
from dcpfast.plugin.callers import agreed_save_id, ranks_of
from dcpfast.plugin.metadata import attributes_of, planned_entries, record_storage
from dcpfast.plugin.packed import PlanItems
from dcpfast.plugin.planners import (
    box_interleaved,
    hasten_set_up,
    inherits,
    pause_collector_for_plan,
)
from dcpfast.plugin.replicas import Replicas, answer, with_own_copies
from dcpfast.plugin.results import Report, Results, check_whole, count_results
from dcpfast.plugin.save_planner import FastSavePlanner
from dcpfast.plugin.writes import PlanWrites
from dcpfast.stats import WriteStats, timed

_choosing_an_id = threading.Lock()


@dataclasses.dataclass
class _Call:
    """One save through a writer. Saves in the background may overlap, so each has its own."""

    location: _native.Location
    save_id: str
    caller: Caller | None
    save: Save = dataclasses.field(init=False)
    rank: int | None = None
    commits: bool = False
    token: str | None = None
    """What the coordinator has had all ranks put into the names of their files."""
    replicas: Replicas | None = None

    @property
    def is_set_up(self) -> bool:
        return hasattr(self, "save")


class _OnThisThread(threading.local):
    next_location: _native.Location | None = None
    """What `reset` gave. Another thread's `reset` must not redirect the save that follows."""
    call: _Call | None = None
    finishing: _Call | None = None


class FastWriter(StorageWriter, AsyncStager, Located):
    """Writes a checksummed DCP checkpoint, and replaces any that is at `path` atomically.

    It takes the arguments of `FileSystemWriter`, in the same order.

    Args:
        path: A local or mounted directory, or an s3://, gs:// or az:// URL.
        single_file_per_rank: If false, each item gets a file; if true, each thread at most one.
        sync_files: Make the save durable before it returns. Without this, a power cut can lose
            both the old checkpoint and the new.
        thread_count: By default this rank's share of the cores, or half of that in the background,
            from 4 to 16.
        per_thread_copy_ahead: Has no effect: copies from a device run ahead by a fixed ring.
        cache_staged_state_dict: Keep the host memory of `dcp.async_save` for the next save.
        overwrite: If false, refuse a directory that holds a checkpoint.
        shared_filesystem: False if the ranks write to node-local disks, to be gathered later.
        visibility_timeout: Seconds to wait for other hosts' files to appear. By default 90 on a
            network file system, and 10 on a local one.
        direct_io: Whether to bypass the page cache. By default, on local disks only.
        stock_file_names: Give each rank one file, `__{rank}_0.distcp`, for tools that go by that
            name. Such a save takes only a directory that holds no checkpoint.
        process_group: The ranks that save. It is needed only where `dcp.save` is not the caller.
        storage_options: For a URL, its endpoint, keys and so on, under fsspec's names.

    Attributes:
        stats: What this rank did in the last save.
        save_id: The id of the last save, or after `reset`, of the next.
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
        process_group: dist.ProcessGroup | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        if _extensions:
            raise NotSupported("FastWriter does not support _extensions. Use FileSystemWriter")
        if getattr(serialization_format, "value", serialization_format) != "torch_save":
            raise NotSupported(
                f"FastWriter does not support serialization_format={serialization_format}. "
                "Use FileSystemWriter"
            )
        vars(self).update(stock_attributes("Writer"))
        self._location, self._thread = locate(path, storage_options), _OnThisThread()
        self.single_file_per_rank = single_file_per_rank
        self.sync_files = sync_files
        self.thread_count = thread_count
        self.per_thread_copy_ahead = per_thread_copy_ahead
        self.cache_staged_state_dict = cache_staged_state_dict
        self.overwrite = overwrite
        self.shared_filesystem = shared_filesystem
        self.visibility_timeout = visibility_timeout
        self.direct_io = direct_io
        self.stock_file_names = stock_file_names
        self.process_group = process_group
        options_of(WriterOptions, self)
        self.save_id = str(uuid.uuid4())
        self.stats = WriteStats()
        self._stager = Stager()
        self._landing: list[Fence] = []
        self._used_id: str | None = None
        self._latest: _Call | None = None

    def __getstate__(self) -> dict[str, Any]:
        # Another process has groups of its own.
        return vars(self) | dict.fromkeys(["_thread", "_latest", "_landing", "process_group"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _thread=_OnThisThread(), _landing=[])

    @property
    def path(self) -> Any:
        """A `Path` for a local location, and text for a URL."""
        return self._location.path

    @path.setter
    def path(self, path: PathLike) -> None:
        self._move_to(self._location.with_path(os.fsdecode(path)), next_location=None)

    @property
    def checkpoint_id(self) -> PathLike:
        return self._location.path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: PathLike) -> bool:
        return is_supported(checkpoint_id)

    def reset(self, checkpoint_id: PathLike | None = None) -> None:
        if checkpoint_id:
            location = self._location.with_path(os.fsdecode(checkpoint_id))
            self._move_to(location, next_location=location)
        self.save_id = str(uuid.uuid4())

    def _move_to(self, location: _native.Location, next_location: _native.Location | None) -> None:
        self._location, self._thread.next_location = location, next_location
        # A subclass may choose the folder in `set_up_storage_writer`, after `storage_meta`.
        if (call := self._thread.call) is not None and not call.is_set_up:
            call.location = location

    def storage_meta(self) -> StorageMeta:
        self.synchronize_staging()
        call = self._thread.finishing
        # This is the first that a writer hears of a `dcp.save`.
        if call is None and (caller := dcp_caller()) is not None:
            call = self._thread.call
            if call is None or call.caller is None or call.caller.call != caller.call:
                call = self._start(caller)
                hasten_set_up(caller.planner)
        location, save_id = (
            (call.location, call.save_id) if call else (self._location, self.save_id)
        )
        # A string, since a path that Python 3.13 pickled does not load on older versions.
        return StorageMeta(checkpoint_id=str(location.path), save_id=save_id)

    def _start(self, caller: Caller | None) -> _Call:
        thread = self._thread
        with _choosing_an_id:
            save_id = str(uuid.uuid4()) if self.save_id == self._used_id else self.save_id
            self.save_id = self._used_id = save_id
        # The planner would keep the whole state alive.
        caller = caller and caller._replace(planner=None)
        thread.call = _Call(thread.next_location or self._location, save_id, caller)
        thread.next_location = None
        return thread.call

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        call = self._thread.call
        if call is None or call.is_set_up:
            call = self._start(dcp_caller())
        rank, alone = kwargs.get("rank"), not kwargs.get("use_collectives", True)
        self.rank, self.use_collectives = rank, not alone
        ranks = ranks_of(self.process_group, call.caller, warn_as="FastWriter")
        call.rank = ranks.rank if rank is None and (call.caller or self.process_group) else rank
        call.commits = is_coordinator or alone
        if alone:
            self.save_id = self._used_id = call.save_id = agreed_save_id(ranks)
        elif call.caller is not None and call.caller.world_size > 1:
            call.replicas = Replicas(call.caller)
        box_interleaved(planner := (caller := dcp_caller()) and caller.planner)
        call.save = Save(
            call.location,
            options_of(WriterOptions, self),
            save_id=call.save_id,
            world_size=ranks.world_size,
            # DCP does not say whether its caller waits, but the main thread is free to train.
            is_beside_training=threading.current_thread() is not threading.main_thread(),
            alone_as=(call.rank or 0) if alone else None,
        )
        self.stats, self._latest, self._thread.next_location = call.save.stats, call, None
        pause_collector_for_plan(planner)

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        call = self._current_call()
        self._check_destination(call)
        if call.replicas is None or (caller := dcp_caller()) is None:
            return plan
        return call.replicas.claim(plan, caller.planner)

    def _check_destination(self, call: _Call) -> None:
        if call.commits or not self.shared_filesystem:
            call.save.destination.check()

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        call = self._current_call()
        # Only within `dcp.save` is it certain that a save has ended when the next one begins.
        if len(plans) > 1 and call.caller is not None:
            call.token = new_token()
            unfinished.note_planned(call.token, call.save)
        own_rank = call.rank if len(plans) == 1 else None
        plans = [
            dataclasses.replace(plan, storage_data=rank_prefix(own_rank or rank, call.token))
            if plan.storage_data is None
            else plan
            for rank, plan in enumerate(plans)
        ]
        return answer(plans) if call.replicas else plans

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        call = self._current_call()
        planned_rank, token = take_prefix(plan.storage_data)
        rank = (planned_rank or 0) if call.rank is None else call.rank
        planned = PlanWrites(PlanItems.of(plan.items), planner)
        added = call.replicas.add_own_copies(planned) if call.replicas else []
        # Ranks that are not sure of their numbers must not share a token.
        writes, token = planned.writes, token if rank == planned_rank else None
        table = call.save.write(rank, token, writes, planned.fetch)
        if not call.commits:
            self._end(call)

        report = Report(table, len(writes), _native.Table.pack(added) if added else b"")
        results: Any = Results.of(report)
        done: Future[list[WriteResult]] = Future()
        # With no item there is no result to carry the report, which may still name a file.
        stays_packed = isinstance(planner, FastSavePlanner) or not writes
        done.set_result(results if stays_packed else list(results))
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        call = self._current_call()
        save = call.save
        with timed(save.stats, "commit"):
            counts = count_results(results, save.path)
            reports = [report.table for report in counts]
            try:
                self._thread.finishing = call
                vars(metadata).update(version=DCP_VERSION, storage_meta=self.storage_meta())
                check_whole(counts, save.path)
                entries = with_own_copies(planned_entries(metadata), counts)
                attributes = attributes_of(metadata)
            except BaseException:
                save.destination.discard(reports)
                raise
            finally:
                self._thread.finishing = None
            if call.token is not None:
                unfinished.claim_for_commit(call.token, save)
                call.token = None
            record_storage(metadata, save.commit(entries, attributes, reports), len(results))
        self._end(call)

    def _end(self, call: _Call) -> None:
        self._thread.call = call.replicas = None
        call.save.log()

    def _current_call(self) -> _Call:
        """Some callers write or finish on another thread than the one that set the save up."""
        call = self._thread.call or self._latest
        if call is None or not call.is_set_up:
            raise CheckpointError("FastWriter was used before set_up_storage_writer")
        return call

    # What makes it an AsyncStager.

    @property
    def should_synchronize_after_execute(self) -> bool:
        return False

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Copies the state to host memory for `dcp.async_save`. Training may then go on."""
        # The save will run on another thread, so this one's `reset` is used up.
        self._thread.next_location = None
        staged, copied = self._stager.stage(state_dict)
        if not self.cache_staged_state_dict:
            self._stager.release()
        is_heard_first = inherits(self, FastWriter, "storage_meta")
        if is_heard_first and stages_for_its_own_thread(self, sys._getframe(1)):
            self._landing.append(copied)
        else:
            copied.wait_on_host()
        return staged

    def synchronize_staging(self) -> None:
        """Waits for the copies from a device. The save does that itself, so training need not."""
        for copied in [*self._landing]:
            copied.wait_on_host()
            with contextlib.suppress(ValueError):
                self._landing.remove(copied)

    def close(self) -> None:
        """Frees the memory of its snapshots. The writer can still be used."""
        self._stager.close()
