"""An optimizer's state and settings, by the names of the model's parameters."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from dcpfast._compat import DTensor
from dcpfast.errors import CheckpointError
from dcpfast.training._state import trees
from dcpfast.training._state.model import Model, Parameter, listed

Optimizers = Optimizer | Sequence[Optimizer] | None
MEMBERSHIP = ("params", "param_names")
"""The entries of a group that are not settings."""


class NamedOptimizer:
    """An optimizer, and the parameters of each of its groups."""

    def __init__(self, optimizer: Optimizer, model: Model) -> None:
        self.optimizer = optimizer
        self.holders = [holder for group in optimizer.param_groups for holder in group["params"]]
        strangers = [holder for holder in self.holders if not model.held_by(holder)]
        if strangers:
            raise CheckpointError(
                f"{len(strangers)} of the optimizer's {len(self.holders)} parameters are not the "
                f"model's (the first has shape {list(strangers[0].shape)}). Wrapping a model, or "
                "to_empty, can replace its parameters: build the optimizer after that. If it also "
                "trains another module, pass both as the model, in one nn.ModuleDict"
            )
        self.groups: list[list[Parameter]] = [
            [parameter for holder in group["params"] for parameter in model.held_by(holder)]
            for group in optimizer.param_groups
        ]
        self._model = model

    def take(self) -> tuple[dict[str, trees.Tree], list[dict[str, Any]], dict[str, Any]]:
        """Its state by parameter, its groups, and whatever else its state dict has.

        Unlike `get_state_dict`, this never steps it.
        """
        packed = self.optimizer.state_dict()
        holders = dict(zip(_members(packed), self.holders, strict=True))
        states = {}
        for number, holder in holders.items():
            if state := packed["state"].get(number):
                for parameter in self._model.held_by(holder):
                    if not parameter.is_elsewhere:
                        describe = functools.partial(_describe, parameter)
                        states[parameter.names[0]] = trees.split(state, describe)
        groups = [
            group | {"params": [parameter.names[0] for parameter in parameters]}
            for group, parameters in zip(packed["param_groups"], self.groups, strict=True)
        ]
        return states, groups, extras_of(packed)


def list_optimizers(optimizers: Optimizers) -> list[Optimizer]:
    return [] if optimizers is None else listed(optimizers, Optimizer, "optimizer")


def name_optimizers(optimizers: Optimizers, model: Model) -> list[NamedOptimizer]:
    all_named = [NamedOptimizer(optimizer, model) for optimizer in list_optimizers(optimizers)]
    owners: dict[str, tuple[NamedOptimizer, Parameter]] = {}
    for optimizer in all_named:
        for parameter in (parameter for group in optimizer.groups for parameter in group):
            name = parameter.names[0]
            if owners.setdefault(name, (optimizer, parameter)) != (optimizer, parameter):
                raise CheckpointError(
                    f"two optimizers train {name!r}, but a checkpoint has one state for each "
                    "parameter. Save each optimizer in a checkpoint of its own",
                    key=name,
                )
    return all_named


def extras_of(packed: dict[str, Any]) -> dict[str, Any]:
    """What a state dict has that belongs to no parameter and no group."""
    members = set(_members(packed))
    extras = {key: value for key, value in packed.items() if key not in ("state", "param_groups")}
    loose = {key: value for key, value in packed["state"].items() if key not in members}
    return extras | {"state": loose} if loose else extras


def _members(packed: dict[str, Any]) -> list[Any]:
    return [member for group in packed["param_groups"] for member in group["params"]]


def _describe(parameter: Parameter, state: torch.Tensor) -> tuple[torch.Tensor, str | None]:
    """A load takes a scalar for plain and all else for distributed, unless a note says not."""
    if state.is_sparse:
        return trees.as_it_is(state)
    if isinstance(parameter.holder, DTensor):
        if isinstance(state, DTensor):
            return _reduced(state), None if state.dim() else "distributed"
        return state, "plain" if state.dim() else None
    if parameter.fits(state):
        return parameter.view_of(state), None
    return state, "plain" if state.dim() and state.shape == parameter.shape else None


def _reduced(state: DTensor) -> DTensor:
    if any(placement.is_partial() for placement in state.placements):
        raise CheckpointError(
            "the optimizer's state has a DTensor whose reduction is pending (a Partial placement), "
            "which no checkpoint can hold. Have the optimizer redistribute it"
        )
    return state
