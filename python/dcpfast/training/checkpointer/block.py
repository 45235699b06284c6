"""One `with` block, and how it ends: by itself, on a stop signal, or on an exception."""

import contextlib
import os
import secrets
import time
import warnings
from collections.abc import Callable

from dcpfast.errors import CheckpointError, ResumeWarning
from dcpfast.stats import logger
from dcpfast.training.checkpointer.job import Job
from dcpfast.training.rescue.rescue import Rescue
from dcpfast.training.rescue.signals import EXIT_STATUS, Listener
from dcpfast.training.rescue.supervisor import Supervisor

# The ranks' votes at the block's end.
_IS_IN_CALLBACK, _IS_STOPPING = 1, 2


class Block:
    """Making it is a collective."""

    def __init__(self, job: Job, signals: list[int], deadline: float) -> None:
        self._job, self._process, self._has_stepped = job, os.getpid(), False
        self._exit: SystemExit | None = None
        with contextlib.ExitStack() as undo:
            # First, so that a signal during the collectives below is heard.
            self._listener = listener = Listener(signals, deadline)
            undo.callback(listener.close, None)
            self._watching = undo.enter_context(contextlib.ExitStack())
            self._start_watching(deadline)
            undo.pop_all()

    def _start_watching(self, deadline: float) -> None:
        job, undo = self._job, self._watching
        job.ranks.run_on_each(job.run_map.remapped)
        job.folder.rescue_id = token = job.ranks.run_on_first(lambda: secrets.token_hex(4))
        undo.callback(setattr, job.folder, "rescue_id", None)
        job.updates.begin_block(self._before_update)
        undo.callback(job.updates.end_block)
        rescue = None
        if job.rescues:
            undo.callback(job.marker.end_block)
            rescue = Rescue(
                job.marker, job.folder, job.ranks, token, job.saves, job.without_base, deadline / 2
            )
        job.take_over_if_from_local()
        self._supervisor = Supervisor(job.ranks, token, self._listener, rescue, job.saves, job.step)
        undo.callback(self._supervisor.close)

    def _before_update(self) -> None:
        """Holds an update back while a rescue reads the weights."""
        self._supervisor.hold_until(lambda: not self._job.updates.gate.locked())
        self._job.machine.note_update()

    def note_step(self, can_be_saved: bool) -> None:
        self._has_stepped = True
        self._supervisor.note_step(self._job.step, can_be_saved)

    def note_resume(self) -> None:
        self._job.take_over_if_from_local()
        self._supervisor.note_step(self._job.step, can_be_saved=True)

    def stop_if_it_is_time(self) -> None:
        if self._supervisor.is_time_to_stop() and self._job.can_save():
            self._save_and_exit(self._job.save)

    def leave(self, error: BaseException | None) -> None:
        """`error` is what the block's body raised."""
        # A forked child can unwind through the block too.
        if os.getpid() != self._process:
            return
        try:
            if error is None:
                self._finish()
            elif error is not self._exit:
                self._job.machine.note_exception()
        except BaseException as failure:
            error = failure
            raise
        finally:
            has_failed = error is not None and error is not self._exit
            give_up = time.monotonic() + self._listener.patience
            try:
                if error is not None and has_failed:
                    self._rescue_after(error)
            finally:
                self._close(has_failed, give_up)

    def _finish(self) -> None:
        job = self._job
        # Another rank may be in its first step, although this one has had none.
        job.take_over_once(means_to_write=False)
        self._await_save()
        is_unsaved = (self._has_stepped or job.is_from_local) and job.step != job.saves.committed
        if (job.schedule.every or job.local_schedule.every) and job.ranks.highest(is_unsaved):
            self._save_last_step()
            self._await_save()
        job.saves.wait()

    def _await_save(self) -> None:
        """Waits for the save and its `on_commit`, unless any rank hears a stop signal."""
        job, vote = self._job, _IS_IN_CALLBACK
        job.saves.collect()
        while vote == _IS_IN_CALLBACK:
            own = _IS_IN_CALLBACK * job.saves.is_in_callback(0.05)
            vote = job.ranks.highest(_IS_STOPPING if self._supervisor.is_stop_asked() else own)
        if vote == _IS_STOPPING:
            self._save_and_exit(self._save_last_step)

    def _save_last_step(self) -> None:
        """Starts a save of the run as it was at the last `step()`. The loop may have moved on."""
        job = self._job

        def checked_step() -> int:
            job.check_marked()
            return job.step

        def check_alike(steps: list[int]) -> None:
            if min(steps) != max(steps):
                raise CheckpointError(f"the ranks completed {min(steps)} to {max(steps)} steps")

        try:
            job.ranks.decide(checked_step, check_alike)
        except CheckpointError as error:
            if job.is_stopping:
                raise
            message = f"the block has ended without saving its last step, {job.step}: {error}"
            advice = "Leave the block right after Checkpointer.step(), at one step on all ranks"
            warnings.warn(f"{message}. {advice}", ResumeWarning, stacklevel=5)
        else:
            job.save_marked()

    def _save_and_exit(self, start_save: Callable[[], object]) -> None:
        job = self._job
        self._supervisor.is_leaving = job.is_stopping = True
        try:
            job.saves.collect()
        except CheckpointError as error:
            logger.warning("%s. The stop's own save is tried all the same", error)
        if job.ranks.highest(job.step != job.saves.committed):
            start_save()
            job.saves.collect()
        path = job.folder.path
        logger.warning("exiting on a stop signal: step %d is saved under %s", job.step, path)
        job.saves.wait()
        raise self._stop()

    def _rescue_after(self, error: BaseException) -> None:
        """What goes wrong here becomes a note, so that it cannot hide `error`.

        After a stop signal the error is logged instead of raised. It is usually a consequence: the
        loader's workers, or other ranks, have died of the same signal.
        """
        job, came_first = self._job, not self._supervisor.is_stop_asked()
        mark = job.marker.mark
        for note in self._supervisor.report_failure(mark.step if mark else job.step):
            logger.warning("after %s: %s", type(error).__name__, note)
            # As add_note, which Python 3.10 lacks.
            vars(error).setdefault("__notes__", []).append(f"dcpfast: {note}")
        if self._supervisor.is_stop_asked():
            details = error if came_first else None
            logger.warning("exiting on a stop signal, after %r", error, exc_info=details)
            raise self._stop() from error

    def _close(self, has_failed: bool, give_up: float) -> None:
        job = self._job
        try:
            self._watching.close()
            if self._exit is None and self._listener.has_heard:
                stop = self._stop()
                # The signal came after the ranks' vote, so only one that is alone can still save.
                if job.ranks.size == 1 and not has_failed and job.step != job.saves.committed:
                    self._save_last_step()
                    job.saves.wait()
                raise stop
        finally:
            job.is_stopping = False
            job.saves.free_arena(has_failed, give_up)
            self._listener.close(self._exit)
            # The Checkpointer's groups are then freed with it, and wait for no garbage collection.
            del self._supervisor, self._exit

    def _stop(self) -> SystemExit:
        """Returns what leaves the block after a stop signal."""
        self._exit = SystemExit(EXIT_STATUS)
        return self._exit
