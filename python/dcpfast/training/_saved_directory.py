"""A DCP checkpoint, to load from."""

import io
import pickle
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlan

from .._compat import training as compat
from ..reader import FastReader
from . import _keys, _trees
from ._planners import LoadPlanner
from ._saved import Saved, refusal
from ._trees import Layout


class SavedDirectory(Saved):
    def __init__(self, path: Path, weights_only: bool) -> None:
        self._reader = FastReader(path, repair=False)
        super().__init__(path, self._reader.read_metadata())
        self._reader.set_up_storage_reader(self._metadata, False)
        self._weights_only = weights_only
        self._records: dict[str, io.BytesIO] = {}
        paths = self._metadata.planner_data
        self._paths: Mapping[str, _trees.Path] = paths if isinstance(paths, Mapping) else {}
        self._order = {key: n for n, key in enumerate(self._paths)}

    def prefetch(self, keys: Iterable[str]) -> None:
        wanted: dict[str, Any] = {
            leaf: None
            for key in keys
            for leaf in (*self.leaves(key), _keys.layout(key))
            if isinstance(self.entries.get(leaf), BytesStorageMetadata)
            and leaf not in self._records
        }
        if wanted:
            self.prepare(wanted)()
            self._records |= wanted

    def identity(self) -> LoadPlan:
        return self._reader.prepare_local_plan(LoadPlan([]))

    def check_identities(self, identities: list[LoadPlan]) -> None:
        self._reader.prepare_global_plan(identities)

    def layout(self, key: str, live: Any = None) -> Layout:
        if _keys.layout(key) in self.entries:
            return self.value(_keys.layout(key))  # type: ignore[no-any-return]
        leaves = sorted(self.leaves(key), key=lambda leaf: self._order.get(leaf, 0))
        kinds = (("tensor", None) if self.tensor_entry(leaf) else _trees.VALUE for leaf in leaves)
        paths = (self._path_below(key, leaf) for leaf in leaves)
        # What we saved with no layout needs no template, which could only mislead.
        template = None if _keys.WORLD_SIZE in self.entries else live
        return _trees.infer(zip(paths, kinds, strict=True), template)

    def _path_below(self, key: str, leaf: str) -> _trees.Path:
        if leaf == key:
            return ()
        path, length = self._paths.get(leaf, ()), -1
        for depth, part in enumerate(path, 1):
            length += len(str(part)) + 1
            if length == len(key) and _trees.key_of(path) == leaf:
                return tuple(path[depth:])
        # It was flattened before DCP saw it.
        return tuple(leaf[len(key) + 1 :].split("."))

    def value(self, key: str) -> Any:
        if key not in self._records:
            self.prefetch([key])
        record = self._records[key]
        record.seek(0)
        try:
            return torch.load(record, map_location=_own_device, weights_only=self._weights_only)
        except pickle.UnpicklingError as error:
            raise refusal(self.path, f"key {key!r}", error, key) from error

    def prepare(self, targets: dict[str, torch.Tensor]) -> Callable[[], None]:
        planner = LoadPlanner(targets, self._metadata)
        plan = self._reader.prepare_local_plan(planner.create_local_plan())

        def read() -> None:
            self._reader.read_data(planner.finish_plan(plan), planner).wait()
            self.verified = self._reader.stats.verified

        return read


def _own_device(storage: Any, location: str) -> Any:
    """What was on an accelerator goes to this rank's, whichever one it was saved from."""
    device = None if location == "cpu" else compat.accelerator()
    return storage if device is None else storage.to(device=device)
