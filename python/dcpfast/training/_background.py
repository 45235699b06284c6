"""One save at a time, written by a thread while training goes on."""

import threading
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from .._staging import Stager
from ..errors import CheckpointError
from . import _catalog, _writing
from ._ranks import Ranks, typed_errors
from ._snapshot import Run, Snapshot


def own_ranks() -> Ranks:
    """All ranks, on a group of their own. Two threads on one group would deadlock."""
    group: Any = dist.new_group(backend="gloo") if Ranks().size > 1 else None
    return Ranks(group)


def any_rank(ranks: Ranks, flag: bool) -> bool:
    if ranks.size == 1:
        return flag
    vote = torch.tensor([flag], dtype=torch.uint8, device="cpu")
    with typed_errors():
        dist.all_reduce(vote, dist.ReduceOp.MAX, ranks.group)
    return bool(vote)


class Background:
    """Attributes:

    committed: The last step that is known to need no saving.
    """

    def __init__(self, root: Path, control: Ranks, retention: _catalog.Retention) -> None:
        self._root, self._control, self._retention = root, control, retention
        self._writers = own_ranks()
        self._stager = Stager()
        self._thread: threading.Thread | None = None
        self._step = 0
        self._error: Exception | None = None
        self.committed = 0

    def start(self, run: Run, step: int) -> None:
        self.wait()
        snapshot = self._control.each(lambda: Snapshot.of(run, step).staged(self._stager))
        self._step = step
        # A daemon, since after a crash it may wait for a rank that will never come.
        thread = threading.Thread(target=self._write, args=[snapshot], name="dcpfast-save")
        thread.daemon = True
        thread.start()
        self._thread = thread

    def _write(self, snapshot: Snapshot) -> None:
        path = _catalog.step_path(self._root, self._step)
        try:
            self._writers.first(lambda: _catalog.begin(path))
            _writing.together(path, snapshot, self._writers)
            self._writers.first(lambda: self._tidy(path))
        except Exception as error:
            self._error = error

    def _tidy(self, path: Path) -> None:
        _catalog.end(path)
        self._retention.apply(self._step)

    def poll(self) -> None:
        """The ranks vote, so that all hear of a failure at the same step."""
        if self._thread is not None and any_rank(self._control, not self._thread.is_alive()):
            self.wait()

    def wait(self, timeout: float | None = None) -> None:
        if self._thread is None:
            return
        self._thread.join(timeout)
        if self._thread.is_alive():
            return
        error, self._error, self._thread = self._error, None, None
        if error is None:
            self.committed = self._step
            return
        message = f"the background save of step {self._step} failed: {error}"
        if isinstance(error, CheckpointError):
            raise type(error)(message, error.path, error.key) from error.__cause__
        raise CheckpointError(message) from error

    def release(self) -> None:
        self._stager.release()
