"""How the ranks agree on the step to stop at, after a signal to any of them.

Each rank bids the next step that it will complete, and waits there until all have bid. The highest
bid is the last step to run.
"""

import threading
import time

from dcpfast.training.rescue import counters as keys
from dcpfast.training.rescue.counters import SharedCounters
from dcpfast.training.rescue.signals import Listener


class StopAgreement:
    """Attributes:

    step: The last that this rank has completed.
    waiting_since: When the stop was heard of, or a step that can be saved was last completed.
    """

    def __init__(
        self, counters: SharedCounters, listener: Listener, world_size: int, step: int
    ) -> None:
        self._counters, self._listener, self._world_size = counters, listener, world_size
        self._lock = threading.Lock()
        self._bid: int | None = None
        self.step = step
        self.waiting_since = 0.0

    def note_step(self, step: int, is_progress: bool) -> None:
        with self._lock:
            if self._listener.has_heard:
                self._place_bid(step)
            self.step = step
        if is_progress and self._bid is not None:
            self.waiting_since = time.monotonic()
            self._listener.deadline.extend()

    def is_asked(self) -> bool:
        """Whether any rank has had a signal. If so, this rank bids. Any thread may ask."""
        if self._bid is None and (self._listener.has_heard or self._counters.read(keys.STOP_AT)):
            with self._lock:
                self._place_bid(self.step + 1)
        return self._bid is not None

    @property
    def has_bid(self) -> bool:
        return self._bid is not None

    @property
    def is_decided(self) -> bool:
        return self._counters.read(keys.BIDS) == self._world_size

    def is_time_to_stop(self) -> bool:
        """True on all ranks after the same step. The watchdog ends a wait that is in vain."""
        if self._bid is None or self.step < self._bid:
            return False
        while not self.is_decided:
            time.sleep(0.005)
        return self.step >= self._counters.read(keys.STOP_AT)

    def _place_bid(self, step: int) -> None:
        if self._bid is None:
            self.waiting_since, self._bid = time.monotonic(), step
            self._listener.deadline.start()
            self._counters.announce(keys.BIDS, keys.STOP_AT, step)
