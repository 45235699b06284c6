"""A thread that rescues or stops its rank after another rank's crash or a stop signal.

It depends neither on the main thread, which may be stuck in a collective forever, nor on the disk
or the store. If the GIL is stuck too, the native deadline in `signals.py` ends the process.
"""

import os
import threading
import time

from dcpfast import _native
from dcpfast.stats import logger
from dcpfast.training.checkpointer.background import BackgroundSaver
from dcpfast.training.rescue import counters as keys
from dcpfast.training.rescue.responses import CrashResponse, Scene, StuckStepResponse
from dcpfast.training.rescue.signals import EXIT_STATUS, Listener

_POLL = 0.05


class Watchdog:
    def __init__(self, scene: Scene, listener: Listener, saves: BackgroundSaver) -> None:
        self._scene, self._listener, self._saves = scene, listener, saves
        self._lock = threading.Lock()
        self._crash: CrashResponse | None = None
        self._stuck: StuckStepResponse | None = None
        self._stuck_since: float | None = None
        self._own_progress = _native.completed_writes(), 0.0
        self._shared_at, self._others_progress = 0.0, 0
        self._thread = threading.Thread(target=self._watch, name="dcpfast-watchdog", daemon=True)
        self._thread.start()

    def respond_to_crash(self, needed_step: int | None) -> CrashResponse:
        """A rank responds once in a block, to its own exception or to another's."""
        with self._lock:
            if self._crash is None:
                self._crash = CrashResponse(self._scene, needed_step)
                self._crash.thread.start()
            return self._crash

    def close(self) -> None:
        self._scene.is_leaving.set()
        self._scene.is_closed.set()
        self._thread.join()
        for response in (self._crash, self._stuck):
            if response is not None:
                # One that is still writing may hang.
                response.thread.join(_POLL if response.written_at is None else 1)

    def _watch(self) -> None:
        scene = self._scene
        while not scene.is_closed.wait(_POLL):
            self._listener.forward_signals()
            if scene.counters.read(keys.CRASHES):
                self.respond_to_crash(scene.counters.read(keys.CRASH_STEP))
            if scene.stop.is_asked():
                self._share_progress()
                if (reason := self._reason_to_exit()) and not scene.is_leaving.is_set():
                    logger.warning("exiting on a stop signal in the middle of a step: %s", reason)
                    if note := self._saves.abandon():
                        logger.warning("%s", note)
                    os._exit(EXIT_STATUS)

    def _share_progress(self) -> None:
        """A rank that has written its share must not exit while it waits for a slower one."""
        scene, now = self._scene, time.monotonic()
        own = _native.completed_writes(), scene.stop.waiting_since
        is_due = now - self._shared_at > scene.grace / 4
        if own != self._own_progress and is_due and scene.ranks.size > 1:
            self._own_progress, self._shared_at = own, now
            scene.counters.count(keys.PROGRESS)
        if (others := scene.counters.read(keys.PROGRESS)) != self._others_progress:
            self._others_progress = others
            self._listener.deadline.extend()

    def _reason_to_exit(self) -> str | None:
        scene, now, stuck = self._scene, time.monotonic(), self._stuck
        if self._crash is not None:
            note = self._crash.note
            return None if note is None else f"another rank has failed. {note}".strip()
        if stuck is not None and stuck.note is not None:
            # All ranks are alive, so a save in flight can end.
            return stuck.note if self._saves.has_ended else None
        since = scene.stop.waiting_since
        is_writing = stuck is not None and stuck.written_at is None
        if now - since > scene.grace and since != self._stuck_since and not is_writing:
            if not scene.is_leaving.is_set():
                self._stuck, self._stuck_since = StuckStepResponse(scene), since
                self._stuck.thread.start()
            return None
        has_waited = stuck and stuck.written_at and now - stuck.written_at > scene.grace
        if has_waited and not scene.stop.is_decided:
            return "another rank, or the job's store, does not answer"
        return None
