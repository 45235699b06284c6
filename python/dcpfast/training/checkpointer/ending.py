"""The ways in which a `with` block ends: by itself, on a stop signal, and on an exception."""

from dcpfast.errors import CheckpointError
from dcpfast.stats import logger
from dcpfast.training.checkpointer.job import Job
from dcpfast.training.checkpointer.states import Event, State
from dcpfast.training.rescue.gradients import Verdict
from dcpfast.training.rescue.guard import Guard
from dcpfast.training.rescue.signals import EXIT_STATUS

# The ranks' votes at the block's end.
_IS_IN_CALLBACK, _IS_STOPPING = 1, 2


def stop_if_it_is_time(job: Job, guard: Guard) -> None:
    if guard.stop.is_time_to_stop() and (verdict := job.vote_on_gradients()).allows_a_save:
        _save_and_exit(job, guard, verdict)


def leave(job: Job, guard: Guard, error: BaseException | None) -> None:
    """`error` is what the block's body raised."""
    try:
        if error is None:
            _finish(job, guard)
        elif error is not guard.exit:
            job.machine.fire(Event.EXCEPTION)
    except BaseException as failure:
        error = failure
        raise
    finally:
        try:
            if error is not None and error is not guard.exit:
                _after_failure(guard, error)
        finally:
            _close(job, guard, has_failed=error is not None and error is not guard.exit)


def _finish(job: Job, guard: Guard) -> None:
    job.saves.collect()
    vote = _IS_IN_CALLBACK
    while vote == _IS_IN_CALLBACK:
        own = _IS_IN_CALLBACK * job.saves.is_in_callback(0.05)
        vote = job.ranks.highest(_IS_STOPPING if guard.stop.is_asked() else own)
    if vote == _IS_STOPPING:
        _save_and_exit(job, guard, job.vote_on_gradients())
    job.saves.wait()


def _save_and_exit(job: Job, guard: Guard, verdict: Verdict) -> None:
    guard.begin_leaving()
    if verdict is not Verdict.ACCUMULATING:
        job.machine.fire(Event.STOP)
    try:
        try:
            job.saves.collect()
        except CheckpointError as error:
            logger.warning("%s. The stop's own save is tried all the same", error)
        if job.saves.committed != job.step:
            job.machine.check("save")
            job.save(None, verdict, is_strict=True)
            job.saves.collect()
    finally:
        job.machine.fire(Event.STOPPED)
    logger.warning("exiting on a stop signal: step %d is saved under %s", job.step, job.folder.path)
    job.saves.wait()
    guard.exit = SystemExit(EXIT_STATUS)
    raise guard.exit


def _after_failure(guard: Guard, error: BaseException) -> None:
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
        guard.exit = SystemExit(EXIT_STATUS)
        raise guard.exit from error


def _close(job: Job, guard: Guard, has_failed: bool) -> None:
    try:
        guard.stop_watching()
        if guard.exit is None and guard.has_heard:
            guard.exit = SystemExit(EXIT_STATUS)
            # The signal came after the ranks' vote, so only one that is alone can still save.
            if job.ranks.size == 1 and job.machine.state is State.READY:
                job.save(None, Verdict.NONE, is_strict=True)
                job.saves.wait()
            raise guard.exit
    finally:
        job.saves.free_arena(has_failed)
        guard.close()
