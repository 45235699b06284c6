"""A run's items in flat columns, and their contents at one step.

An inventory is built once. Each use compares a signature, which takes a few attributes of each
tensor, and then works through the columns that it has already.
"""

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from dcpfast import _native
from dcpfast._compat import DTensor
from dcpfast._compat.dtensor import sharding_token
from dcpfast._io.native import properties
from dcpfast._tensors import arrays, kinds
from dcpfast._tensors.deferred import resolved
from dcpfast._tensors.shards import Box, ShardFinder, sole_shard
from dcpfast._tensors.staging import Copies, Stager
from dcpfast._tensors.staging.outline import Build, outline
from dcpfast.training.state import trees
from dcpfast.training.state.contents import Item, Role
from dcpfast.training.state.trees import Path, Tree

_FORM = operator.attrgetter("__class__", "dtype", "layout", "is_nested", "shape")
_UPDATED = (Role.WEIGHT, Role.OPTIMIZER, Role.FLAT_STATE)


class Leaf(NamedTuple):
    """A tensor or a value of an item."""

    path: Path
    """Within the item."""
    parts: range
    """The numbers of what this rank has of it: the value, or a local tensor for each box."""
    properties: _native.Properties | None = None
    shape: arrays.Dims = ()
    boxes: Sequence[Box] = ()
    is_distributed: bool = False


class Inventory:
    """It holds no tensor and no value of the run.

    Attributes:
        items: Their trees have layouts, and no leaves.
        leaves: Those of each item.
        keys, item_of_part, roles, is_array, is_trained: Of each part.
        size: The bytes of the parts that are tensors.
    """

    def __init__(self, items: list[Item], signature: list[Any], parts: list[Any]) -> None:
        self.signature, self.leaves = signature, list[list[Leaf]]()
        self.items = [item._replace(tree=Tree({}, item.tree.layout)) for item in items]
        self.keys: list[str] = []
        self.item_of_part: list[Item] = []
        finder = ShardFinder()
        for item, described in zip(items, self.items, strict=True):
            self.leaves.append(leaves := [])
            for path, value in item.tree.leaves.items():
                key = trees.key_of(item.path + path)
                leaf, count = _leaf_of(key, path, value, len(self.keys), finder)
                leaves.append(leaf)
                self.keys += [key] * count
                self.item_of_part += [described] * count
        self.roles = [item.role for item in self.item_of_part]
        self.is_trained = [
            item.role is Role.WEIGHT and not item.is_frozen for item in self.item_of_part
        ]
        self.is_array = [kinds.are_arrays([part]) for part in parts]
        tensors = (part for part in parts if isinstance(part, torch.Tensor))
        self.size = sum(tensor.numel() * tensor.itemsize for tensor in tensors)


def _leaf_of(key: str, path: Path, value: Any, start: int, finder: ShardFinder) -> tuple[Leaf, int]:
    """Also returns how many parts it takes. A rank outside a DTensor's mesh has one with no box."""
    if not isinstance(value, torch.Tensor):
        return Leaf(path, range(start, start + 1)), 1
    shape, shards = finder.shards(key, value)
    like, boxes = shards[0].tensor if shards else value, [shard.box for shard in shards]
    kind = properties(like.dtype, like.layout, value.requires_grad, False)
    leaf = Leaf(
        path, range(start, start + len(boxes)), kind, shape, boxes, kinds.is_distributed(value)
    )
    return leaf, len(boxes) if sole_shard(value) is None else 1


class Snapshot(NamedTuple):
    """An inventory's contents at one step: the live tensors, or copies in host memory."""

    inventory: Inventory
    parts: list[Any]
    owners: list[Any]
    """For each part, the tensor of the run that it is a part of."""

    @classmethod
    def of(cls, items: list[Item], known: Iterable[Inventory] = ()) -> "Snapshot":
        """Its tensors are the live ones. It takes one of the `known` inventories if that fits."""
        signature: list[Any] = []
        parts, owners, finder = list[Any](), list[Any](), ShardFinder()
        for path, role, (leaves, layout), params, is_idle, is_frozen in items:
            signature += path, role, layout, params, is_idle, is_frozen
            for value in leaves.values():
                if (local := sole_shard(value)) is not None:
                    sharding = sharding_token(value) if type(value) is DTensor else None
                    signature += _FORM(local), sharding, value.requires_grad
                    parts.append(local)
                    owners.append(value)
                elif isinstance(value, torch.Tensor):
                    shape, shards = finder.shards(trees.key_of(path), value)
                    signature += shape, value.dtype, [(box, _FORM(one)) for box, one in shards]
                    parts += (shard.tensor for shard in shards)
                    owners += [value] * len(shards)
                else:
                    signature.append(None)
                    parts.append(value)
                    owners.append(None)
        inventory = next((one for one in known if one.signature == signature), None)
        inventory = inventory or Inventory(items, signature, parts)
        keys = itertools.compress(inventory.keys, inventory.is_array)
        arrays.checked_spans([*itertools.compress(parts, inventory.is_array)], keys)
        return cls(inventory, parts, owners)

    def staged(
        self, numbers: Sequence[int], stager: Stager, overlaps: bool
    ) -> tuple["Snapshot", Copies, list[str]]:
        """Copies the parts of these numbers to host memory. The others become None.

        It also returns what must be waited for before they are read, and if some copies are
        late, the key of each array.
        """
        inventory, parts = self.inventory, list[Any]([None] * len(self.parts))
        sources, origins, builds = self.arrays_in(numbers)
        is_late = [overlaps and inventory.roles[n] in _UPDATED for n in origins]
        copies = stager.copy(sources, is_late)
        for n in numbers:
            parts[n] = self.parts[n]
        for n, twin in zip(origins, copies.twins, strict=True):
            parts[n] = twin
        for n, build in builds.items():
            parts[n] = build(copies.twins, copies.wait)
        keys = [inventory.keys[n] for n in origins] if copies.late else []
        return Snapshot(inventory, parts, parts), copies, keys

    def arrays_in(
        self, numbers: Sequence[int]
    ) -> tuple[list[torch.Tensor], list[int], dict[int, Build]]:
        """Returns what is staged of these parts, the part of each, and how to build the others."""
        inventory = self.inventory
        origins = [n for n in numbers if inventory.is_array[n]]
        sources, builds = [self.parts[n] for n in origins], {}
        for n in (n for n in numbers if not inventory.is_array[n]):
            part = self.parts[n]
            is_a_copy = inventory.roles[n] is Role.OWN and not isinstance(part, torch.Tensor)
            if not is_a_copy and type(part) not in kinds.SCALARS:
                builds[n] = outline(part, inventory.keys[n], sources)
                origins += [n] * (len(sources) - len(origins))
        return sources, origins, builds

    def resolved(self) -> "Snapshot":
        """Waits for the values that are `Deferred`."""
        pairs = zip(self.parts, self.inventory.is_array, strict=True)
        return self._replace(
            parts=[part if is_array else resolved(part) for part, is_array in pairs]
        )
