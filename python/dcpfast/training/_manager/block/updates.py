"""Watches the optimizers' steps and the gradients, to know where in a step training is."""

import enum
import operator
import threading
import weakref
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from dcpfast._compat import version_of
from dcpfast._tensors import kinds
from dcpfast.training._state.model.mapping import Model
from dcpfast.training._state.wrapping import holders_of, inner_optimizers

_GRADIENT = operator.attrgetter("grad")


class Gradients(enum.IntEnum):
    """The state of the gradients that no update has used. Across ranks, the highest value wins."""

    NONE = 0
    ACCUMULATING = 1
    OVERFLOWED = 2
    """A GradScaler has skipped the update, so they will be dropped."""

    @classmethod
    def of(cls, gradients: Iterable[torch.Tensor]) -> "Gradients":
        local = (part for gradient in gradients for part in kinds.local_tensors(gradient))
        dense = [it.coalesce().values() if it.is_sparse else kinds.values_of(it) for it in local]
        if not all(gradient.isfinite().all() for gradient in dense):
            return cls.OVERFLOWED
        return cls.ACCUMULATING if any(gradient.any() for gradient in dense) else cls.NONE

    @staticmethod
    def are_all_zero(gradients: list[torch.Tensor]) -> bool:
        """False for those on an accelerator, which the host would have to wait for."""
        return all(it.is_cpu for it in gradients) and Gradients.of(gradients) == Gradients.NONE


class _Watched:
    """An optimizer, and the gradients that its last update saw. It keeps none of them alive."""

    def __init__(self) -> None:
        self.has_stepped = False
        self._seen: dict[int, tuple[weakref.ref[torch.Tensor], int]] = {}

    def note_update(self, gradients: list[torch.Tensor]) -> None:
        self.has_stepped = True
        self._seen = {id(it): (weakref.ref(it), version_of(it)) for it in gradients}

    def has_seen(self, gradient: torch.Tensor) -> bool:
        reference, version = self._seen.get(id(gradient), (None, 0))
        return reference is not None and reference() is gradient and version == version_of(gradient)


class OptimizerSteps:
    """Counts the steps of the run's optimizers, and of any other that has one of its parameters.

    Only these hooks reveal an interrupted step. Adam's `step` and tensor versions do not.

    Attributes:
        gate: A rescue holds this lock, and an optimizer's step waits for it.
        begun: How many optimizer steps have begun.
        unfinished: How many of them have not ended.
    """

    model: Model

    def __init__(self, on_update: Callable[[], None]) -> None:
        self.gate = threading.Lock()
        self.begun = self.unfinished = 0
        self._on_update = on_update
        self._wait_for_gate: Callable[[], None] = lambda: None
        self._watched: weakref.WeakKeyDictionary[Any, _Watched] = weakref.WeakKeyDictionary()
        self._hooks: list[Any] = []
        self._updated: list[Any] = []
        """The optimizers that stepped within the last completed step."""

    def attach(
        self, model: Model, optimizers: list[Any], wait_for_gate: Callable[[], None]
    ) -> None:
        self.model, self._wait_for_gate = model, wait_for_gate
        # A rescue that hangs keeps the old gate.
        self.gate, self.unfinished = threading.Lock(), 0
        for optimizer in optimizers:
            if isinstance(optimizer, Optimizer) and not inner_optimizers(optimizer):
                self._watched.setdefault(optimizer, _Watched())
        # A compiled step would run the hooks only when it is traced.
        self._hooks = [
            register_optimizer_step_pre_hook(torch.compiler.disable(self._begin)),
            register_optimizer_step_post_hook(torch.compiler.disable(self._finish)),
        ]

    def detach(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._wait_for_gate = lambda: None

    def _is_ours(self, optimizer: Optimizer) -> bool:
        if optimizer not in self._watched and any(map(self.model.held_by, holders_of(optimizer))):
            self._watched[optimizer] = _Watched()
        return optimizer in self._watched

    def _begin(self, optimizer: Optimizer, *_: Any) -> None:
        if self._is_ours(optimizer):
            self._wait_for_gate()
            self.begun += 1
            self.unfinished += 1
            self._on_update()

    def _finish(self, optimizer: Optimizer, *_: Any) -> None:
        if self._is_ours(optimizer):
            self.unfinished -= 1
            # A lone optimizer has used every gradient when it steps.
            is_alone = len(self._watched) == 1
            self._watched[optimizer].note_update([] if is_alone else self._gradients_of(optimizer))

    def end_step(self) -> None:
        self._updated = [optimizer for optimizer, it in self._watched.items() if it.has_stepped]
        for optimizer in self._updated:
            self._watched[optimizer].has_stepped = False

    @property
    def had_an_update(self) -> bool:
        return bool(self._updated)

    def unused_gradients(self) -> list[torch.Tensor]:
        """Returns those of the optimizers that did not step, unless an earlier update saw them."""
        if not self._updated:
            return self.model.gradients() if self._watched else []
        if len(self._updated) == len(self._watched):
            return []
        used = {id(it) for optimizer in self._updated for it in holders_of(optimizer)}
        idle = (optimizer for optimizer in self._watched if optimizer not in self._updated)
        unused = [it for optimizer in idle for it in self._unseen_by(optimizer, used)]
        return unused + self.model.unreduced_gradients()

    def late_gradients(self) -> list[torch.Tensor]:
        """Returns those that came after their optimizer's update, within the same step."""
        updated = self._updated if len(self._watched) > 1 else []
        return [it for optimizer in updated for it in self._unseen_by(optimizer, set())]

    def _unseen_by(self, optimizer: Optimizer, left_out: set[int]) -> list[torch.Tensor]:
        watched = self._watched[optimizer]
        return [it for it in self._gradients_of(optimizer, left_out) if not watched.has_seen(it)]

    def _gradients_of(
        self, optimizer: Optimizer, left_out: Container[int] = ()
    ) -> list[torch.Tensor]:
        holders = holders_of(optimizer)
        if self.model.masters:
            # The gradients of master weights accumulate on the model's own.
            trained = {id(it) for other in self._watched for it in holders_of(other)}
            holders += (p.holder for p in self.model.parameters if id(p.holder) not in trained)
        wanted = (holder for holder in holders if id(holder) not in left_out)
        return [gradient for gradient in map(_GRADIENT, wanted) if gradient is not None]
