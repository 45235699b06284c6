"""Lays a rank's snapshot out under the checkpoint's keys."""

from typing import Any

from dcpfast.errors import CheckpointError
from dcpfast.training._save.agreement import Agreement
from dcpfast.training._save.snapshot import Snapshot
from dcpfast.training._state import schema, trees
from dcpfast.training._state.optimizers import MEMBERSHIP
from dcpfast.training._state.trees import Path, Tree


class FlatState:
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
            self._add((schema.MODEL, name), tensor)
        for name, first in snapshot.ties.items():
            self._add((schema.MODEL, name), snapshot.weights[first])
        for path, tree in snapshot.varying.items():
            if path in agreement.owners:
                self._add_tree(_own_path(schema.of_rank(rank, trees.key_of(path))), tree)
            if agreement.owners.get(path, rank) == rank:
                self._add_tree(path, tree)
        for name, tree in snapshot.optimizer_state.items():
            self._add_tree((schema.OPTIM, "state", name), tree)
        self._add_groups(snapshot.groups, agreement.has_stages)
        for name, tree in snapshot.state.items():
            # The order of a dict can matter to its owner, so this layout is always kept.
            self._add_tree((name,), tree, keep_layout=True)
        for key, value in snapshot.own.items():
            self._add(_own_path(schema.of_rank(rank, key)), value)
        self._add(_own_path(schema.VERSION), schema.CURRENT_VERSION)
        self._add(_own_path(schema.WORLD_SIZE), world_size)
        if snapshot.step is not None:
            self._add(_own_path(schema.STEP), snapshot.step)

    def _add_groups(self, groups: list[dict[str, Any]], has_stages: bool) -> None:
        for n, group in enumerate(groups):
            if not has_stages:
                self._add_tree((schema.OPTIM, "param_groups", n), trees.split(group))
                continue
            # Each stage has its own group 0, so they take the form of a flattened optimizer.
            tree = trees.split({k: v for k, v in group.items() if k not in MEMBERSHIP})
            for name in group["params"]:
                self._add_tree((schema.OPTIM, "param_groups", name), tree)

    def _add_tree(self, root: Path, tree: Tree, keep_layout: bool = False) -> None:
        for path, leaf in tree.leaves.items():
            self._add(root + path, leaf)
        if keep_layout or not trees.is_evident(tree.layout):
            self._add(_own_path(schema.layout(trees.key_of(root))), tree.layout)

    def _add(self, path: Path, value: Any) -> None:
        key = trees.key_of(path)
        if key in self.values:
            raise CheckpointError(f"two things would be saved as {key!r}. Rename one", key=key)
        self.values[key], self.paths[key] = value, path


def _own_path(key: str) -> Path:
    return tuple(key.split(".", 1))
