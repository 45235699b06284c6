"""The gradients of a run. One that no update has used is state, and is saved."""

from typing import Any

import torch
from torch.optim import Optimizer

from dcpfast import _names
from dcpfast._tensors.digest import digests_of
from dcpfast.errors import CheckpointError
from dcpfast.training.state import trees, usage, wrapping
from dcpfast.training.state.model.mapping import Model
from dcpfast.training.state.model.parameters import Parameter
from dcpfast.training.state.run import Run
from dcpfast.training.state.usage import Gradients, Stamps, gradients_of, stamps_of
from dcpfast.training.state.user_state import statefuls

ARE_HIDDEN = (
    "FSDP holds gradients that it has not reduced (no_sync), and no checkpoint can have those. "
    "Save after the update, or after a backward that is synchronized"
)


def parameters_of(run: Run, model: Model) -> dict[str, Parameter]:
    """Returns all whose gradients are the run's, by the names under which those are saved.

    They are the model's, and any other that an optimizer in `state` or `per_rank` trains.
    """
    found = {parameter.names[0]: parameter for parameter in model.parameters}
    for path, entry in statefuls({"state": dict(run.state), "per_rank": dict(run.per_rank)}):
        within = (inner for inner in wrapping.all_within(entry) if isinstance(inner, Optimizer))
        params = dict.fromkeys(param for inner in within for param in wrapping.params_of(inner))
        for number, param in enumerate(params):
            if not model.held_by(param):
                name = trees.key_of((*path, number))
                found[name] = Parameter([name], param)
    return found


def unused_now(run: Run, model: Model, present: Gradients) -> Gradients:
    """For a save that no `Checkpointer.step()` has preceded. It raises unless it can tell."""
    if not (present and run.has_optimizers()) or not (unused := usage.unused_among(present)):
        return {}
    optimizers = run.all_optimizers()
    watched = _trained_by([*filter(usage.is_watched, optimizers)])
    # The optimizer of a master weight reads the gradient of the model's own with no hook.
    trained = unused.keys() if model.masters else unused.keys() & _trained_by(optimizers)
    doubtful = [*(trained - watched)]
    digests = digests_of([unused[number] for number in doubtful])
    if numbers := {number for number, digest in zip(doubtful, digests, strict=True) if digest}:
        params = parameters_of(run, model).items()
        names = [name for name, param in params if id(param.holder) in numbers]
        raise CheckpointError(
            f"nothing was saved: {_names.listed(names, 3)} has a gradient, and it is not known "
            "whether an update has used it. The optimizer trains master weights, runs inside a "
            "graph, or was made before dcpfast was imported. Save after the update and after "
            "zero_grad(). To save in the middle of an accumulation, use a Checkpointer",
            key=names[0],
        )
    return unused


def _trained_by(optimizers: list[Any]) -> set[int]:
    return {id(param) for optimizer in optimizers for param in wrapping.params_of(optimizer)}


class GradientWatch:
    """Tells which gradients a step has left unused. It keeps none of them alive."""

    def __init__(self) -> None:
        self._used: Stamps = {}
        self._through_masters: dict[int, Stamps] = {}
        self._left: Stamps = {}
        self._watched: set[int] = set()

    def note_update(
        self, optimizer: Optimizer, used: Stamps, run: Run, model: Model | None
    ) -> None:
        """It may be any optimizer of the process."""
        self._used.update(used)
        if model is None or not model.masters:
            return
        masters, optimizers = set(map(id, model.master_tensors().values())), run.all_optimizers()
        trainers = [id(one) for one in optimizers if masters & _trained_by([one])]
        if id(optimizer) in trainers:
            trained = _trained_by(optimizers)
            weights = (p.holder for p in model.parameters if id(p.holder) not in trained)
            self._through_masters[id(optimizer)] = stamps = stamps_of(gradients_of(weights))
            # Nothing says which optimizer has a weight's master, so all must have stepped.
            seen = [self._through_masters.get(trainer, {}) for trainer in trainers]
            self._used.update(
                (number, stamp)
                for number, stamp in stamps.items()
                if all(theirs.get(number) == stamp for theirs in seen)
            )

    def end_step(self, params: list[torch.Tensor]) -> tuple[Gradients, Gradients]:
        """Returns all, and those that have changed since their update or had none in this step."""
        gradients, used, self._used = gradients_of(params), self._used, {}
        self._left = {n: stamp for n, stamp in stamps_of(gradients).items() if used.get(n) != stamp}
        self._watched = set(map(id, params))
        return gradients, {number: gradients[number] for number in self._left}

    def unused(self, present: Gradients) -> Gradients:
        """Returns what is still there of those that the last step left."""
        left = {number: present[number] for number in present.keys() & self._left.keys()}
        changed = [left[n] for n, stamp in stamps_of(left).items() if stamp != self._left[n]]
        # zero_grad(set_to_none=False) changes them too.
        if any(digests_of(changed)):
            raise CheckpointError(
                "Checkpointer.save was called in the middle of a training step: a backward has run "
                "since the last Checkpointer.step(). Call that first"
            )
        return left | {number: present[number] for number in present.keys() - self._watched}
