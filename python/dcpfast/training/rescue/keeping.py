"""Keeps what a step leaves in buffers and entries: small tensors as copies, large ones in place."""

import collections
import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from dcpfast._compat import training as compat
from dcpfast._tensors import kinds
from dcpfast._tensors.arrays import COMMON_DTYPES
from dcpfast._tensors.copies import copy_bits
from dcpfast.errors import CheckpointError
from dcpfast.training.state import trees
from dcpfast.training.state.model.mapping import Model
from dcpfast.training.state.trees import Tree
from dcpfast.training.state.user_state import copied

_LARGE = 1 << 20
"""A tensor of more bytes than this, on one rank, is not copied."""
_ENTRY_BUDGET = 16 << 20
"""An entry whose smaller tensors add up to more has only its scalars copied."""
_KIND = operator.attrgetter("__class__", "shape", "dtype", "is_cpu")


def _local_bytes(tensor: torch.Tensor) -> int:
    leaves = [tensor] if type(tensor) in kinds.PLAIN_TYPES else kinds.leaves(tensor)
    return sum(leaf.numel() * leaf.itemsize for leaf in leaves)


def is_large(tensor: torch.Tensor) -> bool:
    return _local_bytes(tensor) > _LARGE


def _rule_for_entry(values: Any) -> Callable[[torch.Tensor], bool]:
    """Returns the test of whether one of an entry's tensors is left in place."""
    sizes = (_local_bytes(it) for it in values if isinstance(it, torch.Tensor))
    is_bulky = sum(size for size in sizes if size <= _LARGE) > _ENTRY_BUDGET
    return (lambda tensor: tensor.dim() > 0) if is_bulky else is_large


class KeptTensors:
    """A list of tensors. The memory of its copies is used again at the next step.

    Attributes:
        large: The live tensors that it has no copy of.
        devices: Those of its copies.
    """

    def __init__(self, live: list[torch.Tensor], is_left: Callable[[torch.Tensor], bool]) -> None:
        self._is_left = is_left
        self._is_large = [*map(is_left, live)]
        self._is_small = [not it for it in self._is_large]
        small = [*itertools.compress(live, self._is_small)]
        self._kinds, self._copies = [*map(_KIND, small)], [*map(kinds.copy_of, small)]
        self._is_refillable = all(map(kinds.is_array, self._copies))
        self.large = [*itertools.compress(live, self._is_large)]
        self.devices = {it.device for it in self._copies}
        # On an accelerator, one kernel copies a whole list only if that has one common dtype.
        self._groups: dict[Any, list[int]] = collections.defaultdict(list)
        for n, it in enumerate(self._copies):
            self._groups[None if it.is_cpu else (it.device, it.dtype)].append(n)

    def refilled(self, live: list[torch.Tensor]) -> "KeptTensors":
        small = [*itertools.compress(live, self._is_small)]
        fits = len(live) == len(self._is_small) and self._kinds == [*map(_KIND, small)]
        if not (fits and self._is_refillable):
            return KeptTensors(live, self._is_left)
        for kind, positions in self._groups.items():
            copies, sources = self._copies, small
            if len(positions) < len(small):
                copies, sources = ([it[n] for n in positions] for it in (copies, sources))
            if kind is None or kind[1] in COMMON_DTYPES:
                compat.copy_all(copies, sources)
                continue
            with torch.inference_mode():
                for copy, source in zip(copies, sources, strict=True):
                    copy_bits(copy, source)
        self.large = [*itertools.compress(live, self._is_large)]
        return self

    def in_order(self) -> list[torch.Tensor]:
        small, large = iter(self._copies), iter(self.large)
        return [next(small if is_small else large) for is_small in self._is_small]


class KeptTree(NamedTuple):
    """Any state."""

    kept: Tree
    large: list[torch.Tensor]
    devices: set[torch.device]

    @classmethod
    def of(cls, tree: Tree, what: str) -> "KeptTree":
        is_left, large, devices = _rule_for_entry(tree.leaves.values()), [], set()

        def keep(tensor: torch.Tensor) -> torch.Tensor:
            devices.add(tensor.device)
            if not is_left(tensor):
                return kinds.copy_of(tensor)
            large.append(tensor)
            return tensor

        return cls(Tree(copied(tree.leaves, what, keep), tree.layout), large, devices)

    def tree(self) -> Tree:
        return self.kept


class KeptWeights:
    """An entry that is a module, or a dict or a list of tensors, such as an average of the weights.

    Taking its state anew at each step would cost more than all the rest of a mark. So it is taken
    once, and kept for as long as the entry holds the same tensors.
    """

    def __init__(self, entry: Any, state: Any, model: Model | None) -> None:
        self._entry, self._model, self._members = entry, model, _members(entry, model)
        self._keys = [*entry] if isinstance(entry, dict) else None
        self._live = trees.split(state)
        self._values = [*self._live.leaves.values()]
        self._tensors = KeptTensors(self._values, _rule_for_entry(self._values))

    @classmethod
    def of(cls, entry: Any) -> "KeptWeights | None":
        if type(entry) in (dict, list):
            values = _members(entry, None)
            is_flat = values and all(isinstance(it, torch.Tensor) for it in values)
            is_named = type(entry) is list or all(type(key) is str for key in entry)
            return cls(entry, entry, None) if is_flat and is_named else None
        if not isinstance(entry, nn.Module) or not compat.has_plain_state_dict(entry):
            return None
        try:
            model = Model(entry)
        except CheckpointError:
            return None
        return cls(entry, entry.state_dict(keep_vars=True), model) if model.is_current() else None

    def refill(self, entry: Any) -> bool:
        """Returns False if the entry has other tensors now."""
        if entry is not self._entry or (self._model is not None and not self._model.is_current()):
            return False
        members = _members(entry, self._model)
        if len(members) != len(self._members) or not all(map(operator.is_, members, self._members)):
            return False
        if self._keys is not None and self._keys != [*entry]:
            return False
        self._tensors = self._tensors.refilled(self._values)
        return True

    @property
    def large(self) -> list[torch.Tensor]:
        return self._tensors.large

    @property
    def devices(self) -> set[torch.device]:
        return self._tensors.devices

    def tree(self) -> Tree:
        kept = self._tensors.in_order()
        kept = kept if self._model is None else [it.detach() for it in kept]
        return Tree(dict(zip(self._live.leaves, kept, strict=True)), self._live.layout)


KeptEntry = KeptTree | KeptWeights


def _members(entry: Any, model: Model | None) -> list[Any]:
    """Of a module only the buffers, since its map watches the rest."""
    if model is not None:
        return model.live_buffers()
    return [*(entry.values() if isinstance(entry, dict) else entry)]
