"""Watches the optimizer's steps and the gradients, to know where in a step training is."""

import enum
import threading
import weakref
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from dcpfast.training._state.model.mapping import Model


class OptimizerSteps:
    """Counts the steps of every optimizer that has one of the model's parameters.

    Only these hooks reveal an interrupted step. Adam's `step` and tensor versions do not.
    """

    def __init__(self, model: Model, patience: float) -> None:
        self.model = model
        self.begun = self.unfinished = 0
        self.gate = threading.Lock()
        """A rescue holds this lock, and an optimizer step waits up to `patience` seconds for it."""
        self._patience = patience
        self._known: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        # A compiled step would run the hooks only when it is traced.
        self._hooks = (
            register_optimizer_step_pre_hook(torch.compiler.disable(self._begin)),
            register_optimizer_step_post_hook(torch.compiler.disable(self._finish)),
        )

    def _counts(self, optimizer: Optimizer) -> bool:
        holders = (holder for group in optimizer.param_groups for holder in group["params"])
        if optimizer not in self._known and any(map(self.model.held_by, holders)):
            self._known.add(optimizer)
        return optimizer in self._known

    def _begin(self, optimizer: Optimizer, *_: Any) -> None:
        if self._counts(optimizer):
            if self.gate.acquire(timeout=self._patience):
                self.gate.release()
            self.begun += 1
            self.unfinished += 1

    def _finish(self, optimizer: Optimizer, *_: Any) -> None:
        if self._counts(optimizer):
            self.unfinished -= 1

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


class Gradients(enum.IntEnum):
    """The state of the gradients that no update has used. Across ranks, the highest value wins."""

    NONE = 0
    ACCUMULATING = 1
    OVERFLOWED = 2
    """A GradScaler has skipped the update, so they will be dropped."""

    @classmethod
    def of(cls, model: Model) -> "Gradients":
        gradients = model.gradients()
        if not all(gradient.isfinite().all() for gradient in gradients):
            return cls.OVERFLOWED
        return cls.ACCUMULATING if any(gradient.any() for gradient in gradients) else cls.NONE
