"""`dcpfast.Checkpointer`."""

import signal
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from datetime import timedelta
from types import TracebackType
from typing import Any

import torch.distributed as dist
from torch import nn

from dcpfast._io.options import PathLike, ReaderOptions, StorageOptions, locate, parse_options
from dcpfast._io.ranks import Ranks
from dcpfast.errors import CheckpointError
from dcpfast.stats import SaveStats
from dcpfast.training.checkpointer import options
from dcpfast.training.checkpointer.background import BackgroundSaver, OnCommit
from dcpfast.training.checkpointer.block import Block
from dcpfast.training.checkpointer.job import Job
from dcpfast.training.checkpointer.local.saving import LocalSaver
from dcpfast.training.checkpointer.local.tier import Tier
from dcpfast.training.checkpointer.resuming import Resumption
from dcpfast.training.checkpointer.schedule import Schedule, share_news
from dcpfast.training.checkpointer.states import State, StateMachine
from dcpfast.training.folder import RunFolder
from dcpfast.training.load.entries import OnWorldChange
from dcpfast.training.load.phases import LoadOptions
from dcpfast.training.report import LoadReport
from dcpfast.training.rescue.marks import Marker
from dcpfast.training.rescue.updates import Updates
from dcpfast.training.save.skipping import WatchedBase
from dcpfast.training.state.contents import RunMap
from dcpfast.training.state.model.mapping import check_between_steps
from dcpfast.training.state.optimizers import Optimizers
from dcpfast.training.state.run import Run
from dcpfast.training.state.wrapping import list_optimizers

__all__ = ["Checkpointer"]


class Checkpointer:
    """Saves a run in the background, resumes it, and rescues its last step if it crashes.

    Every rank makes one, and makes the same calls on it:

        checkpointer = Checkpointer(root, model, optimizer, every=500, keep=3)
        start = checkpointer.resume()
        with checkpointer:
            for step in range(start, total):
                train_one_step()
                checkpointer.step()

    Inside the block, a stop signal ends in a checkpoint and `SystemExit(143)`.

    The end of the block saves the run as `step` left it, so the loop may fetch a batch or validate
    before it ends. If an exception leaves the block, a save in flight is waited for up to
    `deadline`, and is named in a note on the exception if it has not finished by then.

    Args:
        root: The directory or the URL of this run's checkpoints.
        model, optimizer, state, per_rank: As for `dcpfast.save`.
        every: Save after every so many steps, or so much time, and at the end of the block. By
            default, only on `save`.
        keep: Delete all but this many of the newest checkpoints. By default, none is deleted.
        keep_every: Also keep those whose step is a multiple of this.
        local: A folder on each node's tmpfs or own disk, for frequent saves that `resume` takes if
            they are newer than the root's. Each file also gets a copy on another node.
        local_every: As `every`, for `local`. By default it is the same.
        skip_frozen: Leave out the parameters that are frozen when the run begins. Load them before
            `resume`, which checks them. A save fails if one has changed.
        rescue: When an exception leaves the block, write the last completed step. This needs an
            optimizer.
        overlap: Copy a snapshot's weights and optimizer state from an accelerator during the next
            forward and backward. A save fails if anything but an optimizer changes them meanwhile.
        deadline: After a stop signal, the process exits once this many seconds pass with no step
            completed and no byte written. After an exception, the block ends within this time.
        signals: The signals that mean "save and stop".
        on_commit: Called as `on_commit(step, path)` for each new checkpoint, on the first rank and
            on a background thread. The next save waits for it, and retention spares its folder
            meanwhile. Its errors are logged. It is not called for a rescue or a local save.
        process_group: The ranks that take part. By default, all.
        writer_options: Arguments of `FastWriter` for saves and rescues, such as `thread_count`.
        reader_options: Arguments of `FastReader` for `resume`.
        storage_options: For a URL, its endpoint, keys and so on, under fsspec's names.

    Attributes:
        report: What `resume` loaded; None if it loaded nothing.
    """

    def __init__(
        self,
        root: PathLike,
        model: nn.Module | Sequence[nn.Module],
        optimizer: Optimizers = None,
        *,
        state: MutableMapping[str, Any] | None = None,
        per_rank: MutableMapping[str, Any] | None = None,
        every: int | timedelta | None = None,
        keep: int | None = None,
        keep_every: int | None = None,
        local: PathLike | None = None,
        local_every: int | timedelta | None = None,
        skip_frozen: bool = False,
        rescue: bool = True,
        overlap: bool = False,
        deadline: float = 60.0,
        signals: Iterable[int] = (signal.SIGTERM,),
        on_commit: OnCommit | None = None,
        process_group: dist.ProcessGroup | None = None,
        writer_options: Mapping[str, Any] | None = None,
        reader_options: Mapping[str, Any] | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        every = options.checked_every("every", every)
        on_nodes = options.checked_local(local, local_every)
        local_every = options.checked_every("local_every", local_every) or every
        retention = (
            options.checked_count("keep", keep),
            options.checked_count("keep_every", keep_every),
        )
        self._stopping = options.checked_signals(signals), options.checked_deadline(deadline)
        options.check_on_commit(on_commit)
        self._reader_options = parse_options(ReaderOptions, reader_options)
        folder = RunFolder(
            locate(root, storage_options),
            options.checked_writer_options(writer_options),
            *retention,
            has_local_tier=on_nodes is not None,
        )
        run = Run.of(model, optimizer, state, per_rank, rng=True)
        run.check()
        rescues = bool(list_optimizers(optimizer)) and rescue

        ranks, writers = (Ranks(process_group, is_private=True) for _ in range(2))
        search = ranks.run_on_first(lambda: folder.catalog.search(None, set()))
        folder.start_from(search, ranks.size, rejected={})
        self._tier, local_saves, has_saved = None, None, search["found"] is not None
        if on_nodes is not None:
            self._tier = Tier(folder, on_nodes, Ranks(process_group, is_private=True))
            local_saves = LocalSaver(self._tier, patience=self._stopping[1])
            has_saved |= ranks.run_on_first(folder.catalog.local_run) is not None
        machine = StateMachine(str(folder.path), has_saved)
        updates = Updates(run_map := RunMap(run))
        saves = BackgroundSaver(
            folder, ranks, writers, on_commit, updates if overlap else None, local_saves
        )
        marker = Marker(run_map, updates, reads=bool(rescue))
        self._job = Job(
            run_map,
            folder,
            ranks,
            machine,
            Schedule(every, keep_every),
            Schedule(local_every if on_nodes else None),
            saves,
            updates,
            marker,
            bool(rescues),
            bool(skip_frozen),
        )
        self._block: Block | None = None
        self.report: LoadReport | None = None

    @property
    def stats(self) -> SaveStats | None:
        """The figures of the last save that wrote a checkpoint."""
        return self._job.saves.stats

    def resume(
        self,
        *,
        at: int | PathLike | None = None,
        exact: bool = True,
        strict: bool = True,
        weights_only: bool = True,
        on_world_change: OnWorldChange = None,
    ) -> int:
        """Load the newest whole checkpoint, and return its number of completed steps.

        With no checkpoint it returns 0. One that is incomplete or damaged is skipped, with a
        `ResumeWarning`. It changes no checkpoint, and does not disturb a job that is training.
        It may be called again, which also drops any gradients. FSDP, however, cannot be used again
        after a crash in forward or backward.

        Args:
            at: A step, a tag, or a folder's name or path, to load in place of the newest. Once
                the run saves from there, the later steps are set aside, and are not deleted. A
                step that several lines have means the one in the current line's history, or else
                the latest line's.
            exact: With False, also take a rescue that lacks some ranks' parts, if the others had
                replicas of their weights. The lost ranks' `per_rank` and generators are not in it.
            strict, weights_only, on_world_change: As for `dcpfast.load`.

        Raises:
            CheckpointError: There are checkpoints and none loads; the chosen one does not fit; `at`
                names none; or a start at 0 would be a mistake.
        """
        job, machine = self._job, self._job.machine
        machine.check("resume")
        check_between_steps(job.run.model, "Checkpointer.resume")
        job.saves.collect()
        if (local := job.saves.local) is not None:
            job.ranks.run_on_each(local.require_idle)
        wanted = options.checked_at(at, job.folder.path)
        resumption = Resumption(job.folder, job.ranks, wanted, bool(exact), self._tier)
        has_trained = job.step > 0 or machine.has_trained
        if resumption.has_found_any:
            job.note_base_once()
        # A load that fails can leave anything in the weights.
        machine.state = State.UNRESUMED
        job.forget_mark()
        job.is_from_local = False
        if has_trained:
            # A checkpoint may say nothing of gradients, and a graph may hold their tensors.
            for optimizer in list_optimizers(job.run.optimizer) + job.run.optimizers_in_entries():
                optimizer.zero_grad(set_to_none=False)
        loading = LoadOptions(strict, weights_only, on_world_change)
        step, report = resumption.load(job.run, loading, self._reader_options)
        if has_trained and report is None:
            root = str(job.folder.path)
            raise CheckpointError(
                f"{root} has no checkpoint, and this run is no longer at its start. To start "
                "again, build the model, the optimizer and the Checkpointer again",
                root,
            )
        if job.base is not None and report is not None:
            # What the load has changed is not what the next start will find in the model.
            job.base = WatchedBase(job.run, job.ranks, since=job.base)
        job.start_at(step, resumption)
        self.report = report
        machine.state, machine.has_trained = State.READY, False
        if report is not None:
            job.run_map.remapped()
            job.note_gradients()
        if job.step != job.saves.committed:
            # A rescue takes a step with no mark for one that the root has.
            job.marker.take(job.step)
        if self._block is not None:
            self._block.note_resume()
        return job.step

    def step(self) -> None:
        """Mark a step as completed, and start a save if one is due.

        Call it last in the step: after the optimizer, the scheduler, and any change to `state`.
        Gradients that no update has used are part of the step, and are saved with it.
        The first `step` or `save` makes this job the root's one writer.
        """
        job, block = self._job, self._block
        job.machine.check("step")
        should_prepare = job.begin_step(is_watched=block is not None)
        can_be_saved = job.complete_step(is_watched=block is not None)
        if block is not None:
            block.note_step(can_be_saved)
        share_news(job.ranks, job.saves, job.schedule, job.local_schedule)
        if block is not None:
            block.stop_if_it_is_time()
        job.save_if_due()
        if should_prepare:
            job.prepare_to_save()

    def save(self, *, tag: str | None = None) -> None:
        """Start saving the last completed step, once the save before it has ended.

        If that step is saved already with the same content, nothing is written again. Any
        difference replaces the checkpoint atomically, or starts a new line if it has a tag.

        Args:
            tag: A name for this checkpoint, which retention then keeps and `resume(at=)` takes.
                A tag that is in use moves to this step.
        """
        job = self._job
        job.machine.check("save")
        options.check_tag(tag)
        job.save(tag)

    def wait(self) -> None:
        """Wait until the save in the background is committed, or raise its error.

        On the first rank it also waits for `on_commit`. It is no collective.
        """
        self._job.saves.wait()

    def close(self) -> None:
        """Wait for the save, and free the host memory, threads and groups. It is no collective."""
        if self._block is not None:
            raise CheckpointError("Checkpointer.close was called inside its `with` block")
        job = self._job
        try:
            job.saves.wait_unless_abandoned()
            job.warn_if_only_local()
        finally:
            if job.saves.close():
                job.machine.state = State.CLOSED
                job.forget_mark()
                job.updates.close()
                job.ranks.close()

    def __enter__(self) -> "Checkpointer":
        self._job.machine.check("enter")
        if self._block is not None:
            raise CheckpointError("this Checkpointer's `with` block has been entered already")
        self._job.note_base_once()
        self._block = Block(self._job, *self._stopping)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        block, self._block = self._block, None
        if block is not None:
            block.leave(error)
