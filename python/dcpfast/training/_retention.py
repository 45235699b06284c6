"""Which of a Checkpointer's older directories are deleted."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from ..errors import CheckpointError
from ..reader import FastReader
from ..stats import logger
from . import _catalog, _keys
from ._catalog import Entry


class Retention:
    """Attributes:

    damaged: Checkpoints that failed to load, and so do not count among those kept.
    """

    def __init__(self, root: Path, keep: int | None, keep_every: int | None) -> None:
        self._root, self._keep_every = root, keep_every
        self._keep = keep or (1 if keep_every else None)
        self.damaged: set[Path] = set()

    def apply(self, step: int) -> None:
        """On one rank, once `step` is durable. What is in doubt stays."""
        self.damaged.discard(_catalog.step_path(self._root, step))
        if self._keep is None:
            return
        kept: list[int] = []
        for entry in _catalog.entries(self._root):
            if entry.step > step:
                continue
            with only_logged(entry.path):
                if len(kept) < self._keep:
                    if entry.path not in self.damaged and _is_own_checkpoint(entry):
                        kept.append(entry.step)
                elif entry.step < kept[-1] and self._may_go(entry):
                    _catalog.delete(entry.path)

    def _may_go(self, entry: Entry) -> bool:
        if entry.path.is_symlink():
            return False
        if entry.rescue is not None or _catalog.is_cut_short(entry.path):
            return True
        is_milestone = self._keep_every is not None and entry.step % self._keep_every == 0
        return not is_milestone and _is_own_checkpoint(entry)


@contextlib.contextmanager
def only_logged(path: Path) -> Iterator[None]:
    """A failure to tidy up costs space, and is no reason to stop training."""
    try:
        yield
    except OSError as error:
        logger.warning("%s could not be tidied up, until the next save: %s", path, error)


def _is_own_checkpoint(entry: Entry) -> bool:
    if entry.rescue is not None:
        return False
    try:
        return _keys.STEP in FastReader(entry.path).read_metadata().state_dict_metadata
    except CheckpointError:
        return False
