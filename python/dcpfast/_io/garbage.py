"""Keeps the garbage collector out of short stretches of code that only build objects."""

import contextlib
import gc
import os
import threading
from collections.abc import Iterator

_is_paused = False


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Thousands of new objects set off a full collection, which in a process with torch in it
    takes longer than making them.

    The collector belongs to the whole process, so only the main thread pauses it.
    """
    global _is_paused
    if not gc.isenabled() or threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        _is_paused = True
        gc.disable()
        yield
    finally:
        _resume()


def _resume() -> None:
    global _is_paused
    if _is_paused:
        gc.enable()
        _is_paused = False


# A child that another thread forks has no main thread to end the pause.
os.register_at_fork(after_in_child=_resume)
