"""Finishes a save when the program ends, and fails the process if the save has failed."""

import atexit
import contextlib
import multiprocessing.util
import os
import sys
from collections.abc import Callable

from dcpfast import _native
from dcpfast._compat import interpreter
from dcpfast.errors import CheckpointError
from dcpfast.stats import logger

# Above the priorities of multiprocessing's pools and queues, which `on_commit` may be using.
_EARLY = 20
_LAST = -sys.maxsize


class AtExit:
    """Calls `finish` when this process ends. A `CheckpointError` from it makes the status 1."""

    def __init__(self, finish: Callable[[], None]) -> None:
        self._finish, self._process = finish, os.getpid()
        atexit.register(self._run)
        # A rank that multiprocessing has forked runs these, and no exit handlers.
        self._finalizer = multiprocessing.util.Finalize(None, self._run, exitpriority=_EARLY)

    def cancel(self) -> None:
        atexit.unregister(self._run)
        self._finalizer.cancel()

    def _run(self) -> None:
        if os.getpid() != self._process:
            return
        try:
            self._finish()
        except CheckpointError as error:
            logger.error("%s. The process will exit with status 1", error)
            if _is_forked_by_multiprocessing():
                multiprocessing.util.Finalize(None, _fail_now, exitpriority=_LAST)
            elif not _native.fail_after_shutdown():
                _fail_now()


def _is_forked_by_multiprocessing() -> bool:
    """Such a process ends with `os._exit`, so its interpreter never shuts down."""
    is_child = multiprocessing.parent_process() is not None
    return is_child and multiprocessing.get_start_method(allow_none=True) != "spawn"


def _fail_now() -> None:
    """Takes the last steps that multiprocessing would have taken."""
    interpreter.join_threads()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    os._exit(1)
