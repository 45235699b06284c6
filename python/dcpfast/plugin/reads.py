"""Turns a load plan's items into reads, and runs them through the planner's hooks."""

import collections
import dataclasses
import io
import itertools
import math
import operator
import pickle
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, ReadItem

from dcpfast import _names, _native
from dcpfast._io.garbage import collector_paused
from dcpfast._io.load import Load
from dcpfast._io.native import from_columns
from dcpfast._io.reads import Hooks, Read
from dcpfast._pickles import unpickled
from dcpfast._tensors.kinds import is_wrapper
from dcpfast._tensors.shards import sole_shard
from dcpfast.errors import CheckpointError, ResumeWarning
from dcpfast.plugin.lazy import StorageTable
from dcpfast.plugin.planners import (
    asked_for_as_tensors,
    hand_back_value,
    inherits,
    lent_tensors,
    resolved_early,
)
from dcpfast.plugin.read_items import ItemColumns, columns_of

_FINGERPRINT = "dcpfast save "
_RANKS = _native.SCHEMA["RANKS"]


def with_fingerprint(plan: LoadPlan, fingerprint: str) -> LoadPlan:
    """Returns a copy of the plan that records which save it was made for.

    The fingerprint goes in `storage_data`, which planners keep when they copy a plan. If a subclass
    already uses that field, the fingerprint goes in an extra attribute instead.
    """
    if plan.storage_data is None or _is_fingerprint(plan.storage_data):
        return dataclasses.replace(plan, storage_data=_FINGERPRINT + fingerprint)
    plan = dataclasses.replace(plan)
    vars(plan)["dcpfast_save"] = _FINGERPRINT + fingerprint
    return plan


def fingerprint_of(plan: LoadPlan) -> str | None:
    noted = vars(plan).get("dcpfast_save", plan.storage_data)
    return noted.removeprefix(_FINGERPRINT) if _is_fingerprint(noted) else None


def _is_fingerprint(storage_data: object) -> bool:
    return isinstance(storage_data, str) and storage_data.startswith(_FINGERPRINT)


class PlanReader:
    """Finds the stored rows that a plan's items refer to, and reads them."""

    def __init__(self, load: Load, storage_data: Any = None) -> None:
        self.load, self._storage_data = load, storage_data
        self._checked: tuple[object, list[_native.Row]] = None, []

    def use(self, storage_data: Any) -> None:
        """Goes by the table that the reader has now, which a subclass may have replaced."""
        is_unset = type(storage_data) is dict and not storage_data
        if storage_data is not self._storage_data and not is_unset:
            self._storage_data, self._checked = storage_data, (None, [])

    def rows_of(self, items: ItemColumns) -> list[_native.Row]:
        """Returns each item's stored row. Raises if a row or its file is missing."""
        indexes = items.stored_keys, items.stored_offsets, items.stored_hints
        if indexes != self._checked[0]:
            self.load.check_keys(items.stored_keys)
            rows = self._find(*indexes)
            self.load.checkpoint.check_files([row.number for row in rows])
            self._checked = indexes, rows
        return self._checked[1]

    def value_of(self, key: str) -> Any:
        """Reads one value before there is a plan. None if the key is a tensor's, or is absent."""
        try:
            (row,) = self._find([key], [None], [None])
        except CheckpointError:
            return None
        if row.dtype is not None:
            return None
        records: list[bytes] = []
        self.load.read([], [Read(key, row)], lambda _, record: records.append(record))
        try:
            return unpickled(records[0], True, self.load.path, key, on_cpu=True)
        except pickle.UnpicklingError:
            # The planner may still load it, in its own way.
            return None

    def read(self, planned: list[ReadItem], planner: LoadPlanner) -> None:
        """The `source` of each read is the position of its item."""
        items, item_at = columns_of(planned)

        def take_value(read: Read, record: bytes) -> None:
            if read.key in tensor_keys:
                record = self._made_harmless(read.key, record)
            try:
                planner.load_bytes(item_at(read.source), io.BytesIO(record))
            except Exception as error:
                # No checksum covers a stock record's zip headers, or a record that is no zip.
                is_zip = record.startswith(b"PK") and "PytorchStreamReader" not in str(error)
                if is_zip or self.load.checkpoint.is_ours:
                    raise
                problem = f"its record cannot be decoded ({error!r})"
                raise self.load.checkpoint.damage(read.row.number, problem) from None
            hand_back_value(planner, read.key)

        # Check the state's keys too: a shard that no stored chunk overlaps has no item in the plan.
        self.load.check_keys(getattr(planner, "state_dict", None) or ())
        tensors, values = _reads_of(items, self.rows_of(items), planner, item_at)
        tensor_keys = asked_for_as_tensors(planner, [item_at(read.source) for read in values])

        def resolve(read: Read) -> torch.Tensor:
            return planner.resolve_tensor(item_at(read.source))

        def commit(read: Read, target: torch.Tensor) -> None:
            if read.target is None:
                planner.commit_tensor(item_at(read.source), target)

        keys = enumerate(read.key for read in tensors)
        early = resolved_early(planner, keys, lambda n: resolve(tensors[n]))
        for n, own in early.items():
            tensors[n] = tensors[n]._replace(target=own)
        commits = len(early) < len(tensors) and not inherits(
            planner, DefaultLoadPlanner, "commit_tensor"
        )
        self.load.read(tensors, values, take_value, Hooks(resolve, commit if commits else None))
        for n, own in early.items():
            planner.commit_tensor(item_at(tensors[n].source), own)
        self._warn_of_other_ranks(items)

    def _made_harmless(self, key: str, record: bytes) -> bytes:
        """A planner would run the pickle. So it gets a new one, of what loads with no code run."""
        try:
            value = unpickled(record, True, self.load.path, key)
        except pickle.UnpicklingError as error:
            raise CheckpointError(
                f"{self.load.path}: key {key!r} is a tensor here, but was saved as an object that "
                "could run code when it is loaded. If you trust the checkpoint, put None in the "
                "tensor's place",
                str(self.load.path),
                key,
            ) from error.__cause__
        torch.save(value, rewritten := io.BytesIO())
        return rewritten.getvalue()

    def _warn_of_other_ranks(self, items: ItemColumns) -> None:
        """Names what differed between the ranks that saved, and has not gone back as it was."""
        checkpoint = self.load.checkpoint
        own, foreign = checkpoint.own_copies(), checkpoint.foreign_copies()
        if not own and not foreign:
            return
        by_key = collections.defaultdict[Any, list[Any]](list)
        boxes = zip(items.stored_offsets, items.starts, items.sizes, strict=True)
        for box, row in zip(boxes, self.rows_of(items), strict=True):
            by_key[checkpoint.key_of(row.number)].append(box)
        blended = {key for key in own.keys() & by_key if not _make_up(by_key[key], *own[key])}
        for keys, outcome in (
            (foreign & by_key.keys(), "this rank takes another's, having no copy that fits"),
            (blended, "it is sharded now in another way, so ranks' values may be mixed"),
        ):
            if keys:
                problem = f"{_names.listed(sorted(keys), 3)} differed between the ranks that saved"
                warnings.warn(f"{self.load.path}: {problem}, and {outcome}", ResumeWarning, 1)

    @collector_paused()
    def _find(self, *indexes: Sequence[Any]) -> list[_native.Row]:
        """Takes a column for each field of a `MetadataIndex`."""
        checkpoint, table = self.load.checkpoint, self._storage_data
        if table is None or (
            isinstance(table, StorageTable) and table.checkpoint and table.is_untouched
        ):
            return [*map(checkpoint.find, *indexes)]
        # Someone may have edited the table, to rename keys for example, so go by what it says.
        records = enumerate(checkpoint.table.records())
        numbers = {(at.file, at.offset, at.length): number for number, at in records if at}
        own = checkpoint.own_copies()
        rows = []
        for index in map(MetadataIndex, *indexes):
            info = table.get(index)
            number = info and numbers.get((info.relative_path, info.offset, info.length))
            is_a_copy = number is None or str(checkpoint.key_of(number)).startswith(_RANKS)
            if is_a_copy and info and index.fqn in own:
                # Stock torch, or another rank, has read this table, which lacks this rank's copy.
                number = checkpoint.find(index.fqn, index.offset, index.index).number
            if number is None or (row := checkpoint.row(number)) is None:
                raise CheckpointError(
                    f"{self.load.path}: key {index.fqn!r}: the metadata given to the reader does "
                    "not describe this checkpoint. Read it again",
                    str(self.load.path),
                    index.fqn,
                )
            rows.append(row)
        self.load.check_keys(checkpoint.key_of(row.number) for row in rows)
        return rows


def _make_up(read: list[Any], offsets: list[int], sizes: list[int]) -> bool:
    """Whether the items read all of one box of a stored tensor, and nothing else.

    Each is given by its chunk's offsets, its own in the chunk, and its sizes.
    """
    for chunk, skips, spans in read:
        sides = zip(chunk or (), skips, spans, offsets, sizes, strict=False)
        if not all(0 <= at + skip - start <= size - span for at, skip, span, start, size in sides):
            return False
    return not sizes or sum(math.prod(spans) for _, _, spans in read) >= math.prod(sizes)


@collector_paused()
def _reads_of(
    items: ItemColumns,
    rows: list[_native.Row],
    planner: LoadPlanner,
    item_at: Callable[[int], ReadItem],
) -> tuple[list[Read], list[Read]]:
    """Returns the reads of tensors, and those of values."""
    owners, places = [*map(lent_tensors(planner).get, items.keys)], [*items.places]
    targets = [*map(sole_shard, owners)]
    for n, (target, sizes) in enumerate(zip(targets, items.sizes, strict=True)):
        fits = target is not None and (target.shape == sizes or is_wrapper(target))
        if not fits and owners[n] is not None and not items.are_values[n]:
            targets[n], places[n] = planner.resolve_tensor(item_at(n)), (0,) * len(places[n])
    columns = items.keys, rows, items.starts, items.sizes, targets, itertools.count(), places
    reads = from_columns(Read, *columns)
    tensors = itertools.compress(reads, map(operator.not_, items.are_values))
    return [*tensors], [*itertools.compress(reads, items.are_values)]
