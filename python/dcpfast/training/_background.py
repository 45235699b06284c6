"""One save at a time, written by a thread while training goes on."""

import atexit
import threading
from pathlib import Path

from .._staging import Stager
from ..errors import CheckpointError
from ..stats import logger
from . import _catalog, _writing
from ._ranks import Ranks
from ._retention import Retention, only_logged
from ._snapshot import Run, Snapshot


class Background:
    """Attributes:

    committed: The last step that is known to need no saving.
    """

    def __init__(self, root: Path, control: Ranks, retention: Retention) -> None:
        self._root, self._control, self._retention = root, control, retention
        self._writers = Ranks.on_a_new_group()
        self._stager = Stager()
        self._thread: threading.Thread | None = None
        self._step = 0
        self._error: Exception | None = None
        self.committed = 0

    def start(self, run: Run, step: int) -> None:
        self.wait()
        snapshot = self._control.each(lambda: Snapshot.of(run, step).staged(self._stager))
        self._step = step
        # A daemon, so that it can be abandoned.
        thread = threading.Thread(target=self._write, args=[snapshot], name="dcpfast-save")
        thread.daemon = True
        thread.start()
        self._thread = thread
        atexit.register(self._wait_at_exit)

    def _write(self, snapshot: Snapshot) -> None:
        path = _catalog.step_path(self._root, self._step)
        try:
            self._writers.first(lambda: _catalog.begin_save(path))
            _writing.together(path, snapshot, self._writers)
            self._writers.first(lambda: self._tidy(path))
        except Exception as error:
            self._error = error

    def _tidy(self, path: Path) -> None:
        with only_logged(path):
            _catalog.end_save(path)
        with only_logged(self._root):
            self._retention.apply(self._step)

    def poll(self) -> None:
        """The ranks vote, so that all hear of a failure at the same step."""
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
            return
        message = f"the background save of step {self._step} failed: {error}"
        if isinstance(error, CheckpointError):
            raise type(error)(message, error.path, error.key) from error.__cause__
        raise CheckpointError(message) from error

    def release(self) -> None:
        """After a failure, a save may be waiting for a rank that will never come."""
        atexit.unregister(self._wait_at_exit)
        self._stager.release()

    def _wait_at_exit(self) -> None:
        try:
            self.wait()
        except CheckpointError as error:
            logger.error("%s. Call Checkpointer.wait() before the program ends", error)
