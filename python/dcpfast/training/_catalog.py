"""The directories under a Checkpointer's root: their names, and which are checkpoints.

One that has no metadata was either cut short, and is passed over, or has been damaged, which must
never lead to a fresh start. So it holds a marker for as long as it has files and no metadata.
`docs/checkpointer.md` lists what a crash at each step leaves.
"""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from .. import _names
from .._directories import sync_directory
from ..errors import CheckpointError, IncompleteCheckpoint
from ..reader import FastReader

_METADATA = ".metadata"
_MARKER = ".dcpfast-unfinished"
_DIRECTORY = re.compile(r"step-(\d{6,})|rescue-(\d{6,})-([0-9a-f]{8})")
_PART = re.compile(r"__\d+\.metadata")
_REFUSAL = re.compile(r"__(\d+)\.refused")
_WRITERS_FILE = re.compile(r"__\d+_\d+\.[0-9a-f]{16}\.distcp|\.metadata\.[0-9a-f]{16}\.tmp")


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
    """Newest first; of one step, the ordinary checkpoint first.

    It goes by names alone, so that one that cannot be reached is an error later, and not absent.
    """
    try:
        matches = filter(None, map(_DIRECTORY.fullmatch, sorted(os.listdir(root))))
    except FileNotFoundError:
        if root.is_symlink():
            raise
        return []
    found = [Entry(int(match[1] or match[2]), root / match[0], match[3]) for match in matches]
    return sorted(found, key=lambda entry: (-entry.step, entry.rescue is not None))


def has_checkpoints(root: Path) -> bool:
    found = entries(root)
    return any(why_unfinished(entry, found) is None for entry in found)


def why_unfinished(entry: Entry, others: list[Entry]) -> str | None:
    """Why it never became a checkpoint. None if it did, even if it has been damaged since."""
    if entry.rescue is None:
        return "its save never finished" if is_cut_short(entry.path) else None
    try:
        FastReader(entry.path).read_metadata()
    except IncompleteCheckpoint:
        siblings = [other for other in others if other.rescue == entry.rescue]
        reasons = [reason for other in siblings if (reason := _first_refusal(other.path))][:1]
        if len(siblings) > 1:
            steps = _names.listed(sorted(other.step for other in siblings))
            reasons.append(f"the ranks were at different steps ({steps})")
        return "; ".join(reasons) or "not every rank wrote its part"
    except CheckpointError:
        pass
    return None


def is_cut_short(path: Path) -> bool:
    """Whether the save or the deletion of an ordinary checkpoint stopped half way."""
    names = os.listdir(path)
    return _METADATA not in names and (_MARKER in names or not names)


def parts(path: Path) -> int:
    """How many ranks have committed their part of a rescue."""
    return len(_matching(path, _PART))


def record_refusal(path: Path, rank: int, reason: str) -> None:
    path.mkdir(parents=True, exist_ok=True)
    (path / f"__{rank}.refused").write_bytes(reason.encode(errors="replace"))


def _first_refusal(path: Path) -> str | None:
    for name in _matching(path, _REFUSAL):
        if reason := (path / name).read_bytes().decode(errors="replace"):
            return f"on rank {name.strip('_').partition('.')[0]}, {reason}"
    return None


def begin_save(path: Path) -> None:
    path.mkdir(parents=True, exist_ok=True)
    (path / _MARKER).touch()
    sync_directory(path)


def end_save(path: Path) -> None:
    _unlink(path, [_MARKER])


def delete(path: Path) -> None:
    """Remove our files, so that at no time what is left passes for a checkpoint."""
    # A rename needs no free space, and leaves no moment with neither name.
    with contextlib.suppress(FileNotFoundError):
        os.rename(path / _METADATA, path / _MARKER)
    _unlink(path, _matching(path, _PART))
    sync_directory(path)
    _unlink(path, _matching(path, _WRITERS_FILE, _REFUSAL))
    # Beside someone else's files, the marker stays to say that no checkpoint was lost.
    if set(os.listdir(path)) <= {_MARKER}:
        sync_directory(path)
        _unlink(path, [_MARKER])
        path.rmdir()


def _matching(path: Path, *patterns: re.Pattern[str]) -> list[str]:
    return sorted(name for name in os.listdir(path) if any(p.fullmatch(name) for p in patterns))


def _unlink(path: Path, names: Iterable[str]) -> None:
    for name in names:
        (path / name).unlink(missing_ok=True)
