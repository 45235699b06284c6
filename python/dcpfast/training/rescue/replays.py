"""Notices an update that ran no optimizer hook, as when a CUDA graph is replayed.

Such a step leaves its gradients in place, just as one that accumulates them does. Only the values
tell the two apart, so a few weights and their optimizer's state are sampled at every step.
"""

import itertools
import operator
import weakref
from collections.abc import Container
from typing import Any, NamedTuple

import torch

from dcpfast._compat import version_of
from dcpfast._tensors import kinds
from dcpfast._tensors.samples import Sampler, Samples
from dcpfast.training.state.wrapping import holders_of

_WEIGHTS = 4
_LAYOUT = operator.attrgetter("device", "dtype", "shape")


class _Stamp(NamedTuple):
    """Tells whether Python has replaced a gradient or written to it."""

    storage: "weakref.ref[torch.UntypedStorage]"
    """torch cannot swap a tensor that has a weak reference of its own."""
    version: int


class _Look(NamedTuple):
    """One optimizer's chosen weights at the end of a step."""

    layouts: list[Any]
    sampler: Sampler
    samples: Samples
    """Of the weights, and then of their state."""
    versions: int
    gradients: list[_Stamp | None]
    states: list[Any]
    """Each weight's entry in the optimizer's table. A load replaces those."""


class _Change(NamedTuple):
    before: _Look
    after: _Look
    weights_count: bool
    """Whether a change of the weights alone is an update."""

    def is_an_update(self) -> bool:
        before, after = (it.sampler.bytes_by_array(it.samples) for it in (self.before, self.after))
        changed, gradients = [*map(operator.ne, before, after)], self.after.gradients
        if any(changed[len(gradients) :]):
            return True
        trained = [*itertools.compress(changed, gradients)]
        return self.weights_count and 2 * sum(trained) > len(trained)


class Evidence(NamedTuple):
    """What one step did to each of the model's optimizers that has gradients."""

    changes: list[_Change]

    @property
    def is_on_host(self) -> bool:
        return all(sample.is_cpu for it in self.changes for sample in it.after.samples)

    def shows_an_update(self) -> bool:
        """The host waits for the current streams, which must follow the step."""
        return all(map(_Change.is_an_update, self.changes))


class ReplayWatch:
    """Watches one optimizer. It holds a few of its weights, and not the optimizer."""

    def __init__(self, optimizer: Any, unfit: Container[int]) -> None:
        """`unfit` has the ids of the weights that a forward is known to write to."""
        trained = [it for it in holders_of(optimizer) if it.requires_grad and id(it) not in unfit]
        # An update may be too small to show in a norm's weights, which start at 1.
        trained = [it for it in trained if it.dim() > 1] or trained
        self._chosen = trained[:: -(-len(trained) // _WEIGHTS) or 1]
        self._before: _Look | None = None
        self.has_seen_a_replay = False
        """Whether a step on a device has had gradients that Python did not touch."""
        self._after = self._look(optimizer, None)

    def end_step(self, optimizer: Any) -> None:
        self._before, self._after = before, after = self._after, self._look(optimizer, self._after)
        if before and after and any(after.gradients) and not after.samples[0].is_cpu:
            self.has_seen_a_replay |= all(map(_is_same, before.gradients, after.gradients))

    def change(self, optimizer: Any, has_run_hooks: bool) -> _Change | None:
        """Returns None if the last step's two ends cannot be compared."""
        before, after = self._before, self._after
        if before is None or after is None or before.layouts != after.layouts:
            return None
        pairs = zip(before.states, after.states, strict=True)
        if any(old and old is not new for old, new in pairs):
            return None
        # A forward may write to weights too. So if Python has run a backward in this step, the
        # weights count only for an optimizer that has shown no other way of updating them.
        is_replay = all(map(_is_same, before.gradients, after.gradients))
        is_silent = not has_run_hooks and not any(after.states)
        is_plausible = before.versions == after.versions or isinstance(optimizer, torch.optim.SGD)
        return _Change(before, after, is_replay or (is_silent and is_plausible))

    def _look(self, optimizer: Any, last: _Look | None) -> _Look | None:
        found = [(it, array) for it in self._chosen if (array := _first_array(it)) is not None]
        if not found:
            return None
        holders, tensors = map(list, zip(*found, strict=True))
        states = [optimizer.state.get(holder) for holder in holders]
        for state in states:
            values = state.values() if isinstance(state, dict) else ()
            moment = next((it for it in values if isinstance(it, torch.Tensor) and it.dim()), None)
            if moment is not None and (array := _first_array(moment)) is not None:
                tensors.append(array)
        layouts = [*map(_LAYOUT, tensors)]
        sampler = last.sampler if last and last.layouts == layouts else Sampler(tensors)
        try:
            samples = sampler.take(tensors)
        except RuntimeError:
            # Offloading has freed a tensor's memory.
            return None
        gradients = [_stamp_of(holder.grad) for holder in holders]
        states = [state if isinstance(state, dict) else None for state in states]
        return _Look(layouts, sampler, samples, sum(map(version_of, holders)), gradients, states)


def _stamp_of(gradient: torch.Tensor | None) -> _Stamp | None:
    if gradient is None or (array := _first_array(gradient)) is None:
        return None
    return _Stamp(weakref.ref(array.untyped_storage()), version_of(gradient) + version_of(array))


def _is_same(old: _Stamp | None, new: _Stamp | None) -> bool:
    if old is None or new is None:
        return old is new
    return old.storage() is new.storage() and old.version == new.version


def _first_array(tensor: torch.Tensor) -> torch.Tensor | None:
    if type(tensor) in kinds.PLAIN_TYPES and tensor.layout is torch.strided:
        return tensor if tensor.numel() and not tensor.is_meta else None
    leaves = (it for it in kinds.leaves(tensor) if kinds.is_array(it))
    return next((it for it in leaves if it.numel() and not it.is_meta), None)
