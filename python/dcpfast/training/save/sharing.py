"""Sorts a rank's tensors into groups that may stay unchanged, each for a file that can be shared.

All that is decided here is a guess. A file is shared only if it holds the group's very bytes.
"""

import collections
import math
import zlib
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from dcpfast import _native
from dcpfast._io.writing import Write, most_bytes_of
from dcpfast.training.save.snapshot import Snapshot
from dcpfast.training.state import schema
from dcpfast.training.state.trees import Path

# A group is worth a file from this size on, and this part of what is expected to change.
_LEAST_BYTES, _LEAST_PART = 64 << 10, 1 / 32
_MOST_GROUPS = 6
# One tensor that changes costs its whole file, and S3 copies no more than 5 GiB in one request.
_FILE_BYTES = 1 << 30
# For so many saves, a tensor that has changed is expected to change again.
_SAVES_TO_SETTLE = 3
_OTHER_WEIGHTS, _SETTLED = ("other weights",), ("settled",)


class Group(NamedTuple):
    number: int
    """It is the same in each save that has these keys and boxes together."""
    writes: list[Write]


class Offer(NamedTuple):
    """What the earlier checkpoints have for one rank."""

    folder: str | None
    """The name of the one to share with."""
    offered: list[str]
    barred: list[str]


class _Seen(NamedTuple):
    checksum: int
    guess: Hashable
    has_changed: bool
    unchanged_saves: int


class History:
    """What a run's saves have shown of each key that this rank writes."""

    def __init__(self) -> None:
        self._seen: dict[str, _Seen] = {}
        self._guesses: dict[str, Hashable] = {}

    def sort(
        self, snapshot: Snapshot, paths: Mapping[str, Path], writes: list[Write]
    ) -> tuple[list[Write], list[Group]]:
        """Returns the writes that are in no group, and the groups."""
        tensors = [write for write in writes if write.box is not None]
        self._guesses = guesses = {it.key: _guess(snapshot, paths[it.key]) for it in tensors}
        by_guess = collections.defaultdict(list)
        for write in tensors:
            by_guess[guesses[write.key]].append(write)
        sizes = {guess: most_bytes_of(members) for guess, members in by_guess.items()}
        least = max(_LEAST_BYTES, _LEAST_PART * sizes.pop(None, 0))
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:_MOST_GROUPS]
        kept = {guess for guess in largest if sizes[guess] >= least}

        members = collections.defaultdict(list)
        for write in tensors:
            members[self._group_of(write.key, kept, snapshot, paths)].append(write)
        members.pop(None, None)
        # What is expected to change may have become less, so the bar is set again.
        moving = most_bytes_of(tensors) - sum(map(most_bytes_of, members.values()))
        least = max(_LEAST_BYTES, _LEAST_PART * moving)
        groups: dict[int, Group] = {}
        for part in (it for own in members.values() for it in _files_of(own, least)):
            boxes = [(it.key, it.box and tuple(it.box.offsets)) for it in part]
            # The core takes 28 bits of it, so two groups of a save must differ in those.
            number = zlib.crc32(repr(boxes).encode(errors="backslashreplace")) >> 4
            groups.setdefault(number, Group(number, part))
        grouped = {id(write) for group in groups.values() for write in group.writes}
        return [write for write in writes if id(write) not in grouped], [*groups.values()]

    def _group_of(
        self, key: str, kept: set[Hashable], snapshot: Snapshot, paths: Mapping[str, Path]
    ) -> Hashable:
        guess, seen = self._guesses[key], self._seen.get(key)
        if seen is not None and seen.guess != guess:
            seen = None
        if seen is not None and seen.has_changed:
            return _SETTLED if seen.unchanged_saves >= _SAVES_TO_SETTLE else None
        if guess in kept:
            return guess
        if guess is not None and paths[key][0] == schema.MODEL and paths[key][1] in snapshot.idle:
            return _OTHER_WEIGHTS
        return _SETTLED if seen is not None and seen.unchanged_saves else None

    def note(self, reports: list[bytes]) -> None:
        """Takes the checksums of the save that was last sorted."""
        checksums: collections.Counter[str] = collections.Counter()
        for report in reports:
            checksums.update(_native.checksums_by_key(report))
        before, self._seen = self._seen, {}
        for key, guess in self._guesses.items():
            now, last = checksums[key], before.get(key)
            if last is None or last.guess != guess:
                self._seen[key] = _Seen(now, guess, False, 0)
            elif last.checksum == now:
                self._seen[key] = _Seen(now, guess, last.has_changed, last.unchanged_saves + 1)
            else:
                self._seen[key] = _Seen(now, guess, True, 0)


def _guess(snapshot: Snapshot, path: Path) -> Hashable:
    """Returns None for what training is sure to change, and else what is likely to change with it.

    A frozen teacher may change while the frozen backbone beside it does not, so each top-level
    module is a guess of its own.
    """
    section = path[0]
    if section == schema.OPTIM:
        return section if path[1] == "state" and path[2] in snapshot.idle else None
    if section != schema.MODEL:
        return None if section == schema.OWN else ("state", section)
    if (name := str(path[1])) in snapshot.idle:
        module = name.partition(".")[0]
        return section, "" if module.isdigit() or module == name else module
    return None if name in snapshot.weights or name in snapshot.ties else "buffers"


def _files_of(writes: list[Write], least: float) -> Iterator[list[Write]]:
    if (total := most_bytes_of(writes)) < least:
        return
    part, size, limit = list[Write](), 0, total / math.ceil(total / _FILE_BYTES)
    for write in writes:
        if size >= limit:
            yield part
            part, size = [], 0
        part.append(write)
        size += most_bytes_of([write])
    yield part
