"""Keeps the garbage collector out of short stretches of code that only build objects."""

import contextlib
import gc
import os
import threading
from collections.abc import Iterator

_is_paused = False


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses the garbage collector, if it is called on the main thread.

    Thousands of new objects trigger a full collection, which takes longer than making them once
    torch is imported. The collector belongs to the whole process, so other threads leave it alone.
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
