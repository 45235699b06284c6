"""A thread that rescues or stops its rank after another rank's crash or a SIGTERM.

It does not depend on the main thread, which may be stuck in a collective forever.
"""

import os
import signal
import threading
import time
from collections.abc import Callable

from dcpfast.stats import logger
from dcpfast.training._manager import signals
from dcpfast.training._manager.counters import SharedCounters
from dcpfast.training._manager.rescue import Rescue
from dcpfast.training._ranks import Ranks

# The keys of the shared counters.
_ALARM = "alarm"
"""Counts crashes and stop requests. It is the only key that is polled while all is well."""
_CRASH = "crash"
"""Holds the step that the failed rank can rescue."""
_ANSWERING, _ANSWERED = "answering", "answered"
_STOP_AT, _BIDS = "stop_at", "bids"


class Watchdog:
    def __init__(
        self, ranks: Ranks, token: str, rescue: Rescue, step: int, deadline: float
    ) -> None:
        self._size, self._rescue, self._deadline = ranks.size, rescue, deadline
        self._grace = deadline / 6
        # At most about 2,000 polls a second reach the store.
        self._interval = 0.1 + ranks.size / 2000
        self._counters = SharedCounters(ranks, token)
        self._lock = threading.Lock()
        self._step = step
        self._bid: int | None = None
        self._stop_at: int | None = None
        self._decided = threading.Event()
        self._answering = threading.Lock()
        self._has_answered = self._is_leaving = self._is_closed = False
        self._listener = signals.Listener()
        self._thread = threading.Thread(target=self._watch, name="dcpfast-watchdog", daemon=True)
        self._thread.start()

    # The main thread's side.

    def note(self, step: int) -> None:
        with self._lock:
            self._step = step

    def should_stop(self) -> bool:
        """Returns True once any rank has had a SIGTERM. All ranks do so after the same step."""
        if self._bid is None or self._step < self._bid:
            return False
        self._decided.wait()
        return self._stop_at is not None and self._step >= self._stop_at

    @property
    def was_told_to_stop(self) -> bool:
        return self._listener.heard or self._bid is not None

    def leave(self) -> None:
        """Keeps the watchdog from ending the process: the main thread will exit or raise."""
        self._is_leaving = True

    def rescue_after_failure(self) -> str:
        """Asks every rank to write its part of a rescue. Returns the outcome by the deadline."""
        self.leave()
        notes: list[str] = []

        def lead() -> None:
            try:
                notes.append(self._lead())
            except OSError as error:
                notes.append(f"the rescue could not be checked: {error}")

        thread = threading.Thread(target=lead, name="dcpfast-rescue", daemon=True)
        thread.start()
        thread.join(self._deadline)
        return notes[0] if notes else f"no rescue: it took more than {self._deadline:g} seconds"

    def close(self, pass_on_signal: bool) -> None:
        self._is_closed = self._is_leaving = True
        self._listener.restore()
        self._listener.wake()
        self._thread.join(1)
        if pass_on_signal and self._listener.heard:
            signal.raise_signal(signal.SIGTERM)

    # After a crash.

    def _lead(self) -> str:
        mark = self._rescue.mark
        self._counters.raise_to(_CRASH, self._step if mark is None else mark.step)
        self._counters.count(_ALARM)
        heard_by = time.monotonic() + 20 * self._interval
        outcome = self._answer(None)
        # Wait for the other ranks, because torchrun kills them as soon as one rank exits.
        self._wait_until(lambda: self._all_have_answered(heard_by), self._deadline)
        if outcome is None:
            return "no rescue: no step was marked in this block since the last checkpoint"
        step, refusal = outcome
        path = self._rescue.location(step)
        if refusal is not None:
            return f"no rescue of step {step}: {refusal}"
        if (parts := self._rescue.committed_parts(step)) < self._size:
            return f"the rescue of step {step} in {path} has only {parts} of {self._size} parts"
        return f"step {step} was rescued to {path}, and Checkpointer.resume() will take it"

    def _all_have_answered(self, heard_by: float) -> bool:
        """A rank that has not begun its rescue by the time `heard_by` is presumed dead."""
        answered = self._counters.read(_ANSWERED)
        is_late = time.monotonic() > heard_by
        return answered == self._size or (is_late and answered == self._counters.read(_ANSWERING))

    def _answer(self, needed_step: int | None) -> tuple[int, str | None] | None:
        with self._answering:
            is_first, self._has_answered = not self._has_answered, True
            if is_first:
                self._counters.count(_ANSWERING)
            if needed_step is not None:
                # A slower rank may be about to complete that step.
                self._wait_until(lambda: self._step >= needed_step or self._is_leaving, self._grace)
            outcome = self._rescue.write(needed_step)
            if is_first:
                self._counters.count(_ANSWERED)
            return outcome

    # The watchdog thread's side.

    def _watch(self) -> None:
        while not self._is_closed:
            self._listener.wait(self._interval)
            if self._is_closed or not (self._listener.heard or self._counters.read(_ALARM)):
                continue
            self._answer_any_crash()
            if self._listener.heard or self._counters.read(_STOP_AT) is not None:
                self._stop()
                return

    def _answer_any_crash(self) -> bool:
        if not self._has_answered and (step := self._counters.read(_CRASH)) is not None:
            self._answer(step)
        return self._has_answered

    def _stop(self) -> None:
        """Agrees with the other ranks on the step to stop at, after a SIGTERM.

        Each rank bids its next step, and waits there until all have bid. The highest bid is the
        last step to run. If training does not get there in time, the last completed step is rescued
        instead.
        """
        started = time.monotonic()
        with self._lock:
            self._bid = bid = self._step + 1
        self._counters.raise_to(_STOP_AT, bid)
        self._counters.count(_BIDS)
        self._counters.count(_ALARM)
        rescued: set[int] = set()
        while not self._is_closed:
            if not self._decided.is_set() and self._counters.read(_BIDS) == self._size:
                self._stop_at = self._counters.read(_STOP_AT)
                self._decided.set()
            waited = time.monotonic() - started
            if self._answer_any_crash():
                self._exit("another rank has failed")
            elif waited > self._grace and not self._is_leaving:
                self._rescue_instead(rescued)
                if waited > (self._deadline if self._decided.is_set() else 2 * self._grace):
                    self._exit("no step was completed in time, and no rescue is whole")
            self._listener.wait(self._interval / 10)

    def _rescue_instead(self, rescued: set[int]) -> None:
        outcome = self._rescue.write() if self._rescue.is_on else (self._step, "it is off")
        step, refusal = outcome or (self._step, None)
        if refusal is None and step not in rescued:
            rescued.add(step)
            self._counters.count(f"rescued/{step}")
        if self._counters.read(f"rescued/{step}") == self._size:
            # This rank may host the store, so give the others time to read the count.
            time.sleep(2 * self._interval)
            self._exit(f"step {step} was rescued" if outcome else "no step needed a rescue")

    def _exit(self, outcome: str) -> None:
        if not self._is_leaving:
            logger.warning("exiting on SIGTERM in the middle of a step: %s", outcome)
            os._exit(signals.EXIT_STATUS)

    def _wait_until(self, condition: Callable[[], bool], seconds: float) -> None:
        give_up = time.monotonic() + seconds
        while not (self._is_closed or condition()) and time.monotonic() < give_up:
            time.sleep(self._interval / 10)
