"""What only the interpreter's private names tell of its threads."""

import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any


def is_shutting_down() -> bool:
    """True from before the interpreter joins its threads and runs its exit handlers."""
    return bool(vars(threading).get("_SHUTTING_DOWN"))


def join_threads() -> None:
    """Waits for the threads that are no daemons, as the interpreter does when it ends."""
    vars(threading)["_shutdown"]()


def is_handling_exit(thread: int, exit_id: int) -> bool:
    """Whether a thread is in an `except`, `finally` or `__exit__` for the SystemExit of this id."""
    handled: Any = sys._current_exceptions().get(thread)
    # Before Python 3.12 it is what `sys.exc_info` returns.
    handled = handled[1] if isinstance(handled, tuple) else handled
    while handled is not None and id(handled) != exit_id:
        handled = handled.__context__
    return isinstance(handled, SystemExit)


def calls_of(package: str, function: str) -> Iterator[FrameType]:
    """Yields this thread's frames of a function in a module or a package, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame and (frame := frame.f_back):
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name == function and f"{module}.".startswith(f"{package}."):
            yield frame
