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
from dcpfast.training.state import wrapping
from dcpfast.training.state.contents import RunMap
from dcpfast.training.state.gradients import GradientWatch


class Updates:
    """Counts the steps of the run's optimizers, and of any other that has one of its parameters.

    Only these hooks reveal an interrupted step. Adam's `step` and tensor versions do not.

    Attributes:
        gate: A rescue holds this lock, and an optimizer's step waits for it.
        begun: How many optimizer steps have begun.
        unfinished: How many of them have not ended.
        has_captured: Whether any was captured into a graph, and not run.
    """

    def __init__(self, run_map: RunMap, on_update: Callable[[], None]) -> None:
        self.gate, self.gradients = threading.Lock(), GradientWatch()
        self.begun = self.unfinished = 0
        self.has_captured = False
        self._map, self._on_update = run_map, on_update
        self._counted: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._wait_for_gate: Callable[[], None] = lambda: None
        self._hooks: list[Any] = []

    def attach(self, wait_for_gate: Callable[[], None]) -> None:
        # A rescue that hangs keeps the old gate.
        self.gate, self.unfinished, self._wait_for_gate = threading.Lock(), 0, wait_for_gate
        given = wrapping.all_optimizers(self._map.run.optimizer)
        self._counted.update(one for one in given if not wrapping.inner_optimizers(one))
        # A compiled step would run the hooks only when it is traced.
        self._hooks = [
            register_optimizer_step_pre_hook(torch.compiler.disable(self._begin)),
            register_optimizer_step_post_hook(torch.compiler.disable(self._finish)),
        ]

    def detach(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._wait_for_gate = lambda: None

    def _begin(self, optimizer: Optimizer, *_: Any) -> None:
        if optimizer not in self._counted:
            if not any(map(self._map.model.held_by, wrapping.holders_of(optimizer))):
                return
            self._counted.add(optimizer)
        self._wait_for_gate()
        self.begun += 1
        self.unfinished += 1
        self.has_captured |= devices.is_capturing()
        self._on_update()

    def _finish(self, optimizer: Optimizer, *_: Any) -> None:
        self.unfinished -= optimizer in self._counted
        # A wrapper may only be accumulating, and a capture runs nothing.
        if not (wrapping.inner_optimizers(optimizer) or devices.is_capturing()):
            self.gradients.note_update(optimizer)
