"""Keeps an optimizer's scalars on the host, such as Adam's `step`.

The host changes them as it enqueues an update, long before a device changes the rest of the state.
"""

import itertools
import operator
from collections.abc import Mapping
from typing import Any

import torch

from dcpfast._compat import training as compat
from dcpfast._compat.dtensor import local_or_same
from dcpfast._tensors import kinds
from dcpfast._tensors.digest import digests_of
from dcpfast.errors import CheckpointError
from dcpfast.training.state import wrapping
from dcpfast.training.state.contents import Item


class StepCounts:
    """Attributes:

    are_kept: Whether all that a save takes of the optimizers is a copy, or is among what a mark can
        compare. Anything else may show an update that the arrays do not.
    """

    @torch.no_grad()
    def __init__(self, optimizers: list[Any], values: list[Any], are_wanted: bool) -> None:
        """`values` is the present `state_of` the optimizers."""
        self._optimizers = optimizers
        is_torchs = are_wanted and all(map(compat.has_torchs_state_dict, optimizers))
        self._is_count = _which_are_counts(values) if is_torchs else None
        self.are_kept = self._is_count is not None
        counts = [*itertools.compress(values, self._is_count or ())]
        self._copies = torch.stack(counts) if counts else torch.empty(0, device="cpu")

    def other_state(self) -> list[Any]:
        """As it is now."""
        values = state_of(self._optimizers)
        if self.are_kept and _which_are_counts(values) != self._is_count:
            raise CheckpointError(
                "the optimizer's state had been changed since Checkpointer.step()"
            )
        return self.others_among(values)

    def others_among(self, values: list[Any]) -> list[Any]:
        if self._is_count is None:
            return values
        return [*itertools.compress(values, map(operator.not_, self._is_count))]

    def digests(self) -> dict[torch.Tensor, int]:
        copies = self._copies.unbind()
        return dict(zip(copies, digests_of(copies), strict=True))

    def put_into(self, items: list[Item]) -> list[Item]:
        """Replaces the live counts with the copies."""
        live = itertools.compress(state_of(self._optimizers), self._is_count or ())
        copies = dict(zip(map(id, live), self._copies.unbind(), strict=True))

        def replaced(item: Item) -> Item:
            leaves = {path: copies.get(id(leaf), leaf) for path, leaf in item.tree.leaves.items()}
            return item._replace(tree=item.tree._replace(leaves=leaves))

        return [*map(replaced, items)]


def _which_are_counts(values: list[Any]) -> list[bool] | None:
    """None unless each value is an array or a scalar of Python's."""
    found = local_or_same(values)
    if not kinds.SCALARS.isdisjoint(map(type, found)):
        found = [value for value in found if type(value) not in kinds.SCALARS]
    if not kinds.are_arrays(found):
        return None
    return [
        type(one) is torch.Tensor and not one.dim() and one.is_cpu and one.dtype is torch.float32
        for one in values
    ]


def state_of(optimizers: list[Any]) -> list[Any]:
    values: list[Any] = []
    for optimizer in optimizers:
        table = getattr(optimizer, "state", None)
        states = [*table.values()] if isinstance(table, Mapping) else []
        is_flat = {dict}.issuperset(map(type, states))
        values += itertools.chain.from_iterable(map(dict.values, states)) if is_flat else states
        if len(optimizers) > 1 and wrapping.inner_optimizers(optimizer):
            values += wrapping.numbers_of(optimizer).values()
    return values
