"""The check by which torch's SIGCHLD handler raises when a DataLoader's worker has died.

torch installs that handler once, over any other, whenever the first loader starts. It looks the
check up at each signal, so replacing the check works whichever came first.
"""

from collections.abc import Callable
from typing import Any

from torch.utils.data._utils import signal_handling

_module: Any = signal_handling
_check = _module._error_if_any_worker_fails


def filter_failures(is_expected: Callable[[], bool] | None) -> None:
    """From now on, a failure is raised only if it is not expected. None restores torch's check."""

    def check() -> None:
        try:
            _check()
        except RuntimeError:
            if is_expected is None or not is_expected():
                raise

    _module._error_if_any_worker_fails = _check if is_expected is None else check


def forget_failures() -> None:
    """Each check reports the workers of one loader, and then stops watching them."""
    while True:
        try:
            _check()
        except RuntimeError:
            continue
        return
