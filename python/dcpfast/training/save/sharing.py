"""Sorts a rank's tensors into groups that may stay unchanged, each for a file that can be shared.

The sorting decides only how many bytes are written. A file is shared only if the core finds in it
the group's very bytes.
"""

import collections
import math
import zlib
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from dcpfast import _native
from dcpfast._io.save import Save
from dcpfast._io.writing import Audit, Fetch, Write, most_bytes_of
from dcpfast.training.save.plan import Plan
from dcpfast.training.state import schema
from dcpfast.training.state.contents import Item, Role

# A group is worth a file from this size on, and this part of what is expected to change.
_LEAST_BYTES, _LEAST_PART = 64 << 10, 1 / 32
_MOST_GROUPS = 6
# One tensor that changes costs its whole file, and S3 copies no more than 5 GiB in one request.
_FILE_BYTES = 1 << 30
# For so many saves, a tensor that has changed is expected to change again.
_SAVES_TO_SETTLE = 3
_OTHER_WEIGHTS, _SETTLED = ("other weights",), ("settled",)


class Offer(NamedTuple):
    """What the earlier checkpoints have for one rank."""

    folder: str | None = None
    """The name of the one to share with."""
    offered: list[str] = []  # noqa: RUF012
    barred: list[str] = []  # noqa: RUF012


class History:
    """What a run's saves have shown of each key that this rank writes."""

    def __init__(self) -> None:
        self._plan: Plan | None = None
        self._kinds: Mapping[str, Hashable] = {}
        self._expected: dict[str, Hashable] = {}
        self._checksums: dict[str, int] = {}
        self._waits: dict[str, int] = {}
        """For a key that has changed, how many more saves must find it unchanged."""
        self._still: set[str] = set()
        """The keys that have been the same in two saves or more, and have never changed."""

    def groups_of(self, plan: Plan, writes: list[Write]) -> dict[int, list[Write]]:
        """A group's number is the same in each save that has these keys and boxes together."""
        if plan is not self._plan:
            self._adopt(plan, writes)
        names = dict.fromkeys(self._still, _SETTLED) | self._expected
        names |= {key: None if wait else _SETTLED for key, wait in self._waits.items()}
        members = collections.defaultdict(list)
        for write in writes if any(names.values()) else ():
            members[names.get(write.key)].append(write)
        least = max(_LEAST_BYTES, _LEAST_PART * most_bytes_of(members.pop(None, [])))
        groups: dict[int, list[Write]] = {}
        for part in (part for own in members.values() for part in _files_of(own, least)):
            boxes = [(write.key, write.box and tuple(write.box.offsets)) for write in part]
            # The core takes 28 bits of it, so two groups of a save must differ in those.
            groups.setdefault(zlib.crc32(repr(boxes).encode(errors="backslashreplace")) >> 4, part)
        return groups

    def _adopt(self, plan: Plan, writes: list[Write]) -> None:
        """What is known of a key is dropped if its kind is another now, as when it is unfrozen."""
        items, kinds, sizes = plan.inventory.item_of_part, {}, collections.Counter[Hashable]()
        for row, write in zip(plan.rows, writes, strict=True):
            if row.box is not None and row.part is not None:
                kinds[row.key] = kind = _kind_of(items[row.part])
                sizes[kind] += most_bytes_of([write])
        least = max(_LEAST_BYTES, _LEAST_PART * sizes.pop(None, 0))
        large = {kind for kind, size in sizes.most_common(_MOST_GROUPS) if size >= least}
        self._expected = {
            key: kind if kind in large else _OTHER_WEIGHTS
            for key, kind in kinds.items()
            if kind in large or (kind and kind[0] == schema.MODEL)
        }
        same = {key for key, _ in kinds.items() & self._kinds.items()}
        self._checksums = {key: self._checksums[key] for key in same & self._checksums.keys()}
        self._waits = {key: self._waits[key] for key in same & self._waits.keys()}
        self._plan, self._kinds, self._still = plan, kinds, self._still & same

    def note(self, reports: list[bytes]) -> None:
        """Takes the checksums of the save that was last grouped."""
        now, *others = map(_native.checksums_by_key, reports)
        for more in others:
            now |= more | {key: now[key] + more[key] for key in now.keys() & more.keys()}
        unchanged = {key for key, _ in now.items() & self._checksums.items()}
        self._waits = {
            key: max(wait - 1, 0) for key, wait in self._waits.items() if key in unchanged
        }
        self._waits |= dict.fromkeys(self._checksums.keys() - unchanged, _SAVES_TO_SETTLE)
        self._still = unchanged - self._waits.keys()
        self._checksums = {key: now.get(key, 0) for key in self._kinds}


class Shares:
    """One rank's writes, as its ordinary files and the files that it may share."""

    def __init__(self, writes: list[Write], plan: Plan, history: History | None = None) -> None:
        self.writes, self._history = writes, history
        self.groups = history.groups_of(plan, writes) if history else {}
        self.offer = Offer()
        self.earlier: _native.Location | None = None

    def write(
        self, save: Save, rank: int, token: str, fetch: Fetch, audit: Audit | None
    ) -> list[bytes]:
        """Returns a report for each set of files."""
        grouped = {id(write) for members in self.groups.values() for write in members}
        others = [write for write in self.writes if id(write) not in grouped]
        reports = [save.write(rank, token, others, fetch, audit)]
        for number, members in self.groups.items():
            file = _native.GroupFile(number, self.offer.offered, self.offer.barred)
            reports.append(save.write_group(rank, token, members, file, self.earlier))
        if self._history is not None:
            self._history.note(reports)
        return reports


def _kind_of(item: Item) -> tuple[str | int, ...] | None:
    """Returns None for what training is sure to change, and else what is likely to change with it.

    A frozen teacher may change while the frozen backbone beside it does not, so each top-level
    module is a kind of its own.
    """
    if item.role is Role.ENTRY:
        return "state", *item.path
    if item.role is Role.VARYING and item.path[0] == schema.MODEL:
        return ("buffers",)
    if not item.is_idle or item.role is Role.OPTIMIZER:
        return (schema.OPTIM,) if item.is_idle else None
    module, dot, _ = str(item.path[1]).partition(".")
    return schema.MODEL, module if dot and not module.isdigit() else ""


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
