"""Lays an inventory out under the checkpoint's keys, given what differs between the ranks."""

from collections.abc import Collection, Container, Mapping
from typing import NamedTuple

import torch

from dcpfast._io.native import Entry
from dcpfast._tensors.shards import Box
from dcpfast.errors import CheckpointError
from dcpfast.training.state import schema, trees
from dcpfast.training.state.contents import Item, Role
from dcpfast.training.state.inventory import Inventory, Leaf
from dcpfast.training.state.optimizers import MEMBERSHIP
from dcpfast.training.state.trees import Layout, Path

Unit = str | Path
"""What is kept by rank as a whole: a parameter with its state, by name, or an item, by its path."""
_OF_A_PARAMETER = (Role.WEIGHT, Role.DERIVED, Role.OPTIMIZER)
# The order of a dict can matter to its owner.
_KEEP_THEIR_LAYOUT = (Role.ENTRY, Role.FLAT_STATE)


class Differences(NamedTuple):
    """How the ranks' items differ. It is the same on every rank."""

    has_stages: bool = False
    """Whether their optimizers have different groups."""
    reshaped: Mapping[Path, int] = {}
    """The items that have other fields or shapes on other ranks, each with its lowest rank."""
    by_rank: Collection[Unit] = ()
    """The units whose bytes differ."""

    @property
    def diverged(self) -> list[str]:
        """The parameters among them."""
        return [unit for unit in self.by_rank if isinstance(unit, str)]


class Row(NamedTuple):
    """A chunk or a value that this rank could write."""

    key: str
    box: Box | None
    part: int | None
    """None for a layout."""
    layout: Layout = ()


def unit_of(item: Item) -> Unit:
    return item.params[0] if item.role in _OF_A_PARAMETER else item.path


class Listing:
    """Attributes:

    entries: The keys, with this rank's boxes.
    rows: One for each of those boxes, and for each value.
    paths: Where each key would be in a nested state dict.
    """

    def __init__(
        self, inventory: Inventory, differences: Differences, rank: int, seconds: Container[int]
    ) -> None:
        """`seconds` are the parts that a lower rank holds too."""
        self.entries: list[Entry] = []
        self.rows: list[Row] = []
        self.paths: dict[str, Path] = {}
        self._rank, self._seconds = rank, seconds
        has_stages, reshaped, by_rank = differences
        stateless = set[Unit]()
        for item, leaves in zip(inventory.items, inventory.leaves, strict=True):
            path, role, (_, layout), *_ = item
            if role is Role.GROUP and has_stages:
                self._add_stage_group(item, leaves)
            elif role is Role.VARYING and path in reshaped:
                self._add_tree(self._own(path), leaves, layout)
                if reshaped[path] == rank:
                    self._add_tree(path, leaves, layout)
            elif unit_of(item) in by_rank:
                self._add_by_rank(path, leaves, layout)
                if role is Role.WEIGHT and leaves[0].boxes:
                    stateless.add(unit_of(item))
                elif role is Role.OPTIMIZER:
                    stateless.discard(unit_of(item))
            else:
                self._add_tree(path, leaves, layout, role in _KEEP_THEIR_LAYOUT)
            if role is Role.OPTIMIZER and path in reshaped:
                self._add_layout(self._own((schema.layout(trees.key_of(path)),)), layout)
        # A rank with no state for a parameter must not be given another rank's.
        for name in sorted(map(str, stateless)):
            self._add_tree(self._own((schema.OPTIM, "state", name)), [], trees.split({}).layout)

    def _own(self, path: Path) -> Path:
        return schema.path_of(schema.of_rank(self._rank, trees.key_of(path)))

    def _add_by_rank(self, path: Path, leaves: list[Leaf], layout: Layout) -> None:
        """Adds this rank's copy. The usual key gets each box from its lowest rank: no blend."""
        if not any(leaf.is_distributed for leaf in leaves):
            self._add_tree(self._own(path), leaves, layout)
        else:
            for leaf in (leaf for leaf in leaves if leaf.shape or leaf.is_distributed):
                key = trees.key_of(path + leaf.path)
                for n, (part, box) in enumerate(zip(leaf.parts, leaf.boxes, strict=True)):
                    whole = Box(torch.Size([0] * len(box.sizes)), box.sizes)
                    local = Leaf((), range(part, part + 1), leaf.properties, box.sizes, [whole])
                    self._add(schema.path_of(schema.own_shard(self._rank, key, n)), local)
                offsets = tuple(tuple(box.offsets) for box in leaf.boxes)
                self._add_layout(schema.path_of(schema.shard_offsets(self._rank, key)), offsets)
        self._add_tree(path, leaves, layout, left_out=self._seconds)

    def _add_stage_group(self, group: Item, leaves: list[Leaf]) -> None:
        """Each stage has its own group 0, so they take the form of a flattened optimizer."""
        settings = [leaf for leaf in leaves if leaf.path[0] not in MEMBERSHIP]
        *head, fields = group.tree.layout
        layout = *head, [field for field in fields if field[0] not in MEMBERSHIP]
        for name in group.params:
            self._add_tree((schema.OPTIM, "param_groups", name), settings, layout)

    def _add_tree(
        self,
        root: Path,
        leaves: list[Leaf],
        layout: Layout,
        keeps_layout: bool = False,
        left_out: Container[int] = (),
    ) -> None:
        for leaf in leaves:
            self._add(root + leaf.path, leaf, left_out)
        if keeps_layout or not trees.is_evident(layout):
            self._add_layout(schema.path_of(schema.layout(trees.key_of(root))), layout)

    def _add(self, path: Path, leaf: Leaf, left_out: Container[int] = ()) -> None:
        key, boxes = self._claimed(path), leaf.boxes if leaf.properties else [None]
        pairs = zip(boxes, leaf.parts, strict=True)
        if rows := [Row(key, box, part) for box, part in pairs if part not in left_out]:
            own = [row.box for row in rows if row.box is not None]
            self.entries.append(Entry(key, leaf.properties, leaf.shape, own))
            self.rows += rows

    def _add_layout(self, path: Path, layout: Layout) -> None:
        self.entries.append(Entry(key := self._claimed(path)))
        self.rows.append(Row(key, None, None, layout))

    def _claimed(self, path: Path) -> str:
        if (key := trees.key_of(path)) in self.paths:
            raise CheckpointError(f"two things would be saved as {key!r}. Rename one", key=key)
        self.paths[key] = path
        return key
