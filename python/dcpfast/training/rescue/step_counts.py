"""Keeps an optimizer's scalars on the host, such as Adam's `step`.

The host changes them as it enqueues an update, long before a device changes the rest of the state.
"""

import itertools
import operator
from collections.abc import Mapping
from typing import Any

import torch

from dcpfast._compat import training as compat
from dcpfast._tensors.digest import digests_of
from dcpfast.errors import CheckpointError
from dcpfast.training.state import wrapping
from dcpfast.training.state.contents import Item


class StepCounts:
    """Attributes:

    are_kept: Whether the copies, the `other_state` and the groups are all that a save takes of the
        optimizers. Any other `state_dict` may show an update in a way that no mark has seen.
    """

    @torch.no_grad()
    def __init__(self, optimizers: list[Any], are_wanted: bool) -> None:
        self._optimizers = optimizers
        self.are_kept = are_wanted and all(map(compat.has_torchs_state_dict, optimizers))
        values = _state_of(optimizers) if self.are_kept else []
        self._is_count = [*map(_is_count, values)]
        counts = [*itertools.compress(values, self._is_count)]
        self._copies = torch.stack(counts) if counts else torch.empty(0, device="cpu")

    def other_state(self) -> list[Any]:
        """As it is now."""
        values = _state_of(self._optimizers)
        if not self.are_kept:
            return values
        if [*map(_is_count, values)] != self._is_count:
            raise CheckpointError(
                "the optimizer's state had been changed since Checkpointer.step()"
            )
        return [*itertools.compress(values, map(operator.not_, self._is_count))]

    def digests(self) -> dict[torch.Tensor, int]:
        copies = self._copies.unbind()
        return dict(zip(copies, digests_of(copies), strict=True))

    def put_into(self, items: list[Item]) -> list[Item]:
        """Replaces the live counts with the copies."""
        live = itertools.compress(_state_of(self._optimizers), self._is_count)
        copies = dict(zip(map(id, live), self._copies.unbind(), strict=True))

        def replaced(item: Item) -> Item:
            leaves = {path: copies.get(id(leaf), leaf) for path, leaf in item.tree.leaves.items()}
            return item._replace(tree=item.tree._replace(leaves=leaves))

        return [*map(replaced, items)]


def _is_count(value: Any) -> bool:
    is_scalar = type(value) is torch.Tensor and not value.dim()
    return is_scalar and value.is_cpu and value.dtype is torch.float32


def _state_of(optimizers: list[Any]) -> list[Any]:
    values: list[Any] = []
    for optimizer in optimizers:
        table = getattr(optimizer, "state", None)
        states = [*table.values()] if isinstance(table, Mapping) else []
        is_flat = {dict}.issuperset(map(type, states))
        values += itertools.chain.from_iterable(map(dict.values, states)) if is_flat else states
        if len(optimizers) > 1 and wrapping.inner_optimizers(optimizer):
            values += wrapping.numbers_of(optimizer).values()
    return values
