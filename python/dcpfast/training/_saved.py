"""A checkpoint to load from, seen as flat keys: a DCP directory, or a `torch.save` file."""

import abc
import bisect
import io
import pickle
import re
import zipfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlan

from .. import _options, _tensors
from .._casts import is_lossy
from .._compat import training as compat
from ..errors import CheckpointError, CorruptCheckpoint, NotSupported
from ..reader import FastReader, warn_of_casts
from . import _entries, _keys, _trees
from ._planners import LoadPlanner
from ._trees import Layout


class Saved(abc.ABC):
    """Reading takes no collective."""

    verified = "no"

    def __init__(self, path: Path, metadata: Metadata) -> None:
        self.path = path
        self.entries = metadata.state_dict_metadata
        self._metadata = metadata
        self._sorted = sorted(self.entries)

    def under(self, prefix: str) -> list[str]:
        """The keys that continue `prefix` with a dot."""
        if not prefix:
            return self._sorted
        start, stop = (bisect.bisect_left(self._sorted, prefix + end) for end in "./")
        return self._sorted[start:stop]

    def leaves(self, key: str) -> list[str]:
        return [key] if key in self.entries else self.under(key)

    def has(self, key: str) -> bool:
        """Whether anything was saved there, if only an empty dict."""
        return bool(self.leaves(key)) or _keys.layout(key) in self.entries

    def tensor_entry(self, key: str) -> TensorStorageMetadata | None:
        entry = self.entries.get(key)
        return entry if isinstance(entry, TensorStorageMetadata) else None

    def prefetch(self, keys: Iterable[str]) -> None:  # noqa: B027
        """Read in one go the non-tensor values at and under these keys."""

    def identity(self) -> LoadPlan:
        return LoadPlan([])

    def check_identities(self, identities: list[LoadPlan]) -> None:  # noqa: B027
        """Raise unless all ranks opened the same save."""

    @abc.abstractmethod
    def layout(self, key: str, live: Any = None) -> Layout: ...

    @abc.abstractmethod
    def value(self, key: str) -> Any: ...

    @abc.abstractmethod
    def prepare(self, targets: dict[str, torch.Tensor]) -> Callable[[], None]:
        """Check that the tensors can be filled, and return what fills them."""


def open_saved(path: _options.PathLike, weights_only: bool) -> Saved:
    local = _options.local_path(path)
    return _File(local, weights_only) if local.is_file() else _Directory(local, weights_only)


class _Directory(Saved):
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
            raise _refusal(self.path, f"key {key!r}", error, key) from error

    def prepare(self, targets: dict[str, torch.Tensor]) -> Callable[[], None]:
        planner = LoadPlanner(targets, self._metadata)
        plan = self._reader.prepare_local_plan(planner.create_local_plan())

        def read() -> None:
            self._reader.read_data(planner.finish_plan(plan), planner).wait()
            self.verified = self._reader.stats.verified

        return read


class _File(Saved):
    """It is mapped, so a rank reads only the pages that hold its own parts."""

    def __init__(self, path: Path, weights_only: bool) -> None:
        self._leaves, self._layouts = {}, dict[str, Layout]()
        tree = _trees.split(_mapped(path, weights_only))
        self._index("", tree.layout)
        entries: dict[str, Any] = {}
        for place, leaf in tree.leaves.items():
            key = _trees.key_of(place)
            self._leaves[key] = leaf
            entries[key] = _entry_of(leaf, path, key)
        super().__init__(path, Metadata(entries))

    def _index(self, key: str, layout: Layout) -> None:
        self._layouts[key] = layout
        if layout[0] in ("dict", "list", "tuple"):
            for name, part in layout[2] if layout[0] == "dict" else enumerate(layout[1]):
                self._index(_keys.joined(key, name), part)

    def has(self, key: str) -> bool:
        return key in self._layouts or super().has(key)

    def layout(self, key: str, live: Any = None) -> Layout:
        if key in self._layouts:
            return self._layouts[key]
        leaves = self.under(key)
        paths = (tuple(leaf[len(key) + 1 :].split(".")) for leaf in leaves)
        return _trees.infer(zip(paths, map(self._layouts.__getitem__, leaves), strict=True), live)

    def value(self, key: str) -> Any:
        # Nothing that is handed out may keep the file mapped.
        return _entries.copied(self._leaves[key], key)

    def prepare(self, targets: dict[str, torch.Tensor]) -> Callable[[], None]:
        planner = LoadPlanner(targets, self._metadata)
        plan = planner.finish_plan(planner.create_local_plan())

        def read() -> None:
            casts = {}
            for item in plan.items:
                key, target = item.storage_index.fqn, planner.resolve_tensor(item)
                source = _tensors.narrow(self._leaves[key], item.storage_offsets, item.lengths)
                if target.numel():
                    target.copy_(source)
                if is_lossy(source.dtype, target.dtype):
                    casts[key] = source.dtype, target.dtype
            warn_of_casts(self.path, casts)

        return read


def _mapped(path: Path, weights_only: bool) -> Mapping[str, Any]:
    if not zipfile.is_zipfile(path):
        raise CorruptCheckpoint(
            f"{path}: it is not a whole torch.save file. If it is in the format of torch 1.5 or "
            "earlier, load it with torch.load and save it again",
            str(path),
        )
    try:
        state = torch.load(str(path), map_location="cpu", mmap=True, weights_only=weights_only)
    except pickle.UnpicklingError as error:
        raise _refusal(path, "it", error) from error
    if not isinstance(state, Mapping):
        raise NotSupported(f"{path}: it holds a {type(state).__name__}, not a dict", str(path))
    return state


def _entry_of(leaf: Any, path: Path, key: str) -> TensorStorageMetadata | BytesStorageMetadata:
    if not isinstance(leaf, torch.Tensor):
        return BytesStorageMetadata()
    if compat.is_distributed(leaf):
        raise NotSupported(
            f"{path}: key {key!r} is one rank's shard, not a whole tensor", str(path), key
        )
    whole = ChunkStorageMetadata(torch.Size([0] * leaf.dim()), leaf.shape)
    return TensorStorageMetadata(TensorProperties(leaf.dtype), leaf.shape, [whole])


def _own_device(storage: Any, location: str) -> Any:
    """What was on an accelerator goes to this rank's, whichever one it was saved from."""
    device = None if location == "cpu" else compat.accelerator()
    return storage if device is None else storage.to(device=device)


def _refusal(path: Path, what: str, error: Exception, key: str | None = None) -> CheckpointError:
    found = re.search(r"GLOBAL ([\w.]+)", str(error))
    return CheckpointError(
        f"{path}: {what} holds {'a ' + found[1] if found else 'an object'}, which could run code "
        "when it is loaded. If you trust the checkpoint, pass weights_only=False, or allow the "
        "class with torch.serialization.add_safe_globals",
        str(path),
        key,
    )
