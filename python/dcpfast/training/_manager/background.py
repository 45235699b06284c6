"""Writes one save at a time on a background thread, while training goes on."""

import atexit
import dataclasses
import threading
import warnings

from dcpfast import _native
from dcpfast._io.options import WriterOptions
from dcpfast._tensors.staging import Stager
from dcpfast.errors import CheckpointError, ResumeWarning
from dcpfast.stats import logger
from dcpfast.training._ranks import Ranks
from dcpfast.training._save.snapshot import Snapshot
from dcpfast.training._save.writing import Destination, save_together
from dcpfast.training._state.run import Run


@dataclasses.dataclass
class Retention:
    keep: int | None
    keep_every: int | None
    damaged: set[str] = dataclasses.field(default_factory=set)
    """The names of checkpoints that failed to load, and so do not count among those kept."""


class BackgroundSaver:
    """Stages a snapshot, writes it on a thread, and then applies the retention policy.

    Attributes:
        committed: The last step that is known to need no saving.
    """

    def __init__(
        self, catalog: _native.Catalog, options: WriterOptions, control: Ranks, retention: Retention
    ) -> None:
        self._catalog, self._options = catalog, options
        self._control, self._retention = control, retention
        self._writers = Ranks.on_a_new_group()
        self._stager = Stager()
        self._thread: threading.Thread | None = None
        self._step = 0
        self._error: Exception | None = None
        self._warnings: list[str] = []
        self._warned: set[str] = set()
        self.committed = 0

    def start(self, run: Run, step: int) -> None:
        self.wait()
        snapshot = self._control.run_on_each(lambda: Snapshot.of(run, step).staged(self._stager))
        if not self._options.cache_staged_state_dict:
            self._stager.release()
        self._step = step
        # The thread is a daemon, so that a stuck save cannot keep the process from exiting.
        thread = threading.Thread(target=self._write, args=[snapshot], name="dcpfast-save")
        thread.daemon = True
        thread.start()
        self._thread = thread
        atexit.register(self._wait_at_exit)

    def _write(self, snapshot: Snapshot) -> None:
        entry = _native.CatalogEntry.of_step(self._step)
        destination = Destination(self._catalog.location(entry), self._options)
        try:
            self._writers.run_on_first(lambda: self._catalog.begin_save(entry.step))
            self._warnings = save_together(destination, snapshot, self._writers)
            self._writers.run_on_first(lambda: self._tidy(entry))
        except Exception as error:
            self._error = error

    def _tidy(self, saved: _native.CatalogEntry) -> None:
        """Ends the save and applies retention. A failure only costs space, so it is logged."""
        self._retention.damaged.discard(saved.name)
        failures = []
        try:
            self._catalog.end_save(saved.step)
        except OSError as error:
            failures.append(str(error))
        failures += self._catalog.apply_retention(saved.step, **vars(self._retention))
        for failure in failures:
            logger.warning("the run could not be tidied up, until the next save: %s", failure)

    def poll(self) -> None:
        """Collects a finished save. The ranks vote, so that all raise its error at one step."""
        if self._thread is not None and self._control.highest(not self._thread.is_alive()):
            self.wait()

    def wait(self, timeout: float | None = None) -> None:
        if self._thread is None:
            return
        self._thread.join(timeout)
        if self._thread.is_alive():
            return
        atexit.unregister(self._wait_at_exit)
        error, self._error, self._thread = self._error, None, None
        if error is None:
            self.committed = self._step
            self._warn()
            return
        message = f"the background save of step {self._step} failed: {error}"
        if isinstance(error, CheckpointError):
            raise type(error)(message, error.path, error.key) from error.__cause__
        raise CheckpointError(message) from error

    def _warn(self) -> None:
        """Gives each warning once, and on the caller's thread, whose filters it has set."""
        for message in self._warnings:
            if message not in self._warned:
                self._warned.add(message)
                warnings.warn(message, ResumeWarning, stacklevel=1)

    def release(self) -> None:
        """Frees the staging buffers, and cancels the wait at exit.

        After a failure, a save may be waiting for a rank that will never join it.
        """
        atexit.unregister(self._wait_at_exit)
        self._stager.release()

    def _wait_at_exit(self) -> None:
        try:
            self.wait()
        except CheckpointError as error:
            logger.error("%s. Call Checkpointer.wait() before the program ends", error)
