"""Turns a load plan's items into reads, and runs them through the planner's hooks."""

import collections
import dataclasses
import io
import math
import pickle
import warnings
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem

from dcpfast import _names, _native
from dcpfast._io.garbage import collector_paused
from dcpfast._io.load import Load
from dcpfast._io.reads import Hooks, Read
from dcpfast._pickles import unpickled
from dcpfast._tensors.arrays import Dims
from dcpfast._tensors.kinds import is_wrapper
from dcpfast._tensors.shards import sole_shard
from dcpfast.errors import CheckpointError, ResumeWarning
from dcpfast.plugin.lazy import StorageTable
from dcpfast.plugin.planners import asked_for_as_tensors, hand_back_value, inherits, lent_tensors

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
        self._checked: tuple[list[ReadItem], list[_native.Row]] = [], []

    def use(self, storage_data: Any) -> None:
        """Goes by the table that the reader has now, which a subclass may have replaced."""
        is_unset = type(storage_data) is dict and not storage_data
        if storage_data is not self._storage_data and not is_unset:
            self._storage_data, self._checked = storage_data, ([], [])

    def rows_of(self, items: list[ReadItem]) -> list[_native.Row]:
        """Returns each item's stored row. Raises if a row or its file is missing."""
        items = list(items)
        if items != self._checked[0]:
            self.load.check_keys(item.storage_index.fqn for item in items)
            rows = self._find([item.storage_index for item in items])
            self.load.checkpoint.check_files([row.number for row in rows])
            self._checked = items, rows
        return self._checked[1]

    def value_of(self, key: str) -> Any:
        """Reads one value before there is a plan. None if the key is a tensor's, or is absent."""
        try:
            (row,) = self._find([MetadataIndex(key)])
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

    def read(self, items: list[ReadItem], planner: LoadPlanner) -> None:
        def take_value(read: Read, record: bytes) -> None:
            if read.key in tensor_keys:
                record = self._made_harmless(read.key, record)
            try:
                planner.load_bytes(read.source, io.BytesIO(record))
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
        tensors, values = _reads_of(items, self.rows_of(items), planner)
        tensor_keys = asked_for_as_tensors(planner, [read.source for read in values])
        commits = not inherits(planner, DefaultLoadPlanner, "commit_tensor")
        hooks = Hooks(
            lambda read: planner.resolve_tensor(read.source),
            (lambda read, target: planner.commit_tensor(read.source, target)) if commits else None,
        )
        self.load.read(tensors, values, take_value, hooks)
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

    def _warn_of_other_ranks(self, items: list[ReadItem]) -> None:
        """Names what differed between the ranks that saved, and has not gone back as it was."""
        checkpoint = self.load.checkpoint
        own, foreign = checkpoint.own_copies(), checkpoint.foreign_copies()
        if not own and not foreign:
            return
        by_key = collections.defaultdict[Any, list[ReadItem]](list)
        for item, row in zip(items, self.rows_of(items), strict=True):
            by_key[checkpoint.key_of(row.number)].append(item)
        blended = {key for key in own.keys() & by_key if not _make_up(by_key[key], *own[key])}
        for keys, outcome in (
            (foreign & by_key.keys(), "this rank takes another's, having no copy that fits"),
            (blended, "it is sharded now in another way, so ranks' values may be mixed"),
        ):
            if keys:
                problem = f"{_names.listed(sorted(keys), 3)} differed between the ranks that saved"
                warnings.warn(f"{self.load.path}: {problem}, and {outcome}", ResumeWarning, 1)

    @collector_paused()
    def _find(self, indexes: list[MetadataIndex]) -> list[_native.Row]:
        checkpoint, table = self.load.checkpoint, self._storage_data
        if table is None or (
            isinstance(table, StorageTable) and table.checkpoint and table.is_untouched
        ):
            return [checkpoint.find(index.fqn, index.offset, index.index) for index in indexes]
        # Someone may have edited the table, to rename keys for example, so go by what it says.
        records = enumerate(checkpoint.table.records())
        numbers = {(at.file, at.offset, at.length): number for number, at in records if at}
        own = checkpoint.own_copies()
        rows = []
        for index in indexes:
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


def _make_up(items: list[ReadItem], offsets: list[int], sizes: list[int]) -> bool:
    """Whether the items read all of one box of a stored tensor, and nothing else."""
    for item in items:
        chunk = item.storage_index.offset or ()
        sides = zip(chunk, item.storage_offsets, item.lengths, offsets, sizes, strict=False)
        if not all(0 <= at + skip - start <= size - span for at, skip, span, start, size in sides):
            return False
    return not sizes or sum(math.prod(item.lengths) for item in items) >= math.prod(sizes)


@collector_paused()
def _reads_of(
    items: list[ReadItem], rows: list[_native.Row], planner: LoadPlanner
) -> tuple[list[Read], list[Read]]:
    """Returns the reads of tensors, and those of values."""
    lent, tensors, values = lent_tensors(planner), [], []
    for item, row in zip(items, rows, strict=True):
        key, target = item.dest_index.fqn, None
        place: Dims = item.dest_offsets
        if item.type is LoadItemType.BYTE_IO:
            values.append(Read(key, row, source=item))
            continue
        if key in lent:
            target = sole_shard(lent[key])
            if target is None or (target.shape != item.lengths and not is_wrapper(target)):
                target, place = planner.resolve_tensor(item), (0,) * len(place)
        tensors.append(Read(key, row, item.storage_offsets, item.lengths, target, item, place))
    return tensors, values
