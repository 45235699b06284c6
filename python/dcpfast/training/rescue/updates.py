"""Watches the optimizers' steps, to know where in a step training is."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from dcpfast._tensors import devices
from dcpfast.training.rescue.gradients import GradientWatch
from dcpfast.training.state import wrapping
from dcpfast.training.state.model.mapping import Model
from dcpfast.training.state.run import Run


class OptimizerSteps:
    """Counts the steps of the run's optimizers, and of any other that has one of its parameters.

    Only these hooks reveal an interrupted step. Adam's `step` and tensor versions do not.

    Attributes:
        gate: A rescue holds this lock, and an optimizer's step waits for it.
        begun: How many optimizer steps have begun.
        unfinished: How many of them have not ended.
        captured: How many of them were captured into a graph, and not run.
    """

    def __init__(self, on_update: Callable[[], None]) -> None:
        self.gate = threading.Lock()
        self.begun = self.unfinished = self.captured = 0
        self.gradients = GradientWatch()
        self._on_update = on_update
        self._wait_for_gate: Callable[[], None] = lambda: None
        self._hooks: list[Any] = []

    @property
    def model(self) -> Model:
        return self.gradients.model

    @model.setter
    def model(self, model: Model) -> None:
        self.gradients.model = model

    @property
    def uses_graphs(self) -> bool:
        return self.captured > 0 or self.gradients.has_seen_a_replay

    def attach(self, run: Run, model: Model, wait_for_gate: Callable[[], None]) -> None:
        self.model, self._wait_for_gate = model, wait_for_gate
        # A rescue that hangs keeps the old gate.
        self.gate, self.unfinished = threading.Lock(), 0
        given = wrapping.all_optimizers(run.optimizer)
        for optimizer in given + run.optimizers_in_entries():
            if isinstance(optimizer, Optimizer) and not wrapping.inner_optimizers(optimizer):
                self.gradients.add(optimizer, optimizer in given or self._trains_model(optimizer))
        self.gradients.watch_for_replays()
        # A compiled step would run the hooks only when it is traced.
        self._hooks = [
            register_optimizer_step_pre_hook(torch.compiler.disable(self._begin)),
            register_optimizer_step_post_hook(torch.compiler.disable(self._finish)),
        ]

    def detach(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self.gradients.stop_probing()
        self._wait_for_gate = lambda: None

    def _trains_model(self, optimizer: Optimizer) -> bool:
        return any(map(self.model.held_by, wrapping.holders_of(optimizer)))

    def _begin(self, optimizer: Optimizer, *_: Any) -> None:
        if optimizer not in self.gradients and self._trains_model(optimizer):
            self.gradients.add(optimizer, is_the_models=True)
        if optimizer in self.gradients and self.gradients.is_the_models(optimizer):
            self._wait_for_gate()
            self.begun += 1
            self.unfinished += 1
            self.captured += devices.is_capturing()
            self._on_update()

    def _finish(self, optimizer: Optimizer, *_: Any) -> None:
        if optimizer in self.gradients:
            self.unfinished -= self.gradients.is_the_models(optimizer)
            self.gradients.note_update(optimizer)
