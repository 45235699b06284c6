"""`dcpfast.Checkpointer`."""

import functools
import os
import signal
import time
import warnings
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from datetime import timedelta
from types import TracebackType
from typing import Any

import torch.distributed as dist
from torch import nn

from dcpfast._io.options import PathLike, ReaderOptions, locate, parse_options
from dcpfast.errors import CheckpointError, ResumeWarning
from dcpfast.stats import SaveStats, logger
from dcpfast.training._load.entries import OnWorldChange
from dcpfast.training._load.phases import LoadOptions
from dcpfast.training._manager import options
from dcpfast.training._manager.background import BackgroundSaver, OnCommit
from dcpfast.training._manager.block.gradients import Verdict
from dcpfast.training._manager.block.guard import Guard, Job
from dcpfast.training._manager.block.marks import Marker
from dcpfast.training._manager.block.signals import EXIT_STATUS
from dcpfast.training._manager.block.updates import OptimizerSteps
from dcpfast.training._manager.folder import RunFolder
from dcpfast.training._manager.groups import PrivateRanks
from dcpfast.training._manager.resuming import Resumption
from dcpfast.training._manager.states import Event, State, StateMachine
from dcpfast.training._state.model.mapping import check_between_steps
from dcpfast.training._state.optimizers import Optimizers
from dcpfast.training._state.run import Run
from dcpfast.training._state.wrapping import list_optimizers
from dcpfast.training.report import LoadReport

__all__ = ["Checkpointer"]

# The bits of what the first rank tells the others at a step.
_SAVE_HAS_SETTLED, _TIME_IS_UP = 1, 2
# The votes at the block's end.
_IS_IN_CALLBACK, _IS_STOPPING = 1, 2
_UNSAVABLE = (Verdict.IN_DOUBT, Verdict.ACCUMULATING)
_GRADIENTS_ARE_LEFT = (
    "it left gradients that no update has used, and a checkpoint has none. Under gradient "
    "accumulation, call Checkpointer.step() once for each update. To skip an update, or to drop an "
    "idle optimizer's gradients, call zero_grad() before it"
)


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

    Args:
        root: The directory of this run's checkpoints.
        model, optimizer, state, per_rank: As for `dcpfast.save`.
        every: Save after every so many steps, or so much time. By default, only on `save`.
        keep: Delete all but this many of the newest checkpoints. By default, none is deleted.
        keep_every: Also keep those whose step is a multiple of this.
        rescue: When an exception leaves the block, write the last completed step. This needs an
            optimizer, and is experimental on accelerators.
        deadline: After a stop signal, the process exits once this many seconds pass with no step
            completed and no byte written. After an exception, the block ends within this time.
        signals: The signals that mean "save and stop".
        on_commit: Called as `on_commit(step, path)` for each new checkpoint, on the first rank and
            on a background thread. The next save waits for it. Its errors are logged.
        process_group: The ranks that take part. By default, all.
        writer_options: Arguments of `FastWriter` for saves and rescues, such as `thread_count`.
        reader_options: Arguments of `FastReader` for `resume`.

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
        rescue: bool = True,
        deadline: float = 60.0,
        signals: Iterable[int] = (signal.SIGTERM,),
        on_commit: OnCommit | None = None,
        process_group: dist.ProcessGroup | None = None,
        writer_options: Mapping[str, Any] | None = None,
        reader_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._every = options.checked_every(every)
        retention = (
            options.checked_count("keep", keep),
            options.checked_count("keep_every", keep_every),
        )
        stopping = options.checked_signals(signals), options.checked_deadline(deadline)
        options.check_on_commit(on_commit)
        self._reader_options = parse_options(ReaderOptions, reader_options)
        folder = RunFolder(locate(root), options.checked_writer_options(writer_options), *retention)
        run = Run.of(model, optimizer, state, per_rank, rng=True)
        run.check()
        rescues = bool(list_optimizers(optimizer)) and rescue

        ranks, writers = PrivateRanks(process_group), PrivateRanks(process_group)
        search = ranks.run_on_first(lambda: folder.catalog.search(None, set()))
        folder.line = search["line"]
        self._machine = StateMachine(str(folder.path), search["found"] is not None)
        updates = OptimizerSteps(functools.partial(self._machine.fire, Event.UPDATE))
        saves = BackgroundSaver(folder, ranks, writers, on_commit)
        marker = Marker(run, updates) if rescues else None
        self._job = Job(run, folder, ranks, saves, updates, marker, *stopping)
        self._guard: Guard | None = None
        self._stop: SystemExit | None = None
        self._step = 0
        self._last_save_at = time.monotonic()
        self._has_cleared_debris = self._is_save_owed = False
        self._has_looked_at_waived = self._has_warned_of_waived = False
        self.report: LoadReport | None = None

    @property
    def stats(self) -> SaveStats | None:
        """The figures of the last save that wrote a checkpoint."""
        return self._job.saves.stats

    def resume(
        self,
        *,
        at: int | PathLike | None = None,
        strict: bool = True,
        weights_only: bool = True,
        on_world_change: OnWorldChange = None,
    ) -> int:
        """Load the newest whole checkpoint, and return its number of completed steps.

        With no checkpoint it returns 0. One that is incomplete or damaged is skipped, with a
        `ResumeWarning`. It changes nothing on disk.

        Args:
            at: A step, a tag, or a folder's name or path, to load in place of the newest. Once the run
                saves from there, the later steps are set aside, and are not deleted.
            strict, weights_only, on_world_change: As for `dcpfast.load`.

        Raises:
            CheckpointError: There are checkpoints and none loads; the chosen one does not fit; `at`
                names none; or a start at 0 would be a mistake.
        """
        job, machine = self._job, self._machine
        machine.check("resume")
        check_between_steps(job.run.model, "Checkpointer.resume")
        job.saves.collect()
        resumption = Resumption(job.folder, job.ranks, options.checked_at(at, job.folder.path))
        has_trained = self._step > 0 or machine.has_trained
        # A load that fails can leave anything in the weights.
        machine.fire(Event.LOAD)
        self._forget_mark()
        loading = LoadOptions(strict, weights_only, on_world_change)
        resumed = resumption.load(job.run, loading, self._reader_options)
        if has_trained and resumed.report is None:
            root = str(job.folder.path)
            raise CheckpointError(
                f"{root} has no checkpoint, and this run is no longer at its start. To start "
                "again, build the model, the optimizer and the Checkpointer again",
                root,
            )
        if has_trained:
            # Gradients that were left would be added to those of the next step.
            for optimizer in list_optimizers(job.run.optimizer):
                optimizer.zero_grad()
        self._step, self.report, job.folder.line = resumed
        job.saves.committed, self._last_save_at = self._step, time.monotonic()
        machine.fire(Event.LOADED)
        if self._guard is not None:
            self._guard.stop.note_step(self._step, is_progress=True)
        return self._step

    def step(self) -> None:
        """Mark a step as completed, and start a save if one is due.

        Call it last in the step: after the optimizer, the scheduler, and any change to `state`.
        Under gradient accumulation, call it once for each update, not for each micro-batch.
        """
        self._machine.check("step")
        self._step += 1
        guard, every = self._guard, self._every
        if guard is None:
            self._machine.fire(Event.STEP)
            self._forget_mark()
        else:
            self._mark(guard)
        if not self._has_cleared_debris:
            self._has_cleared_debris = True
            if self._job.ranks.rank == 0:
                self._job.folder.clear_debris()
        self._is_save_owed |= self._share_news()
        is_stopping = guard is not None and guard.stop.is_time_to_stop()
        if guard and is_stopping and (verdict := self._gradient_verdict()) not in _UNSAVABLE:
            self._save_and_exit(guard, verdict)
        is_due = isinstance(every, int) and self._step % every == 0
        if is_due or self._is_save_owed:
            check_between_steps(self._job.run.model, "Checkpointer.save")
            verdict = self._gradient_verdict()
            self._is_save_owed = verdict in _UNSAVABLE
            if not self._is_save_owed or (is_due and verdict is Verdict.ACCUMULATING):
                self._save(None, verdict)

    def _mark(self, guard: Guard) -> None:
        job = self._job
        left = job.updates.gradients.end_step()
        is_whole = not (left.needed or left.in_doubt)
        self._machine.fire(Event.STEP if is_whole else Event.STEP_WITH_GRADIENTS)
        # With no update since, the last mark still holds, and it loses no gradients.
        if is_whole and job.marker is not None:
            job.marker.take(self._step)
        guard.stop.note_step(self._step, is_progress=is_whole)
        if left.waived and not self._has_looked_at_waived:
            self._has_looked_at_waived = True
            self._warn_of_waived_gradients()

    def _warn_of_waived_gradients(self) -> None:
        """It reads their values, so it runs only at the first step that has any, and at saves."""
        if self._has_warned_of_waived or not self._has_looked_at_waived:
            return
        if Verdict.of(self._job.updates.gradients.leftovers().waived) is Verdict.ACCUMULATING:
            self._has_warned_of_waived = True
            warnings.warn(
                f"step {self._step} left gradients that their optimizer has not used. No checkpoint "
                "has them, so a resumed run is exact only if the loop discards them before that "
                "optimizer's next update. Call its zero_grad() before Checkpointer.step() to say so",
                ResumeWarning,
                stacklevel=1,
            )

    def _forget_mark(self) -> None:
        if self._job.marker is not None:
            self._job.marker.mark = None

    def _share_news(self) -> bool:
        """Collects a finished save, and returns whether one is due by the clock.

        The first rank decides both, so that all ranks act at the same step.
        """
        saves, every = self._job.saves, self._every
        news = _SAVE_HAS_SETTLED * saves.is_settled
        if isinstance(every, timedelta):
            news |= _TIME_IS_UP * (time.monotonic() - self._last_save_at >= every.total_seconds())
        elif not saves.is_uncollected:
            return False
        news = self._job.ranks.from_first(news)
        if news & _SAVE_HAS_SETTLED and saves.is_uncollected:
            saves.collect()
        return bool(news & _TIME_IS_UP)

    def _gradient_verdict(self) -> Verdict:
        """Whether the last step left gradients that a later update will use. The ranks vote."""
        own = Verdict.NONE
        if self._machine.state is State.ACCUMULATING:
            own = self._job.updates.gradients.leftovers().verdict()
        return Verdict(self._job.ranks.highest(own))

    def save(self, *, tag: str | None = None) -> None:
        """Start saving the last completed step, once the save before it has ended.

        If that step is saved already with the same content, nothing is written again.

        Args:
            tag: A name for this checkpoint, which retention then keeps and `resume(at=)` takes.
                A tag that is in use moves to this step.
        """
        self._machine.check("save")
        options.check_tag(tag)
        # First, since after a crash the other ranks may not be able to vote.
        check_between_steps(self._job.run.model, "Checkpointer.save")
        self._save(tag, self._gradient_verdict())

    def _save(self, tag: str | None, verdict: Verdict) -> None:
        if verdict is Verdict.ACCUMULATING and self._guard is not None:
            raise CheckpointError(f"step {self._step} cannot be saved: {_GRADIENTS_ARE_LEFT}")
        if verdict in _UNSAVABLE:
            message = f"step {self._step} may not resume exactly: {_GRADIENTS_ARE_LEFT}"
            warnings.warn(message, ResumeWarning, stacklevel=3)
        self._warn_of_waived_gradients()
        self._has_cleared_debris, self._is_save_owed = True, False
        self._last_save_at = time.monotonic()
        is_urgent = self._machine.state is State.STOPPING
        self._job.saves.start(self._job.run, self._step, tag, is_urgent)

    def wait(self) -> None:
        """Wait until the save in the background is committed, or raise its error.

        On the first rank it also waits for `on_commit`. It is no collective.
        """
        self._job.saves.wait()

    def close(self) -> None:
        """Wait for the save, and free the buffers, threads and groups. It is no collective."""
        if self._guard is not None:
            raise CheckpointError("Checkpointer.close was called inside its `with` block")
        job = self._job
        try:
            job.saves.wait_unless_abandoned()
        finally:
            if job.saves.close():
                self._machine.fire(Event.CLOSE)
                self._forget_mark()
                job.ranks.close()

    def __enter__(self) -> "Checkpointer":
        self._machine.check("enter")
        if self._guard is not None:
            raise CheckpointError("this Checkpointer's `with` block has been entered already")
        self._guard = Guard(self._job, self._step)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # A forked child can unwind through the block too.
        if (guard := self._guard) is None or guard.process != os.getpid():
            return
        try:
            if error is None:
                self._finish(guard)
            elif error is not self._stop:
                self._machine.fire(Event.EXCEPTION)
        except BaseException as failure:
            error = failure
            raise
        finally:
            try:
                if error is not None and error is not self._stop:
                    self._after_failure(guard, error)
            finally:
                self._close_block(guard)

    def _close_block(self, guard: Guard) -> None:
        self._guard, stop, self._stop = None, self._stop, None
        is_late = False
        try:
            guard.stop_watching()
            is_late = stop is None and guard.has_heard
            # The ranks have voted, so only one that is alone can still save.
            if is_late and self._job.ranks.size == 1 and self._machine.state is State.READY:
                self.save()
                self.wait()
        finally:
            stop = SystemExit(EXIT_STATUS) if is_late else stop
            self._job.saves.free_buffers()
            guard.close(stop)
        if stop is not None and is_late:
            raise stop

    def _finish(self, guard: Guard) -> None:
        job, vote = self._job, _IS_IN_CALLBACK
        job.saves.collect()
        while vote == _IS_IN_CALLBACK:
            own = _IS_IN_CALLBACK * job.saves.is_in_callback(0.05)
            vote = job.ranks.highest(_IS_STOPPING if guard.stop.is_asked() else own)
        if vote != _IS_STOPPING:
            self.wait()
            return
        self._save_and_exit(guard, self._gradient_verdict())

    def _save_and_exit(self, guard: Guard, verdict: Verdict) -> None:
        saves = self._job.saves
        guard.begin_leaving()
        self._machine.fire(Event.STOP)
        try:
            saves.collect()
            if saves.committed != self._step:
                self._machine.check("save")
                self._save(None, verdict)
                saves.collect()
        finally:
            self._machine.fire(Event.STOPPED)
        root = self._job.folder.path
        logger.warning("exiting on a stop signal: step %d is saved under %s", self._step, root)
        self.wait()
        self._stop = SystemExit(EXIT_STATUS)
        raise self._stop

    def _after_failure(self, guard: Guard, error: BaseException) -> None:
        """What goes wrong here becomes a note, so that it cannot hide `error`.

        After a stop signal the error is logged instead of raised. It is usually a consequence: the
        loader's workers, or other ranks, have died of the same signal.
        """
        came_first = not guard.stop.is_asked()
        for note in guard.rescue():
            logger.warning("after %s: %s", type(error).__name__, note)
            # As add_note, which Python 3.10 lacks.
            vars(error).setdefault("__notes__", []).append(f"dcpfast: {note}")
        if guard.stop.is_asked():
            details = error if came_first else None
            logger.warning("exiting on a stop signal, after %r", error, exc_info=details)
            self._stop = SystemExit(EXIT_STATUS)
            raise self._stop from error
