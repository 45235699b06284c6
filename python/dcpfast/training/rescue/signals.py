"""Hears the stop signals, and keeps the deadline that they start.

A Python handler alone would not run while the main thread is stuck, so the interpreter's wakeup
descriptor leads to a native thread.
"""

import contextlib
import os
import signal
import threading
import time
from datetime import timedelta
from typing import Any

from dcpfast import _native
from dcpfast._compat import interpreter, loader_workers

EXIT_STATUS = 128 + signal.SIGTERM
# Slurm and systemd signal a job's processes one by one, so a worker can die before we hear.
_SIGNAL_SKEW = 0.5
_UNWINDING_POLL = 0.05
_UNWINDING_GAP = 10
"""For how many polls an exception may be between two handlers, before it counts as caught."""

_listening: list["Listener"] = []
_forking = threading.local()


class Listener:
    """Listens for the signals, if it is made on the main thread. No other can install a handler.

    Attributes:
        patience: The seconds that a stop may go without progress.
        ignores_workers: Whether the death of a loader's worker is kept from the main thread even
            though no signal has come.
    """

    def __init__(self, signals: list[int], patience: float) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        self._signals = signals if is_main else []
        self.deadline = _native.Deadline(
            timedelta(seconds=patience), signals=self._signals, status=EXIT_STATUS
        )
        self.patience, self.ignores_workers = patience, False
        self._handled: int | None = None
        self._handlers: dict[int, Any] = {}
        self._wakeup = -1
        if is_main:
            self._wakeup = signal.set_wakeup_fd(self.deadline.wakeup_fd, warn_on_full_buffer=False)
            _listening.append(self)
            loader_workers.filter_failures(_is_worker_failure_expected)
            for number in signals:
                self._handlers[number] = signal.signal(number, self._handle)

    def _handle(self, number: int, _: Any) -> None:
        self._handled = number
        self.deadline.start()

    @property
    def has_heard(self) -> bool:
        return self._handled is not None or self.deadline.has_heard

    def forward_signals(self) -> None:
        """Passes them to the wakeup descriptor that we replaced, which an event loop may use."""
        if (numbers := self.deadline.take_signals()) and self._wakeup >= 0:
            with contextlib.suppress(OSError):
                os.write(self._wakeup, numbers)

    def restore(self) -> None:
        """Puts back what it replaced."""
        if self not in _listening:
            return
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        signal.set_wakeup_fd(self._wakeup)
        _listening.remove(self)
        if not _listening:
            loader_workers.filter_failures(None)

    def close(self, stop: SystemExit | None) -> None:
        """`stop` is what leaves the block. Without one, a late signal is sent again."""
        if stop is not None:
            loader_workers.forget_failures()
        self.restore()
        self.forward_signals()
        if stop is not None:
            # A daemon thread that held the exception would free the program's tensors with it,
            # which aborts the process if the interpreter is ending.
            arguments = self.deadline, threading.get_ident(), id(stop)
            threading.Thread(
                target=_watch_exit, args=arguments, name="dcpfast-exit", daemon=True
            ).start()
            return
        self.deadline.close()
        if self._handled is not None:
            signal.raise_signal(self._handled)


def _is_worker_failure_expected() -> bool:
    """torch raises for a dead worker at any line of the main thread, even within an update.

    After a stop signal that is held back. The loader itself raises when it next lacks a batch.
    """
    give_up = time.monotonic() + _SIGNAL_SKEW
    while not any(listener.has_heard or listener.ignores_workers for listener in _listening):
        if time.monotonic() > give_up:
            return False
        time.sleep(0.01)
    return True


def _watch_exit(deadline: _native.Deadline, thread: int, stop_id: int) -> None:
    """Keeps the deadline while the program unwinds and shuts down, unless it catches the exit."""
    gap = 0
    while not interpreter.is_shutting_down():
        gap = 0 if interpreter.is_handling_exit(thread, stop_id) else gap + 1
        if gap > _UNWINDING_GAP:
            deadline.close()
            return
        if gap:
            deadline.extend()
        time.sleep(_UNWINDING_POLL)


# A forked worker inherits our handler and descriptor, so it would ignore its own signal and report
# it as ours. The signals are blocked across the fork, until the child has restored the handlers.
def _before_fork() -> None:
    numbers = [number for listener in _listening for number in listener._signals]
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    for listener in reversed(_listening.copy()):
        listener.restore()
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
