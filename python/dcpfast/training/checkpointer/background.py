"""Writes one save at a time on a background thread, while training goes on."""

import contextlib
import os
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dcpfast._io.ranks import Ranks
from dcpfast._tensors import devices, pinning
from dcpfast._tensors.staging import Stager
from dcpfast.errors import CheckpointError, ResumeWarning
from dcpfast.stats import SaveStats, logger
from dcpfast.training.checkpointer.exiting import AtExit
from dcpfast.training.checkpointer.local.saving import LocalSaver
from dcpfast.training.checkpointer.staged import StagedSave, drop_locals
from dcpfast.training.folder import RunFolder
from dcpfast.training.rescue.updates import Updates
from dcpfast.training.save.listing import Differences
from dcpfast.training.save.plan import Planner
from dcpfast.training.save.sharing import History
from dcpfast.training.state.contents import Item

Take = Callable[[], list[Item] | None]
OnCommit = Callable[[int, Any], object]
"""It is given a `Path`, or the text of a URL."""


class _Job:
    """One save. Waiting is by events, since Ctrl-C in `Thread.join` marks a live thread as ended.

    Attributes:
        placed: Set once its line is decided.
        settled: Set once it is committed and the folder is tidy, or has failed.
        ended: Set once `on_commit` has returned too.
        claim: Taken by its thread, or by a caller whose start of that thread was interrupted.
    """

    def __init__(self, staged: StagedSave, started: float) -> None:
        self.staged: StagedSave | None = staged
        self.step, self.started = staged.step, started
        self.stall = time.perf_counter() - started
        self.placed, self.settled, self.ended = (threading.Event() for _ in range(3))
        self.error: BaseException | None = None
        self.warnings: list[str] = []
        self.is_abandoned, self.claim = False, threading.Lock()
        self._at_exit = AtExit(self._finish_at_exit)

    def raise_any_error(self) -> None:
        """Raises it only once."""
        error, self.error = self.error, None
        if error is None:
            return
        message = f"the background save of step {self.step} failed: {error}"
        if isinstance(error, CheckpointError):
            raise type(error)(message, error.path, error.key) from error.__cause__
        raise CheckpointError(message) from error

    def release(self) -> None:
        """Lets the program end without waiting for it."""
        self._at_exit.cancel()

    def _finish_at_exit(self) -> None:
        self.ended.wait()
        while self.warnings:
            logger.warning("%s", self.warnings.pop(0))
        self.raise_any_error()


class BackgroundSaver:
    """Stages a snapshot, writes it on a thread, and then tidies the run's folder.

    Attributes:
        committed: The last step that is known to be in the root.
        differences: What the last save found between the ranks.
        is_uncollected: Whether a save has begun whose outcome the ranks have not shared. Only
            collectives change it, so it is the same on every rank.
    """

    def __init__(
        self,
        folder: RunFolder,
        control: Ranks,
        writers: Ranks,
        on_commit: OnCommit | None,
        overlapped: Updates | None,
        local: LocalSaver | None,
    ) -> None:
        """With `overlapped`, only those updates wait for the copy of what they change."""
        self._folder, self._control, self._writers = folder, control, writers
        self._on_commit = on_commit if control.rank == 0 else None
        self._overlapped, self.local = overlapped, local
        # The second gets an arena only once a save begins while the other tier is writing.
        self._stagers = [Stager(is_one_at_a_time=True) for _ in range(2)]
        self._job: _Job | None = None
        self._thread: threading.Thread | None = None
        self._warned: set[str] = set()
        self._has_callback = bool(control.from_first(on_commit is not None))
        self._planner, self._history = Planner(), History()
        self.committed, self.differences = 0, Differences()
        self.is_uncollected = False
        self.stats: SaveStats | None = None

    # Collectives, for the training thread.

    def start(
        self, take: Take, step: int, tag: str | None, is_urgent: bool, is_local_too: bool
    ) -> bool:
        """Returns False, and saves nothing, if `take` gives None on any rank.

        An urgent save does not wait for the last one's `on_commit`.
        """
        started, control = time.perf_counter(), self._control

        def wait_and_take() -> list[Item] | None:
            self._wait(for_callback=not is_urgent)
            return take()

        while self._has_callback and not is_urgent and control.from_first(self.is_in_callback(0.5)):
            continue
        self.is_uncollected = False
        if (staged := self._staged(wait_and_take, step, tag)) is None:
            return False
        last, job = self._job, _Job(staged, started)
        # The thread is a daemon, so that a stuck save cannot keep the process from exiting.
        thread = threading.Thread(target=self._run, args=[job, last], name="dcpfast-save")
        thread.daemon = True
        try:
            thread.start()
        finally:
            # After Ctrl-C the thread may be running, and then the arena is in use.
            if thread.is_alive() or not job.claim.acquire(blocking=False):
                self._job, self._thread, self.is_uncollected = job, thread, True
            else:
                job.release()
        if is_local_too and self.local is not None:
            self.local.start(staged)
        self._warn(last)
        return True

    def prepare(self, take: Take, step: int) -> None:
        """Plans the first save, and starts to pin its arena. Any error is left to that save."""
        if not self._folder.options.cache_staged_state_dict:
            return
        with contextlib.suppress(CheckpointError):
            if (planned := self._planner.plan(take, self._control, step)) is not None:
                live, plan, _ = planned
                numbers = plan.parts if plan.is_divided else range(len(live.parts))
                self._stagers[0].prepare(live.arrays_in(numbers)[0])

    def start_local(self, take: Take, step: int) -> bool:
        """The same for the local tier alone, which must be idle. It waits for nothing."""
        assert self.local is not None
        if (staged := self._staged(take, step, None)) is not None:
            self.local.start(staged)
        return staged is not None

    def _staged(self, take: Take, step: int, tag: str | None) -> StagedSave | None:
        if (planned := self._planner.plan(take, self._control, step, tag)) is None:
            return None
        in_flight = [own for tier in (self._job, self.local) if tier and (own := tier.staged)]
        # An update waits only for the last snapshot's copies.
        for late in filter(None, (other.late for other in in_flight)):
            late.enqueued().wait_on_host()
        taken = [other.stager for other in in_flight]
        stager = next(one for one in self._stagers if one not in taken)
        overlaps = self._overlapped is not None and self._overlapped.can_wait
        staged = StagedSave(planned, self._control, stager, overlaps, step, tag)
        if self._overlapped is not None:
            self._overlapped.late = staged.late
        if not self._folder.options.cache_staged_state_dict:
            stager.release()
        return staged

    def collect(self) -> None:
        """Waits for the commit, and raises the save's error on every rank."""
        self.is_uncollected = False
        self._control.run_on_each(lambda: self._wait(for_callback=False))
        self._warn(self._job)

    # These concern this rank alone.

    @property
    def is_settled(self) -> bool:
        return self._job is None or self._job.settled.is_set()

    @property
    def has_ended(self) -> bool:
        return self._job is None or self._job.ended.is_set()

    def ends_within(self, timeout: float) -> bool:
        return self._job is None or self._job.ended.wait(timeout)

    def is_in_callback(self, timeout: float) -> bool:
        """Waits for the commit, and then up to `timeout` for `on_commit`.

        The ranks ask in rounds, since one collective that waited for an upload could time out.
        """
        if (job := self._job) is None or self._on_commit is None:
            return False
        job.settled.wait()
        return not job.ended.wait(timeout)

    def wait(self) -> None:
        """Waits for the commit and for `on_commit`, or raises the save's error."""
        if threading.current_thread().name != "dcpfast-save":
            self._wait(for_callback=True)
            self._warn(self._job)
            if self.local is not None:
                self.local.wait()

    def is_safe(self, step: int) -> bool:
        """Whether `step` needs no rescue. If it is being saved, this waits to find out."""
        if (job := self._job) is not None:
            # A rescue of a later step must follow the save onto any new line.
            (job.settled if job.step >= step else job.placed).wait()
        return step <= self.committed

    def abandon(self) -> str | None:
        """Gives up on the save, which may be waiting for a rank that will never join it.

        Returns what became of it, unless it was committed.
        """
        if (job := self._job) is None:
            return None
        job.release()
        job.is_abandoned = True
        if not job.settled.is_set():
            return f"the save of step {job.step} has not finished, and may be lost"
        try:
            job.raise_any_error()
        except CheckpointError as error:
            return str(error)
        return None if job.ended.is_set() else f"on_commit for step {job.step} has not returned"

    def free_arena(self, has_failed: bool, give_up: float) -> None:
        """Pinning and unpinning wait for the device, which a failure may have left stuck."""
        for stager in self._stagers:
            stager.await_pinning(min(pinning.TIMEOUT, give_up - time.monotonic()))
            if not (has_failed and stager.is_pinned):
                stager.release()

    def wait_unless_abandoned(self) -> None:
        if self._job is None or self.has_ended or not self._job.is_abandoned:
            self.wait()

    def close(self) -> bool:
        """Frees the arena and the group. Returns False if the save has yet to be waited for."""
        if self.has_ended:
            self._writers.close()
        elif self._job is not None and not self._job.is_abandoned:
            return False
        if self._overlapped is not None:
            self._overlapped.late = None
        if self.local is not None:
            self.local.close()
        for stager in self._stagers:
            stager.close()
        return True

    def _wait(self, for_callback: bool) -> None:
        if (job := self._job) is None or self._thread is None:
            return
        job.settled.wait()
        if for_callback or self._on_commit is None:
            job.ended.wait()
            self._thread.join()
            job.release()
        job.raise_any_error()

    def _warn(self, job: _Job | None) -> None:
        """Gives each warning once, and on the caller's thread, whose filters it has set."""
        while job is not None and job.warnings:
            if (message := job.warnings.pop(0)) not in self._warned:
                self._warned.add(message)
                warnings.warn(message, ResumeWarning, stacklevel=1)

    # The save's own thread.

    def _run(self, job: _Job, last: _Job | None) -> None:
        if not job.claim.acquire(blocking=False):
            return
        path = None
        assert job.staged is not None
        try:
            with devices.using(job.staged.streams):
                path = self._write(job, job.staged)
        except BaseException as error:
            job.error = error
            drop_locals(error)
        job.staged = None
        job.placed.set()
        job.settled.set()
        if last is not None:
            last.ended.wait()
        if path is not None and self._on_commit is not None:
            try:
                self._on_commit(job.step, path)
            except BaseException:
                logger.exception(
                    "on_commit failed for step %d, which is saved in %s", job.step, path
                )
            self._folder.in_use.discard(os.path.basename(path))
        if job.error is None and not job.warnings:
            job.release()
        job.ended.set()

    def _write(self, job: _Job, staged: StagedSave) -> Path | str | None:
        """Returns the checkpoint's path, unless the step was saved already and is unchanged."""
        plan = staged.settled(self._writers)
        result = staged.write(plan, self._folder, self._writers, self._history, job.placed.set)
        self.committed, self.differences = job.step, plan.differences
        if result is None:
            return None
        save, (size, shared, job.warnings) = result
        seconds = time.perf_counter() - job.started
        self.stats = SaveStats(job.step, save.path, size, job.stall, seconds, shared)
        logger.info("saved to %s: %s; %s I/O", save.path, self.stats, save.stats.io_mode)
        if self._on_commit is not None:
            self._folder.in_use.add(os.path.basename(save.path))
        return save.path
