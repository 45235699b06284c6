"""Lays a rank's snapshot out under the checkpoint's keys."""

from typing import Any

from ..errors import CheckpointError
from . import _keys, _optimizers, _trees
from ._agreement import Agreement
from ._snapshot import Snapshot
from ._trees import Path, Tree


class Contents:
    """Attributes, by key:

    values: What is saved.
    paths: Where each value would be in a nested state dict.
    """

    def __init__(
        self, snapshot: Snapshot, agreement: Agreement, rank: int, world_size: int
    ) -> None:
        self.values: dict[str, Any] = {}
        self.paths: dict[str, Path] = {}
        for name, tensor in snapshot.weights.items():
            self._add((_keys.MODEL, name), tensor)
        for name, first in snapshot.ties.items():
            self._add((_keys.MODEL, name), snapshot.weights[first])
        for path, tree in snapshot.varying.items():
            if path in agreement.owners:
                self._add_tree(_own_path(_keys.of_rank(rank, _trees.key_of(path))), tree)
            if agreement.owners.get(path, rank) == rank:
                self._add_tree(path, tree)
        for name, tree in snapshot.optimizer_state.items():
            self._add_tree((_keys.OPTIM, "state", name), tree)
        self._add_groups(snapshot.groups, agreement.has_stages)
        for name, tree in snapshot.state.items():
            # The order of a dict can matter to its owner, so this layout is always kept.
            self._add_tree((name,), tree, keep_layout=True)
        for key, value in snapshot.own.items():
            self._add(_own_path(_keys.of_rank(rank, key)), value)
        self._add(_own_path(_keys.WORLD_SIZE), world_size)
        if snapshot.step is not None:
            self._add(_own_path(_keys.STEP), snapshot.step)

    def _add_groups(self, groups: list[dict[str, Any]], has_stages: bool) -> None:
        for n, group in enumerate(groups):
            if not has_stages:
                self._add_tree((_keys.OPTIM, "param_groups", n), _trees.split(group))
                continue
            # Each stage has its own group 0, so they take the form of a flattened optimizer.
            tree = _trees.split({k: v for k, v in group.items() if k not in _optimizers.MEMBERSHIP})
            for name in group["params"]:
                self._add_tree((_keys.OPTIM, "param_groups", name), tree)

    def _add_tree(self, root: Path, tree: Tree, keep_layout: bool = False) -> None:
        for path, leaf in tree.leaves.items():
            self._add(root + path, leaf)
        if keep_layout or not _trees.is_evident(tree.layout):
            self._add(_own_path(_keys.layout(_trees.key_of(root))), tree.layout)

    def _add(self, path: Path, value: Any) -> None:
        key = _trees.key_of(path)
        if key in self.values:
            raise CheckpointError(f"two things would be saved as {key!r}. Rename one", key=key)
        self.values[key], self.paths[key] = value, path


def _own_path(key: str) -> Path:
    return tuple(key.split(".", 1))
