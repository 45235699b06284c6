"""Lays a rank's snapshot out under the checkpoint's keys."""

from typing import Any

import torch

from dcpfast._tensors import kinds
from dcpfast.errors import CheckpointError
from dcpfast.training.save.agreement import Agreement
from dcpfast.training.save.replicas import Place, Places
from dcpfast.training.save.snapshot import Snapshot
from dcpfast.training.state import schema, trees
from dcpfast.training.state.optimizers import MEMBERSHIP
from dcpfast.training.state.trees import Path, Tree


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
        self._rank, self._diverged, self._places = rank, agreement.diverged, Places()
        for name, first in ({name: name for name in snapshot.weights} | snapshot.ties).items():
            if first in self._diverged:
                tree = Tree({(): snapshot.weights[first]}, ("tensor", None))
                self._add_diverged(schema.weight_path(name), tree, first, is_state=False)
            else:
                self._add(schema.weight_path(name), snapshot.weights[first])
        for path, tree in snapshot.varying.items():
            if path in agreement.owners:
                self._add_tree(_own_path(schema.of_rank(rank, trees.key_of(path))), tree)
            if agreement.owners.get(path, rank) == rank:
                self._add_tree(path, tree)
        # A rank with no state for a parameter must not be given another rank's.
        diverged = (name for name in self._diverged if name in snapshot.weights)
        here = (name for name in diverged if kinds.local_tensors(snapshot.weights[name]))
        stateless = dict.fromkeys(here, trees.split({}))
        for name, tree in (stateless | snapshot.optimizer_state).items():
            if name in self._diverged:
                self._add_diverged((schema.OPTIM, "state", name), tree, name, is_state=True)
            else:
                self._add_tree((schema.OPTIM, "state", name), tree)
        for name, tree in snapshot.flat_states.items():
            self._add_tree(_own_path(schema.flat_state(rank, name)), tree, keep_layout=True)
        if snapshot.flat_states:
            self._add(_own_path(schema.HAS_FLAT_STATES), True)
        self._add_groups(snapshot.groups, agreement.has_stages)
        for name, tree in snapshot.state.items():
            # The order of a dict can matter to its owner, so this layout is always kept.
            self._add_tree((name,), tree, keep_layout=True)
        for key, value in snapshot.own.items():
            self._add(_own_path(schema.of_rank(rank, key)), value)
        self._add(_own_path(schema.VERSION), schema.CURRENT_VERSION)
        self._add(_own_path(schema.WORLD_SIZE), world_size)
        if snapshot.skipped:
            self._add(_own_path(schema.SKIPPED), snapshot.skipped)
        if snapshot.holding is not None:
            self._add(_own_path(snapshot.holding), True)
        if snapshot.step is not None:
            self._add(_own_path(schema.STEP), snapshot.step)

    def _add_diverged(self, root: Path, tree: Tree, name: str, is_state: bool) -> None:
        """Adds this rank's copy. The usual key gets each part from one rank, so it is no blend."""
        key, rank, owners = trees.key_of(root), self._rank, self._diverged[name]
        if not any(map(kinds.is_distributed, tree.leaves.values())):
            self._add_tree(_own_path(schema.of_rank(rank, key)), tree)
            place = (
                Place(name, True, None)
                if is_state
                else self._places.of(name, False, tree.leaves[()])
            )
            if tree.leaves and owners.get(place, rank) == rank:
                self._add_tree(root, tree)
            return
        shared = dict(tree.leaves)
        for path, leaf in tree.leaves.items():
            if not isinstance(leaf, torch.Tensor) or not leaf.dim():
                continue
            for n, local in enumerate(kinds.local_tensors(leaf)):
                self._add(_own_path(schema.own_shard(rank, trees.key_of(root + path), n)), local)
            if owners.get(self._places.of(name, is_state, leaf), rank) != rank:
                del shared[path]
        self._add_tree(root, Tree(shared, tree.layout))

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
