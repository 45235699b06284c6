"""Detects SIGTERM from any thread, through the signal wakeup pipe.

A Python handler alone would not run while the main thread is stuck.
"""

import contextlib
import os
import select
import signal
import threading
from typing import Any

EXIT_STATUS = 128 + signal.SIGTERM

_listening: list["Listener"] = []
_forking = threading.local()


class Listener:
    """Listens for SIGTERM, if it is made on the main thread. No other can install a handler."""

    def __init__(self) -> None:
        self.heard = False
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        self._previous: tuple[Any, int] | None = None
        if threading.current_thread() is threading.main_thread():
            wakeup = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
            self._previous = signal.signal(signal.SIGTERM, self._handle), wakeup
            _listening.append(self)

    def _handle(self, *_: Any) -> None:
        self.heard = True

    def wait(self, seconds: float) -> None:
        """Sleeps until `seconds` have passed, a signal arrives, or `wake` is called."""
        poll = select.poll()
        poll.register(self._reader, select.POLLIN)
        if not poll.poll(seconds * 1000):
            return
        numbers = os.read(self._reader, 4096).replace(b"\0", b"")
        self.heard |= signal.SIGTERM in numbers
        # Forward the signals to the wakeup descriptor that we replaced, which an event loop may
        # use.
        if numbers and self._previous is not None and self._previous[1] >= 0:
            with contextlib.suppress(OSError):
                os.write(self._previous[1], numbers)

    def wake(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._writer, b"\0")

    def restore(self) -> None:
        if self in _listening and self._previous is not None:
            _listening.remove(self)
            handler, wakeup = self._previous
            signal.signal(signal.SIGTERM, signal.SIG_DFL if handler is None else handler)
            signal.set_wakeup_fd(wakeup)

    def __del__(self) -> None:
        os.close(self._reader)
        os.close(self._writer)


# A forked worker inherits our handler and pipe, so it would ignore its own SIGTERM and report it as
# ours. The signal is blocked across the fork, until the child has restored the original handler.
def _before_fork() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM] * bool(_listening))


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    for listener in reversed(_listening.copy()):
        listener.restore()
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
