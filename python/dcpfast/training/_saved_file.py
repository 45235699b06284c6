"""A `torch.save` file, to load from."""

from collections.abc import Callable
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

from .. import _tensors
from .._casts import is_lossy
from .._compat import training as compat
from ..errors import CheckpointError, NotSupported
from ..reader import warn_of_casts
from . import _entries, _keys, _trees
from ._archive import Archive
from ._planners import LoadPlanner
from ._saved import Saved
from ._trees import Layout


class SavedFile(Saved):
    """A rank reads only the tensors of which it has a part, and holds only those parts."""

    def __init__(self, path: Path, weights_only: bool) -> None:
        self._leaves, self._layouts = {}, dict[str, Layout]()
        self._archive = Archive(path, weights_only)
        tree = _trees.split(self._archive.state)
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

    def identity(self) -> LoadPlan:
        return LoadPlan([], storage_data=self._archive.fingerprint)

    def check_identities(self, identities: list[LoadPlan]) -> None:
        if others := [rank for rank, found in enumerate(identities) if found != identities[0]]:
            raise CheckpointError(
                f"{self.path}: rank 0 and ranks {others} opened different files. Give every rank "
                "the same one",
                str(self.path),
            )

    def has(self, key: str) -> bool:
        return key in self._layouts or super().has(key)

    def layout(self, key: str, live: Any = None) -> Layout:
        if key in self._layouts:
            return self._layouts[key]
        leaves = self.under(key)
        paths = (tuple(leaf[len(key) + 1 :].split(".")) for leaf in leaves)
        return _trees.infer(zip(paths, map(self._layouts.__getitem__, leaves), strict=True), live)

    def value(self, key: str) -> Any:
        self._archive.verify([self._leaves[key]])
        # Nothing that is handed out may keep the file mapped.
        return _entries.copied(self._leaves[key], key)

    def prepare(self, targets: dict[str, torch.Tensor]) -> Callable[[], None]:
        planner = LoadPlanner(targets, self._metadata)
        plan = planner.finish_plan(planner.create_local_plan())

        def read() -> None:
            self._archive.verify([self._leaves[item.storage_index.fqn] for item in plan.items])
            self.verified = "partly" if self._archive.lacks_checksums else "records"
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


def _entry_of(leaf: Any, path: Path, key: str) -> TensorStorageMetadata | BytesStorageMetadata:
    if not isinstance(leaf, torch.Tensor):
        return BytesStorageMetadata()
    if compat.is_distributed(leaf):
        raise NotSupported(
            f"{path}: key {key!r} is one rank's shard, not a whole tensor", str(path), key
        )
    whole = ChunkStorageMetadata(torch.Size([0] * leaf.dim()), leaf.shape)
    return TensorStorageMetadata(TensorProperties(leaf.dtype, leaf.layout), leaf.shape, [whole])
