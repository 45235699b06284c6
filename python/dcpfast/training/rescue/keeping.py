"""Keeps what a step leaves in buffers and entries: small tensors as copies, large ones in place."""

import collections
from collections.abc import Mapping
from typing import Any

import torch

from dcpfast._compat import training as compat
from dcpfast._tensors import arrays, kinds
from dcpfast.training.state.trees import Tree
from dcpfast.training.state.user_state import copied

_LARGE = 1 << 20
"""A tensor of more bytes than this, on one rank, is not copied."""
BUDGET = 16 << 20
"""If the smaller tensors of an entry add up to more, only its scalars are copied."""


class Kept:
    """Tensors and values, by any keys.

    Attributes:
        large: The live tensors that it has no copy of.
        devices: Those of its copies.
    """

    @torch.no_grad()
    def __init__(self, leaves: Mapping[Any, Any], what: str, budget: float = BUDGET) -> None:
        self.large: list[torch.Tensor] = []
        self.devices: set[torch.device] = set()
        self._leaves = dict(leaves)
        sizes = {key: bytes_of(one) for key, one in leaves.items() if isinstance(one, torch.Tensor)}
        self._is_bulky = sum(size for size in sizes.values() if size <= _LARGE) > budget
        batches = collections.defaultdict(list)
        for key, leaf in leaves.items():
            if key not in sizes:
                self._leaves[key] = copied(leaf, what, self._kept)
            elif self._is_left(leaf, sizes[key]):
                self.large.append(leaf)
            elif _can_be_batched(leaf):
                batches[leaf.device, leaf.dtype].append(key)
            else:
                self._leaves[key] = self._kept(leaf)
        # One operator copies a whole batch.
        self._batches = []
        for (device, _), keys in batches.items():
            live = [leaves[key] for key in keys]
            shapes = {key: tensor.shape for key, tensor in zip(keys, live, strict=True)}
            self._batches.append((compat.flattened([*live, live[0].new_empty(0)]), shapes))
            self._leaves |= dict.fromkeys(keys)
            self.devices.add(device)

    def leaves(self) -> dict[Any, Any]:
        leaves = self._leaves.copy()
        for joined, shapes in self._batches:
            parts = joined.split([shape.numel() for shape in shapes.values()])
            leaves |= {key: part.view(shapes[key]) for key, part in zip(shapes, parts, strict=True)}
        return leaves

    def _is_left(self, tensor: torch.Tensor, size: int) -> bool:
        return size > _LARGE or (self._is_bulky and tensor.dim() > 0)

    def _kept(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._is_left(tensor, bytes_of(tensor)):
            self.large.append(tensor)
            return tensor
        self.devices.update(leaf.device for leaf in kinds.leaves(tensor))
        return kinds.copy_of(tensor)


class KeptTree(Kept):
    def __init__(self, tree: Tree, what: str) -> None:
        super().__init__(tree.leaves, what)
        self._layout = tree.layout

    def tree(self) -> Tree:
        return Tree(self.leaves(), self._layout)


def bytes_of(tensor: torch.Tensor) -> int:
    """Of this rank's part."""
    if type(tensor) in kinds.PLAIN_TYPES:
        return tensor.numel() * tensor.itemsize
    return sum(leaf.numel() * leaf.itemsize for leaf in kinds.leaves(tensor))


def _can_be_batched(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in kinds.PLAIN_TYPES and tensor.layout is torch.strided
    return is_plain and tensor.dtype in arrays.COMMON_DTYPES and not tensor.is_nested
