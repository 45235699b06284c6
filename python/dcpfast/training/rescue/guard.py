"""All that one `with` block starts, and its part in each step and in the block's end."""

import contextlib
import os
import secrets
import threading
import time

from dcpfast.training.checkpointer.job import Job
from dcpfast.training.rescue import counters as keys
from dcpfast.training.rescue.counters import SharedCounters
from dcpfast.training.rescue.holdings import digest_of_holding, holding_keys
from dcpfast.training.rescue.rescue import Rescue, RescueSettings
from dcpfast.training.rescue.responses import Scene
from dcpfast.training.rescue.signals import Listener
from dcpfast.training.rescue.stopping import StopAgreement
from dcpfast.training.rescue.watchdog import Watchdog
from dcpfast.training.state.digests import digest_of
from dcpfast.training.state.optimizers import NamedOptimizer


class Guard:
    """Attributes:

    exit: What leaves the block after a stop signal.
    """

    def __init__(self, job: Job, signals: list[int], deadline: float) -> None:
        self._job, self._deadline, self.process = job, deadline, os.getpid()
        self.exit: SystemExit | None = None
        # First, so that a signal during the collectives below is heard.
        self._listener = listener = Listener(signals, deadline)
        try:
            self._start()
        except BaseException:
            listener.close(None)
            raise

    def _start(self) -> None:
        job, ranks = self._job, self._job.ranks
        model, optimizers = ranks.run_on_each(job.run.mapped)
        token, has_stages = ranks.decide(
            lambda: _groups_digest(optimizers),
            lambda digests: (secrets.token_hex(4), len(set(digests)) > 1),
        )
        holding = None
        if job.marker is not None and ranks.size > 1:
            holding = ranks.decide_for_each(
                lambda: digest_of_holding(model, optimizers, ranks.size), holding_keys
            )
        job.folder.rescue_id = token
        with contextlib.ExitStack() as undo:
            job.updates.attach(job.run, model, self._wait_for_rescue)
            undo.callback(job.updates.detach)
            counters = SharedCounters(ranks.store_under(token), ranks.size)
            undo.callback(counters.close)
            self.stop = StopAgreement(counters, self._listener, ranks.size, job.step)
            rescue, is_leaving, is_closed = None, threading.Event(), threading.Event()
            if job.marker is not None:
                job.marker.begin_block()
                undo.callback(job.marker.end_block)
                settings = RescueSettings(
                    job.folder,
                    ranks,
                    token,
                    has_stages,
                    holding is not None,
                    lambda snapshot: job.for_rescue(snapshot, holding),
                    job.saves.is_safe,
                    lambda step: job.saves.torn == step,
                    is_leaving,
                    self._is_patient,
                    self._deadline / 2,
                )
                rescue = Rescue(settings, job.marker, job.updates.gate)
            self._scene = Scene(
                ranks, counters, self.stop, rescue, self._deadline / 6, is_leaving, is_closed
            )
            self._watchdog = Watchdog(self._scene, self._listener, job.saves)
            undo.callback(self._watchdog.close)
            self._undo = undo.pop_all()

    def _is_patient(self, waited: float) -> bool:
        # After a stop signal the wait lasts while bytes are written, and then the process ends.
        return waited < self._deadline or self.stop.has_bid or self._listener.has_heard

    def _wait_for_rescue(self) -> None:
        """Holds an update back while a rescue reads the weights."""
        gate, started = self._job.updates.gate, time.monotonic()
        while not gate.acquire(timeout=0.05):
            if not self._is_patient(time.monotonic() - started):
                return
        gate.release()

    def begin_leaving(self) -> None:
        """Keeps the watchdog from ending the process: the main thread will exit or raise."""
        self._scene.is_leaving.set()

    def rescue(self) -> list[str]:
        """Has every rank write its part, and waits for any save in flight. Returns what came of it.

        With rescues off too, so that the other ranks do not wait for this one after a stop signal.
        """
        job, scene = self._job, self._scene
        self.begin_leaving()
        self._listener.ignores_workers = True
        started = time.monotonic()
        self.stop.is_asked()
        mark = job.marker and job.marker.mark
        scene.counters.announce(
            keys.CRASHES, keys.CRASH_STEP, mark.step if mark else self.stop.step
        )
        response = self._watchdog.respond_to_crash(None)
        while response.note is None or not job.saves.has_ended:
            if not self._is_patient(time.monotonic() - started):
                break
            time.sleep(0.005)
        note = response.note
        if note is None and scene.rescue is not None:
            note = f"no rescue: it took more than {self._deadline:g} seconds"
        return [it for it in (note, job.saves.abandon()) if it]

    def stop_watching(self) -> None:
        """Ends all but the listening for signals."""
        if self._scene.rescue is not None:
            self._scene.rescue.is_abandoned = True
        self._job.folder.rescue_id = None
        self._undo.close()

    @property
    def has_heard(self) -> bool:
        return self._listener.has_heard

    def close(self) -> None:
        try:
            self.stop_watching()
        finally:
            self._listener.close(self.exit)
            # The Checkpointer's groups are then freed with it, and wait for no garbage collection.
            del self._scene, self._watchdog, self.exit


def _groups_digest(optimizers: list[NamedOptimizer]) -> bytes:
    groups = (group for named in optimizers for group in named.groups)
    return digest_of([[parameter.names[0] for parameter in group] for group in groups])
