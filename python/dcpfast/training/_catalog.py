"""The checkpoints under a Checkpointer's root: their names, which to resume, which to delete."""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from .. import _names
from ..errors import CheckpointError, IncompleteCheckpoint
from ..reader import FastReader
from ..stats import logger
from . import _keys

_METADATA = ".metadata"
_UNFINISHED = ".dcpfast-unfinished"
"""Tells a save or a deletion that was cut short from a checkpoint that has lost its metadata."""
_DIRECTORY = re.compile(r"step-(\d{6,})|rescue-(\d{6,})-([0-9a-f]{8})")
_OWN_FILE = re.compile(
    r"__\d+_\d+\.[0-9a-f]{16}\.distcp|\.metadata\.[0-9a-f]{16}\.tmp|__\d+\.(metadata|refused)"
)


class Entry(NamedTuple):
    step: int
    path: Path
    rescue: str | None
    """What all parts of one rescue share, even if they are of different steps."""


def step_path(root: Path, step: int) -> Path:
    return root / f"step-{step:06}"


def rescue_path(root: Path, step: int, rescue: str) -> Path:
    return root / f"rescue-{step:06}-{rescue}"


def entries(root: Path) -> list[Entry]:
    """Newest first; of one step, the ordinary checkpoint first."""
    found = []
    with contextlib.suppress(FileNotFoundError):
        for name in sorted(os.listdir(root)):
            if (match := _DIRECTORY.fullmatch(name)) and (root / name).is_dir():
                found.append(Entry(int(match[1] or match[2]), root / name, match[3]))
    return sorted(found, key=lambda entry: (-entry.step, entry.rescue is not None))


def begin(path: Path) -> None:
    path.mkdir(parents=True, exist_ok=True)
    (path / _UNFINISHED).touch()


def end(path: Path) -> None:
    (path / _UNFINISHED).unlink(missing_ok=True)


def record_refusal(path: Path, rank: int, reason: str) -> None:
    path.mkdir(parents=True, exist_ok=True)
    (path / f"__{rank}.refused").write_text(reason)


def parts(path: Path) -> int:
    """How many ranks have committed their part of a rescue."""
    return len(list(path.glob("__*.metadata")))


def why_unfinished(entry: Entry, others: list[Entry]) -> str | None:
    """Why it never became a checkpoint. None if it did, even if it has been damaged since."""
    if entry.rescue is None:
        names = os.listdir(entry.path)
        is_unfinished = _METADATA not in names and (_UNFINISHED in names or not names)
        return "its save never finished" if is_unfinished else None
    try:
        FastReader(entry.path).read_metadata()
    except IncompleteCheckpoint:
        siblings = [other for other in others if other.rescue == entry.rescue]
        refusals = (file for other in siblings for file in sorted(other.path.glob("__*.refused")))
        reasons = [f"on rank {file.stem[2:]}, {file.read_text()}" for file in refusals][:1]
        if len(siblings) > 1:
            steps = _names.listed(sorted(other.step for other in siblings))
            reasons.append(f"the ranks were at different steps ({steps})")
        return "; ".join(reasons) or "not every rank wrote its part"
    except CheckpointError:
        pass
    return None


def has_checkpoints(root: Path) -> bool:
    found = entries(root)
    return any(why_unfinished(entry, found) is None for entry in found)


class Retention:
    """Used by one rank, after each commit."""

    def __init__(self, root: Path, keep: int | None, keep_every: int | None) -> None:
        self._root, self._keep_every = root, keep_every
        self._keep = keep or (1 if keep_every else None)
        self._own: set[Path] = set()
        self.damaged: set[Path] = set()
        """These are not counted among those kept."""

    def apply(self, step: int) -> None:
        if self._keep is None:
            return
        committed = step_path(self._root, step)
        self._own.add(committed)
        self.damaged.discard(committed)
        kept: list[int] = []
        for entry in entries(self._root):
            if entry.step > step:
                continue
            try:
                if len(kept) < self._keep:
                    if entry.path not in self.damaged and self._is_own_checkpoint(entry):
                        kept.append(entry.step)
                elif entry.step < kept[-1] and self._may_go(entry):
                    self._own.discard(entry.path)
                    _delete(entry.path)
            except OSError as error:
                logger.warning("%s could not be deleted: %s", entry.path, error)

    def _may_go(self, entry: Entry) -> bool:
        if entry.path.is_symlink():
            return False
        if entry.rescue is not None:
            return True
        if not (entry.path / _METADATA).exists():
            return (entry.path / _UNFINISHED).exists()
        is_milestone = self._keep_every is not None and entry.step % self._keep_every == 0
        return not is_milestone and self._is_own_checkpoint(entry)

    def _is_own_checkpoint(self, entry: Entry) -> bool:
        if entry.rescue is not None or not (entry.path / _METADATA).exists():
            return False
        if entry.path not in self._own:
            with contextlib.suppress(CheckpointError):
                if _keys.STEP in FastReader(entry.path).read_metadata().state_dict_metadata:
                    self._own.add(entry.path)
        return entry.path in self._own


def _delete(path: Path) -> None:
    """The metadata goes first, so that what is left never passes for a checkpoint."""
    begin(path)
    (path / _METADATA).unlink(missing_ok=True)
    for name in sorted(os.listdir(path), key=lambda name: not name.endswith(_METADATA)):
        if _OWN_FILE.fullmatch(name):
            (path / name).unlink(missing_ok=True)
    # Beside someone else's files, the mark stays to say that no checkpoint was lost.
    if os.listdir(path) == [_UNFINISHED]:
        end(path)
        path.rmdir()
