"""Writes the last completed step from this rank's shards alone, with no collective."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from dcpfast import _native
from dcpfast._io.options import ReaderOptions
from dcpfast._io.ranks import Ranks
from dcpfast._tensors.devices import Fence
from dcpfast.errors import CheckpointError
from dcpfast.training.folder import RunFolder
from dcpfast.training.load.saved.contents import Saved, Source
from dcpfast.training.rescue.marks import Marker, StepMark
from dcpfast.training.rescue.soundness import why_unsound
from dcpfast.training.save.snapshot import Snapshot
from dcpfast.training.save.writing import save_alone

# Only the main thread can be paused. Any other could swap the weights away and back meanwhile.
_VERIFY_INTERVAL = 0.05
# The time for the main thread's present operation to end. One that takes longer is a collective.
_PAUSE_TIMEOUT = 0.1


class RescueSettings(NamedTuple):
    """What is settled when a `with` block is entered, while collectives still work."""

    folder: RunFolder
    ranks: Ranks
    rescue_id: str
    has_stages: bool
    has_replicas: bool
    prepared: Callable[[Snapshot], Snapshot]
    """Makes of a marked step's snapshot what is written."""
    is_safe: Callable[[int], bool]
    """Whether a step needs no rescue."""
    is_torn: Callable[[int], bool]
    """Whether an overlapped save has seen a step's tensors change."""
    is_leaving: threading.Event
    """Set once the block's thread has stopped training."""
    is_patient: Callable[[float], bool]
    """Whether training may be held back for longer, after so many seconds."""
    device_timeout: float
    """For how many seconds the work that is enqueued on a device is waited for."""


class Outcome(NamedTuple):
    step: int
    refusal: str | None


class Rescue:
    """This rank's side of the rescues of one `with` block. Any thread may write.

    Attributes:
        is_abandoned: Once set, the shards are no longer watched, so nothing may be committed.
    """

    def __init__(self, settings: RescueSettings, marker: Marker, gate: threading.Lock) -> None:
        self._settings, self._marker, self._gate = settings, marker, gate
        self._folder, self._catalog = settings.folder, settings.folder.catalog
        self._reserve = marker.reserve
        self._outcomes: dict[int, Outcome | None] = {}
        self._can_pause = threading.current_thread() is threading.main_thread()
        self.is_abandoned = False

    def _name(self, step: int) -> str:
        return self._folder.line.rescue_name(step, self._settings.rescue_id)

    def write(self, needed_step: int | None = None) -> Outcome | None:
        """Writes the marked step. Returns None if none has been since the last checkpoint."""
        with self._gate:
            latest, is_safe = self._marker.mark, self._settings.is_safe
            if is_safe(0 if latest is None else latest.step) or latest is None:
                return None
            if latest.step not in self._outcomes:
                self._outcomes[latest.step] = self._attempt(latest, needed_step)
            return self._outcomes[latest.step]

    def is_whole(self, step: int) -> bool:
        return self._catalog.committed_parts(self._name(step)) == self._settings.ranks.size

    def conclude(self, step: int) -> None:
        """On the first rank, checks a whole rescue, and then deletes those that it replaces."""
        name = self._name(step)
        if not self.is_whole(step):
            return
        if reason := why_unsound(Saved(Source(self._catalog.location(name), ReaderOptions()), 0)):
            self._catalog.record_refusal(name, 0, reason)
        else:
            self._folder.end_rescue(name)

    def describe(self, outcome: Outcome | None) -> str:
        if outcome is None:
            return "no rescue: no step was marked in this block since the last checkpoint"
        step, name, size = outcome.step, self._name(outcome.step), self._settings.ranks.size
        path = self._catalog.location(name)
        refusal = outcome.refusal or self._catalog.first_refusal(name)
        if refusal and not self._settings.has_replicas:
            return f"no rescue of step {step}: {refusal}"
        parts = self._catalog.committed_parts(name)
        if self._settings.has_replicas and 0 < parts < size:
            return (
                f"the rescue of step {step} in {path} has only {parts} of {size} parts"
                f"{f' ({refusal})' if refusal else ''}. Checkpointer.resume(exact=False) will "
                "take it if they cover every tensor"
            )
        if refusal:
            return f"no rescue of step {step}: {refusal}"
        if parts < size:
            return f"the rescue of step {step} in {path} has only {parts} of {size} parts"
        return f"step {step} was rescued to {path}, and Checkpointer.resume() will take it"

    def _attempt(self, latest: StepMark, needed_step: int | None) -> Outcome | None:
        step, is_safe = latest.step, self._settings.is_safe
        try:
            if needed_step not in (None, step, (latest.otherwise or latest).step):
                raise CheckpointError(f"it had {step} steps, and the failed one {needed_step}")
            with self._on_devices():
                if (mark := latest.whole_step()) is None:
                    return None
                if mark is not latest and (mark.step in self._outcomes or is_safe(mark.step)):
                    return self._outcomes.get(mark.step)
                step = mark.step
                self._write_part(mark, latest)
        except Exception as error:
            reason = str(error) if isinstance(error, CheckpointError) else repr(error)
            try:
                self._catalog.record_refusal(self._name(step), self._settings.ranks.rank, reason)
            except OSError as failure:
                reason += f" (and that could not be recorded: {failure})"
            return Outcome(step, reason)
        return Outcome(step, None)

    def _write_part(self, mark: StepMark, latest: StepMark) -> None:
        settings = self._settings
        if settings.is_torn(mark.step):
            raise CheckpointError("its tensors were changed while it was being saved")
        with self._training_paused() as resume:
            if latest.may_be_replayed:
                # No hook tells whether the next update is enqueued, so it must have run by now.
                Fence(latest.has_run.streams).wait_on_host()
            with self._verified(mark, resume) as verify:
                if settings.ranks.rank == 0:
                    self._catalog.begin_rescue(self._folder.line)
                save_alone(
                    self._folder.destination(self._name(mark.step)),
                    settings.prepared(self._marker.snapshot(mark)),
                    settings.ranks,
                    settings.has_stages,
                    save_id=f"{settings.rescue_id}/{mark.step}",
                    check=verify,
                )

    def _on_devices(self) -> contextlib.AbstractContextManager[None]:
        """The training streams may be stuck behind a collective, so the rescue has its own."""
        timeout = self._settings.device_timeout
        return self._reserve.in_use(lambda waited: waited > timeout or self.is_abandoned)

    @contextlib.contextmanager
    def _training_paused(self) -> Iterator[Callable[[], None]]:
        """Holds the main thread before its next operation. Yields what lets it go on.

        A fingerprint cannot see weights that are swapped away and back between two checks.
        """
        settings, is_paused, is_over = self._settings, threading.Event(), threading.Event()

        def pause() -> None:
            started, interruption = time.monotonic(), None
            is_paused.set()
            while not (settings.is_leaving.is_set() or is_over.is_set()):
                if not settings.is_patient(time.monotonic() - started):
                    self.is_abandoned = True
                    break
                try:
                    time.sleep(0.005)
                except BaseException as error:
                    # What a signal handler raises would unwind code that may change the weights.
                    interruption = interruption or error
            if interruption is not None:
                raise interruption

        if self._can_pause and not settings.is_leaving.is_set():
            _native.call_on_main_thread(pause)
            is_paused.wait(_PAUSE_TIMEOUT)
        try:
            yield is_over.set
        finally:
            is_over.set()

    @contextlib.contextmanager
    def _verified(
        self, mark: StepMark, resume_training: Callable[[], None]
    ) -> Iterator[Callable[[], None]]:
        """Verifies the mark now and at intervals. Yields the last check, for before the commit."""
        verify, is_over = self._marker.verifier(mark), threading.Event()
        failures: list[Exception] = []

        def repeat() -> None:
            try:
                with self._on_devices():
                    while not is_over.wait(_VERIFY_INTERVAL):
                        verify()
            except Exception as error:
                failures.append(error)

        def finish() -> None:
            is_over.set()
            thread.join()
            if failures:
                raise failures[0]
            verify()
            if self.is_abandoned:
                raise CheckpointError("the rescue missed its deadline")
            # The commit logs, and the main thread may have been paused inside a log handler.
            resume_training()

        verify()
        thread = threading.Thread(target=repeat, name="dcpfast-verify", daemon=True)
        thread.start()
        try:
            yield finish
        finally:
            is_over.set()
            thread.join()
