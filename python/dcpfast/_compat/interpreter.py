"""What only the interpreter's private names tell of another thread."""

import sys
import threading
from typing import Any


def is_shutting_down() -> bool:
    """True from before the interpreter joins its threads and runs its exit handlers."""
    return bool(vars(threading).get("_SHUTTING_DOWN"))


def is_handling(thread: int, error: BaseException) -> bool:
    """Whether a thread is in an `except`, a `finally` or an `__exit__` because of `error`."""
    handled: Any = sys._current_exceptions().get(thread)
    # Before Python 3.12 it is what `sys.exc_info` returns.
    handled = handled[1] if isinstance(handled, tuple) else handled
    while handled is not None and handled is not error:
        handled = handled.__context__
    return handled is error
