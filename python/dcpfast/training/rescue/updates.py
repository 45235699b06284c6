"""Watches the optimizers' steps, to know where in a step training is."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from dcpfast._tensors import devices
from dcpfast._tensors.staging.late import LateCopies
from dcpfast.training.state import wrapping
from dcpfast.training.state.contents import RunMap
from dcpfast.training.state.gradients import GradientWatch

# Two hooks serve all. A finalizer cannot remove one, since it may run while torch calls the hooks.
_open: "weakref.WeakSet[Updates]" = weakref.WeakSet()
_hooks: list[Any] = []


class Updates:
    """Counts the steps of the run's optimizers, and of any other that has one of its parameters.

    Only these hooks reveal an interrupted step. Adam's `step` and tensor versions do not.

    Attributes:
        gate: A rescue holds this lock, and an optimizer's step waits for it.
        begun: How many optimizer steps have begun.
        unfinished: How many of them have not ended.
        late: The copies that an optimizer's step must wait for, on their device.
        can_wait: Whether the next update is likely to run a hook. A graph's replay would not wait.
        before_update: Is called before each, inside a `with` block.
    """

    def __init__(self, run_map: RunMap) -> None:
        self.gate, self.gradients = threading.Lock(), GradientWatch()
        self.begun = self.unfinished = self._begun_by_last_step = 0
        self.late: LateCopies | None = None
        self.can_wait = self._has_captured = False
        self.before_update: Callable[[], None] | None = None
        self._map = run_map
        self._own: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        _open.add(self)
        if not _hooks:
            # A compiled step would run the hooks only when it is traced.
            _hooks.append(register_optimizer_step_pre_hook(torch.compiler.disable(_begin)))
            _hooks.append(register_optimizer_step_post_hook(torch.compiler.disable(_finish)))

    def begin_block(self, before_update: Callable[[], None]) -> None:
        # A rescue that hangs keeps the old gate.
        self.gate, self.unfinished, self.before_update = threading.Lock(), 0, before_update

    def end_block(self) -> None:
        self.before_update = None

    def end_step(self) -> None:
        self.can_wait = self.begun != self._begun_by_last_step and not self._has_captured
        self._begun_by_last_step = self.begun

    def close(self) -> None:
        _open.discard(self)
        while _hooks and not _open:
            _hooks.pop().remove()

    def note_begin(self, optimizer: Optimizer) -> None:
        # A capture cannot wait for work outside it.
        if self.late is not None and not devices.is_capturing():
            self.late.enqueued().hold_back_current_streams()
        if optimizer in self._own or self._trains_the_model(optimizer):
            self._own.add(optimizer)
            if self.before_update is not None:
                self.before_update()
            self.begun += 1
            self.unfinished += 1
            self._has_captured |= devices.is_capturing()

    def note_finish(self, optimizer: Optimizer) -> None:
        self.unfinished -= optimizer in self._own
        # A wrapper may only be accumulating, but ZeRO has had other ranks use the other gradients.
        has_updated = not wrapping.inner_optimizers(optimizer) or wrapping.partition_of(optimizer)
        if has_updated and not devices.is_capturing():
            self.gradients.note_update(optimizer)

    def _trains_the_model(self, optimizer: Optimizer) -> bool:
        """Outside a block the model may not have been mapped, and a hook must not do that."""
        if optimizer in wrapping.all_optimizers(self._map.run.optimizer):
            return True
        params = wrapping.holders_of(optimizer) if self.before_update else ()
        return any(self._map.model.held_by(param) for param in params)


def _begin(optimizer: Optimizer, *_: Any) -> None:
    for updates in [*_open]:
        updates.note_begin(optimizer)


def _finish(optimizer: Optimizer, *_: Any) -> None:
    for updates in [*_open]:
        updates.note_finish(optimizer)
