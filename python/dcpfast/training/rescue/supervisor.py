"""Answers stop signals and crashes, on every rank of one `with` block.

The ranks talk through the job's store, since any of them may be stuck in a collective for ever.

After a stop signal, each rank bids the next step that it will complete, and waits there until all
have bid. The highest bid is the last step to run. If a step does not end, or a rank crashes, there
is one response: write the last completed step, and count the parts.

Whatever can hang has a thread to itself: the store in `counters.py`, and the disk in `_respond`.
`_watch` waits for neither. If the GIL hangs, the native deadline in `signals.py` ends the process.
"""

import os
import threading
import time
from collections.abc import Callable
from typing import Protocol

from dcpfast import _native
from dcpfast._io.ranks import Ranks
from dcpfast.stats import logger
from dcpfast.training.rescue.counters import SharedCounters
from dcpfast.training.rescue.rescue import Rescue, RescueOutcome
from dcpfast.training.rescue.signals import EXIT_STATUS, Listener

_POLL = 0.05
_BIDS, _STOP_AT = "bids", "stop_at"
_CRASHES, _CRASH_STEP = "crashes", "crash_step"
_PROGRESS = "progress"
# A count is read before the key that it vouches for.
_KEYS = (_BIDS, _STOP_AT, _CRASHES, _CRASH_STEP, _PROGRESS)


class Saves(Protocol):
    """The saves in the background."""

    @property
    def has_ended(self) -> bool: ...

    def abandon(self) -> str | None: ...


class Supervisor:
    """Attributes:

    is_leaving: Set by the training thread once it is sure to exit or to raise. Until then, a stop
        that cannot wait for it ends the process.
    """

    def __init__(
        self,
        ranks: Ranks,
        token: str,
        listener: Listener,
        rescue: Rescue | None,
        saves: Saves,
        step: int,
    ) -> None:
        """`token` is the same on all ranks, and new. `rescue` is None if rescues are off."""
        self._ranks, self._listener, self._rescue, self._saves = ranks, listener, rescue, saves
        self._counters = SharedCounters(ranks.store_under(token), ranks.size, _KEYS)
        # How long a step is waited for, before the one before it is rescued.
        self._grace = listener.patience / 6
        self._step = self._saveable_step = step
        self._bid: int | None = None
        self._bidding = threading.Lock()
        self._waiting_since = 0.0
        self._crash_note: str | None = None
        self.is_leaving = self._has_failed = self._is_writing = False
        self._alarm, self._closed = threading.Event(), threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="dcpfast-watch", daemon=True)
        self._responder = threading.Thread(target=self._respond, name="dcpfast-rescue", daemon=True)
        self._watcher.start()
        self._responder.start()

    # The training thread.

    def note_step(self, step: int, can_be_saved: bool) -> None:
        with self._bidding:
            if self._listener.has_heard:
                self._place_bid(step)
            self._step = step
        if can_be_saved:
            self._saveable_step = step
            if self._bid is not None:
                self._waiting_since = time.monotonic()
                self._listener.deadline.extend()

    def is_stop_asked(self) -> bool:
        """Whether any rank has had a signal. If so, this rank bids. Any thread may ask."""
        if self._bid is None and (self._listener.has_heard or self._counters.read(_STOP_AT)):
            with self._bidding:
                self._place_bid(self._step + 1)
        return self._bid is not None

    def is_time_to_stop(self) -> bool:
        """True on all ranks after the same step. If a rank never bids, the process is ended."""
        if self._bid is None or self._step < self._bid:
            return False
        while not self._have_all_bid():
            time.sleep(0.005)
        return self._step >= self._counters.read(_STOP_AT)

    def hold_until(self, condition: Callable[[], bool]) -> None:
        """Waits up to the deadline, or after a stop signal for as long as the process lives."""
        give_up = time.monotonic() + self._listener.patience
        while not condition() and (time.monotonic() < give_up or self.is_stop_asked()):
            time.sleep(0.005)

    def report_failure(self, marked_step: int) -> list[str]:
        """Has every rank write its part, and waits for any save in flight. Returns what came of it.

        With rescues off too, so that the other ranks do not wait for this one after a stop signal.
        """
        self.is_leaving = self._has_failed = self._listener.ignores_workers = True
        self.is_stop_asked()
        self._counters.announce(_CRASHES, _CRASH_STEP, marked_step)
        self._alarm.set()
        self.hold_until(lambda: self._crash_note is not None and self._saves.has_ended)
        note = self._crash_note
        if note is None and self._rescue is not None:
            note = f"no rescue: it took more than {self._listener.patience:g} seconds"
        return [*filter(None, (note, self._saves.abandon()))]

    def close(self) -> None:
        self.is_leaving = True
        if self._rescue is not None:
            self._rescue.is_abandoned = True
        self._closed.set()
        self._alarm.set()
        self._watcher.join()
        self._responder.join(_POLL if self._is_writing else 1)
        self._counters.close()

    def _place_bid(self, step: int) -> None:
        if self._bid is None:
            self._waiting_since, self._bid = time.monotonic(), step
            self._listener.deadline.start()
            self._counters.announce(_BIDS, _STOP_AT, step)

    def _have_all_bid(self) -> bool:
        return self._counters.read(_BIDS) == self._ranks.size

    def _has_any_failed(self) -> bool:
        return self._has_failed or self._counters.read(_CRASHES) > 0

    # The thread that never hangs.

    def _watch(self) -> None:
        """Raises the alarm, and puts the deadline off for as long as any rank makes progress."""
        shared, shared_at, heard = (_native.completed_writes(), 0.0), 0.0, 0
        while not self._closed.wait(_POLL):
            self._listener.forward_signals()
            if self.is_stop_asked() or self._has_any_failed():
                self._alarm.set()
            if self._bid is None or self._ranks.size == 1:
                continue
            own, now = (_native.completed_writes(), self._waiting_since), time.monotonic()
            if own != shared and now - shared_at > self._grace / 4:
                shared, shared_at = own, now
                self._counters.count(_PROGRESS)
            if (progress := self._counters.read(_PROGRESS)) != heard:
                heard = progress
                self._listener.deadline.extend()

    # The thread that uses the disk.

    def _respond(self) -> None:
        """Answers each step that does not end after a stop signal, and at most one crash."""
        self._alarm.wait()
        answered = None

        def is_stuck() -> bool:
            since = self._waiting_since
            is_overdue = since != answered and time.monotonic() - since > self._grace
            return self._bid is not None and is_overdue and not self.is_leaving

        while self._wait_until(lambda: self._has_any_failed() or is_stuck()):
            if self._has_any_failed():
                self._answer_crash()
                return
            answered = self._waiting_since
            self._answer_stuck_step(answered)

    def _answer_crash(self) -> None:
        # A rank that has not begun by then is presumed dead.
        heard_by = time.monotonic() + self._counters.longest_silence
        needed = None if self._has_failed else self._counters.read(_CRASH_STEP)
        note, _ = self._write_and_count("crash", needed, lambda: time.monotonic() > heard_by)
        self._crash_note = note
        if self._wait_until(lambda: self._bid is not None):
            self._exit(f"another rank has failed. {note}".strip())

    def _answer_stuck_step(self, since: float) -> None:
        """Exits if all ranks have the same step on disk, or one is gone. Else training goes on."""
        heard_by = time.monotonic() + self._grace

        def is_one_gone() -> bool:
            is_heard = self._have_all_bid() and not self._counters.is_silent
            return time.monotonic() > heard_by and not is_heard

        def is_overtaken() -> bool:
            return self._waiting_since > since or self._has_any_failed()

        occasion = f"stuck{self._saveable_step}"
        note, is_kept = self._write_and_count(occasion, None, is_one_gone, is_overtaken)
        if is_kept:
            # All ranks are alive, so a save in flight can end.
            self._wait_until(lambda: self._saves.has_ended or self._has_any_failed())
            if self._saves.has_ended:
                self._exit(note)
        elif not (self._have_all_bid() or is_overtaken()):
            self._exit(f"another rank, or the job's store, does not answer. {note}".strip())

    def _write_and_count(
        self,
        occasion: str,
        needed_step: int | None,
        is_late: Callable[[], bool],
        is_overtaken: Callable[[], bool] = lambda: False,
    ) -> tuple[str, bool]:
        """Returns what came of it, and whether the last step is then on disk, whole.

        It waits for all ranks, since torchrun ends the others as soon as one exits. Once it
        `is_late`, it waits only for those that have begun. The first rank ends last, after it has
        checked the whole and tidied the folder.
        """
        counters, rescue, outcome = self._counters, self._rescue, None
        begun, ended = f"{occasion}/begun", f"{occasion}/ended"

        def have_ended(but: int) -> bool:
            if counters.is_silent:
                return is_late() or self._is_kept(outcome)
            expected = max(counters.read(begun), 1) if is_late() else self._ranks.size
            return counters.read(ended) + but >= expected

        counters.count(begun)
        if needed_step is not None:
            # A slower rank may be about to complete the step that the failed one has.
            self._wait_until(lambda: self._step >= needed_step or self.is_leaving, self._grace)
        try:
            try:
                self._is_writing = True
                outcome = None if rescue is None else rescue.write(needed_step)
                self._is_writing = False
                if self._ranks.rank == 0:
                    self._wait_until(lambda: have_ended(but=1) or is_overtaken())
                    self._conclude(outcome)
            finally:
                counters.count(ended)
            self._wait_until(lambda: have_ended(but=0) or is_overtaken())
            if rescue is None or is_overtaken() or self._closed.is_set():
                return "", False
            have_all_ended = counters.is_silent or counters.read(ended) >= self._ranks.size
            return rescue.describe(outcome), have_all_ended and self._is_kept(outcome)
        except Exception as error:
            return f"the rescue could not be checked: {error}", False

    def _is_kept(self, outcome: RescueOutcome | None) -> bool:
        rescue = self._rescue
        if rescue is None or outcome is None:
            return rescue is not None
        return not outcome.refusal and rescue.is_whole(outcome.step)

    def _conclude(self, outcome: RescueOutcome | None) -> None:
        if self._rescue is None or outcome is None or outcome.refusal or self._closed.is_set():
            return
        try:
            self._rescue.conclude(outcome.step)
        except Exception as error:
            logger.warning("the rescue is checked only when it is resumed: %s", error)

    def _wait_until(self, condition: Callable[[], bool], seconds: float = float("inf")) -> bool:
        """Returns False if the block has ended first."""
        give_up = time.monotonic() + seconds
        while not (self._closed.is_set() or condition() or time.monotonic() > give_up):
            self._closed.wait(self._counters.interval / 10)
        return not self._closed.is_set()

    def _exit(self, reason: str) -> None:
        # This rank may host the store, so give the others time to read the count.
        self._closed.wait(2 * self._counters.interval)
        if not self.is_leaving:
            logger.warning("exiting on a stop signal in the middle of a step: %s", reason)
            if note := self._saves.abandon():
                logger.warning("%s", note)
            os._exit(EXIT_STATUS)
