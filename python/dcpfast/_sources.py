"""From the items of a load plan to the rows of a checkpoint."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint.planner import ReadItem

from . import _native
from ._lazy import StorageTable
from ._loading import Source
from .errors import CheckpointError


class Load:
    """One load: finds the rows that a plan refers to, and checks that they are all there."""

    def __init__(self, path: Path, checkpoint: _native.Checkpoint, table: Any = None) -> None:
        self.path = path
        self.checkpoint = checkpoint
        self.started = time.perf_counter()
        self._table = table
        self._broken: set[str] | None = None
        self._checked: tuple[list[ReadItem], list[Source]] = [], []

    def check_keys(self, keys: Iterable[str | None]) -> None:
        # Our own were checked at their commit too, but only this check does not trust the writer.
        if self._broken is None:
            self._broken = set(self.checkpoint.broken_keys())
        if self._broken:
            for key in sorted(self._broken.intersection(keys)):
                self.checkpoint.check_key(key)

    def sources_of(self, items: list[ReadItem]) -> list[Source]:
        items = list(items)
        if items != self._checked[0]:
            self.check_keys(item.storage_index.fqn for item in items)
            sources = self._find(items)
            self.checkpoint.check_files([source.row for source in sources])
            self._checked = items, sources
        return self._checked[1]

    def _find(self, items: list[ReadItem]) -> list[Source]:
        table, indexes = self._table, (item.storage_index for item in items)
        if table is None or (
            isinstance(table, StorageTable) and table.checkpoint and table.is_untouched
        ):
            return [Source(*self.checkpoint.find(i.fqn, i.offset, i.index)) for i in indexes]
        # Someone may have edited the table, to rename keys for example, so go by what it says.
        places = self.checkpoint.table.locations()
        rows = {place[:3]: row for row, place in enumerate(places) if place}
        sources = []
        for index in indexes:
            info = table.get(index)
            row = None if info is None else rows.get((info.relative_path, info.offset, info.length))
            found = None if row is None else self.checkpoint.describe(row)
            if found is None:
                raise CheckpointError(
                    f"{self.path}: key {index.fqn!r}: the metadata given to the reader does not "
                    "describe this checkpoint. Read it again",
                    str(self.path),
                    index.fqn,
                )
            sources.append(Source(*found))
        self.check_keys(self.checkpoint.key_of(source.row) for source in sources)
        return sources
