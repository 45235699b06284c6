"""The two occasions for a rescue. Each has a thread, since the disk may hang.

The first rank reports its part last, after it has checked the whole and tidied the folder. So a
rank that waits for all the reports also waits for that.
"""

import abc
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from dcpfast._io.ranks import Ranks
from dcpfast.stats import logger
from dcpfast.training.rescue import counters as keys
from dcpfast.training.rescue.counters import SharedCounters
from dcpfast.training.rescue.rescue import Outcome, Rescue
from dcpfast.training.rescue.stopping import StopAgreement


class Scene(NamedTuple):
    """What the threads of one `with` block share."""

    ranks: Ranks
    counters: SharedCounters
    stop: StopAgreement
    rescue: Rescue | None
    """None if rescues are off."""
    grace: float
    """How long a step is waited for, before the one before it is rescued."""
    is_leaving: threading.Event
    """Set once the main thread is sure to exit or to raise."""
    is_closed: threading.Event


class _Response(abc.ABC):
    """Attributes:

    note: What came of it. None until it has ended.
    written_at: When this rank's own attempt ended.
    """

    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self.note: str | None = None
        self.written_at: float | None = None
        self.thread = threading.Thread(target=self._run, name="dcpfast-rescue", daemon=True)

    @abc.abstractmethod
    def _respond(self) -> str | None: ...

    def _run(self) -> None:
        try:
            self.note = self._respond()
        except Exception as error:
            self.note = f"the rescue could not be checked: {error}"

    def _wait_until(self, condition: Callable[[], bool], seconds: float = float("inf")) -> None:
        give_up, scene = time.monotonic() + seconds, self._scene
        while not condition() and time.monotonic() < give_up:
            if scene.is_closed.wait(scene.counters.interval / 10):
                return

    def _conclude(self, outcome: Outcome | None) -> None:
        rescue = self._scene.rescue
        if rescue is None or outcome is None or outcome.refusal or self._scene.is_closed.is_set():
            return
        try:
            rescue.conclude(outcome.step)
        except Exception as error:
            logger.warning("the rescue is checked only when it is resumed: %s", error)


class CrashResponse(_Response):
    """Writes this rank's part after an exception on any rank, and waits for the others' parts."""

    def __init__(self, scene: Scene, needed_step: int | None) -> None:
        """`needed_step` is the one that the failed rank can rescue, or None on that rank."""
        super().__init__(scene)
        self._needed_step = needed_step
        # A rank that has not begun its part by then is presumed dead.
        self._heard_by = time.monotonic() + 20 * scene.counters.interval

    def _respond(self) -> str:
        scene, needed = self._scene, self._needed_step
        scene.counters.count(keys.ANSWERING)
        if needed is not None:
            # A slower rank may be about to complete that step.
            has_caught_up = lambda: scene.stop.step >= needed or scene.is_leaving.is_set()  # noqa: E731
            self._wait_until(has_caught_up, scene.grace)
        outcome = None if scene.rescue is None else scene.rescue.write(needed)
        self.written_at = time.monotonic()
        if scene.ranks.rank == 0:
            self._wait_until(lambda: self._have_answered(outcome, but=1))
            self._conclude(outcome)
        scene.counters.count(keys.ANSWERED)
        # torchrun ends the other ranks as soon as one exits.
        self._wait_until(lambda: self._have_answered(outcome, but=0))
        return "" if scene.rescue is None else scene.rescue.describe(outcome)

    def _have_answered(self, outcome: Outcome | None, but: int) -> bool:
        scene, is_late = self._scene, time.monotonic() > self._heard_by
        if scene.counters.is_silent:
            rescue = scene.rescue
            return is_late or rescue is None or outcome is None or rescue.is_whole(outcome.step)
        expected = scene.counters.read(keys.ANSWERING) if is_late else scene.ranks.size
        return scene.counters.read(keys.ANSWERED) + but >= max(expected, 1)


class StuckStepResponse(_Response):
    """After a stop signal, rescues the last completed step because the next does not end.

    It gives a note only if all ranks have written the same step. Otherwise training goes on.
    """

    def _respond(self) -> str | None:
        scene = self._scene
        counters, since = scene.counters, scene.stop.waiting_since
        outcome = None if scene.rescue is None else scene.rescue.write()
        self.written_at = time.monotonic()
        if scene.rescue is None or (outcome is not None and outcome.refusal):
            return None
        key = f"rescued/{scene.stop.step if outcome is None else outcome.step}"

        def have_written(count: int) -> bool:
            self._wait_until(
                lambda: counters.read(key) >= count or scene.stop.waiting_since > since
            )
            return counters.read(key) >= count

        if scene.ranks.rank == 0 and have_written(scene.ranks.size - 1):
            self._conclude(outcome)
        counters.count(key)
        if not have_written(scene.ranks.size):
            return None
        # This rank may host the store, so give the others time to read the count.
        time.sleep(2 * counters.interval)
        return scene.rescue.describe(outcome)
