"""The gradients of a run. One that no update has used is state, and is saved."""

import contextlib
import operator
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from dcpfast._compat import version_of
from dcpfast._tensors.digest import arrays_of_all, digests_of
from dcpfast.errors import CheckpointError
from dcpfast.training.state import trees, wrapping
from dcpfast.training.state.model.mapping import Model
from dcpfast.training.state.model.parameters import Parameter
from dcpfast.training.state.run import Run
from dcpfast.training.state.user_state import statefuls

ARE_HIDDEN = (
    "FSDP holds gradients that it has not reduced (no_sync), and no checkpoint can have those. "
    "Save after the update, or after a backward that is synchronized"
)
Gradients = dict[int, torch.Tensor]
"""By the ids of the tensors that they are the gradients of."""
_GRADIENT = operator.attrgetter("grad")


def parameters_of(run: Run, model: Model) -> dict[str, Parameter]:
    """Returns all whose gradients are the run's, by the names under which those are saved.

    They are the model's, and any other that an optimizer in `state` or `per_rank` trains.
    """
    found = {parameter.names[0]: parameter for parameter in model.parameters}
    for path, entry in statefuls({"state": dict(run.state), "per_rank": dict(run.per_rank)}):
        within = (inner for inner in wrapping.all_within(entry) if isinstance(inner, Optimizer))
        params = dict.fromkeys(param for inner in within for param in wrapping.holders_of(inner))
        for number, param in enumerate(params):
            if not model.held_by(param):
                name = trees.key_of((*path, number))
                found[name] = Parameter([name], param)
    return found


def gradients_of(params: Iterable[torch.Tensor]) -> Gradients:
    params = [*params]
    pairs = zip(map(id, params), map(_GRADIENT, params), strict=True)
    return {number: gradient for number, gradient in pairs if gradient is not None}


class GradientWatch:
    """Tells which gradients a step has left unused. It keeps none of them alive."""

    def __init__(self) -> None:
        self._used: dict[int, Any] = {}
        self._left: dict[int, Any] = {}
        self._watched: set[int] = set()

    def note_update(self, optimizer: Optimizer) -> None:
        """It may be any optimizer of the process. Under `torch.func`, a tensor has no storage."""
        with contextlib.suppress(NotImplementedError):
            self._used.update(_stamps(gradients_of(wrapping.holders_of(optimizer))))

    def end_step(self, params: list[torch.Tensor]) -> Gradients:
        """Returns those that have changed since their update, or that had none in this step."""
        gradients, used, self._used = gradients_of(params), self._used, {}
        self._left = {n: stamp for n, stamp in _stamps(gradients) if used.get(n) != stamp}
        self._watched = set(map(id, params))
        return {number: gradients[number] for number in self._left}

    def unused(self, present: Gradients) -> Gradients:
        """Returns what is still there of those that the last step left."""
        left = {number: present[number] for number in present.keys() & self._left.keys()}
        changed = [left[n] for n, stamp in _stamps(left) if stamp != self._left[n]]
        # zero_grad(set_to_none=False) changes them too.
        if any(digests_of(changed)):
            raise CheckpointError(
                "Checkpointer.save was called in the middle of a training step: a backward has run "
                "since the last Checkpointer.step(). Call that first"
            )
        return left | {number: present[number] for number in present.keys() - self._watched}


def _stamps(gradients: Gradients) -> Iterator[tuple[int, Any]]:
    """A stamp changes when Python replaces a gradient or writes to it.

    It refers to the storage, since torch cannot swap a tensor that has a weak reference.
    """
    for number, gradient in gradients.items():
        is_plain = type(gradient) is torch.Tensor and gradient.layout is torch.strided
        array = gradient if is_plain else arrays_of_all([gradient])[0][-1]
        yield (
            number,
            (weakref.ref(array.untyped_storage()), version_of(gradient), version_of(array)),
        )
