"""An optimizer's state and settings, by the names of the model's parameters."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from dcpfast._compat import DTensor
from dcpfast.errors import CheckpointError
from dcpfast.training._state import low_bit, schema, trees, wrapping
from dcpfast.training._state.model.mapping import Model
from dcpfast.training._state.model.parameters import Parameter
from dcpfast.training._state.trees import Tree

Optimizers = Optimizer | Sequence[Optimizer] | None
Settings = dict[str, Any]
MEMBERSHIP = ("params", "param_names")
"""The entries of a group that are not settings."""


@dataclasses.dataclass(eq=False)
class NamedOptimizer:
    """An optimizer, and the parameters that it trains itself.

    An optimizer that holds others is one of these, and each of the others is another.
    """

    optimizer: Any
    keeper: Any
    """The one that has the state: `optimizer`, or this rank's partition of it under ZeRO."""
    inner: list[Any]
    """The optimizers within it, if it is a wrapper."""
    number: int
    """Its position among the wrappers, or among the optimizers that are none."""
    holders: dict[int, list[torch.Tensor]]
    """By the position of the group. A wrapper lacks what the optimizers within it train."""
    groups: list[list[Parameter]] = dataclasses.field(default_factory=list)
    """The parameters of `holders`."""

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [self.optimizer.param_groups[position] for position in self.holders]

    @property
    def extras_key(self) -> str:
        return (schema.wrapper_extras if self.inner else schema.optimizer_extras)(self.number)

    @property
    def field(self) -> str:
        """The field of an inner optimizer's state in which a wrapper's own state is saved."""
        return f"{schema.WRAPPER_FIELD}{self.number}"

    def own_table(self) -> Any:
        """Returns a wrapper's state by parameter, unless that is an inner optimizer's."""
        table = getattr(self.optimizer, "state", None)
        is_shared = any(table is getattr(inner, "state", None) for inner in self.inner)
        return None if is_shared or not isinstance(table, Mapping) else table

    def unshared_groups(self) -> dict[int, dict[str, Any]]:
        """Returns a wrapper's groups that only mirror those of the optimizers within it."""
        shared = {id(group) for inner in self.inner for group in wrapping.groups_of(inner)}
        groups = enumerate(wrapping.groups_of(self.optimizer))
        return {n: g for n, g in groups if id(g) not in shared and n not in self.holders}


def name_optimizers(
    optimizers: Optimizers, model: Model, opens_all: bool = True
) -> list[NamedOptimizer]:
    """Also tells the model of master weights. A wrapper comes after the optimizers within it.

    Without `opens_all`, a wrapper whose state dict has the usual form counts as one optimizer.
    """
    named: list[NamedOptimizer] = []
    for optimizer in wrapping.list_optimizers(optimizers):
        parts = _parts_of(optimizer)
        is_doubtful = len(parts) > 1 and not (opens_all and _can_name(parts, model))
        if is_doubtful and wrapping.has_standard_state_dict(optimizer):
            parts = [_whole(optimizer, optimizer)]
        named += parts
    model.adopt_masters(_holders(named))
    counters = itertools.count(), itertools.count()
    owners: dict[str, tuple[NamedOptimizer, Parameter]] = {}
    for it in named:
        _check_no_strangers(_holders([it]), model)
        it.number = next(counters[bool(it.inner)])
        it.groups = [
            [parameter for holder in holders for parameter in model.held_by(holder)]
            for holders in it.holders.values()
        ]
        for parameter in itertools.chain(*it.groups):
            name = parameter.names[0]
            if owners.setdefault(name, (it, parameter)) != (it, parameter):
                raise CheckpointError(
                    f"two optimizers train {name!r}, but a checkpoint has one state for each "
                    "parameter. Save each optimizer in a checkpoint of its own",
                    key=name,
                )
    return named


def _parts_of(outermost: Any) -> list[NamedOptimizer]:
    parts: list[NamedOptimizer] = []
    for optimizer in wrapping.all_within(outermost):
        inner = [
            p for p in parts if any(p.optimizer is it for it in wrapping.all_within(optimizer))
        ]
        if (partition := wrapping.partition_of(optimizer)) is not None or not inner:
            parts = [part for part in parts if part not in inner]
            parts.append(_whole(optimizer, optimizer if partition is None else partition))
            continue
        trained, holders = set(_holders(inner)), {}
        for position, group in enumerate(wrapping.groups_of(optimizer)):
            if own := [holder for holder in group["params"] if holder not in trained]:
                holders[position] = own
        within = [part.optimizer for part in inner]
        parts.append(NamedOptimizer(optimizer, optimizer, within, 0, holders))
    return parts


def _whole(optimizer: Any, keeper: Any) -> NamedOptimizer:
    holders = {n: list(group["params"]) for n, group in enumerate(optimizer.param_groups)}
    return NamedOptimizer(optimizer, keeper, [], 0, holders)


def _holders(named: list[NamedOptimizer]) -> list[torch.Tensor]:
    return [holder for it in named for holders in it.holders.values() for holder in holders]


def _can_name(parts: list[NamedOptimizer], model: Model) -> bool:
    holders = _holders(parts)
    is_known = all(map(model.held_by, holders)) or bool(model.masters_among(holders))
    return is_known and len(set(holders)) == len(holders)


def _check_no_strangers(holders: list[torch.Tensor], model: Model) -> None:
    if strangers := [holder for holder in holders if not model.held_by(holder)]:
        raise CheckpointError(
            f"{len(strangers)} of the optimizer's {len(holders)} parameters are not the model's "
            f"(the first has shape {list(strangers[0].shape)}), nor master copies in a wider "
            "dtype. Wrapping a model, or to_empty, can replace its parameters: build the optimizer "
            "after that. If it also trains another module, pass both as the model, in one "
            "nn.ModuleDict"
        )


def settings_now(optimizers: list[Any]) -> dict[int, list[Settings]]:
    """Returns the settings of each group, by the id of its optimizer."""
    return {id(it): [*map(_without_members, wrapping.groups_of(it))] for it in optimizers}


def _without_members(group: dict[str, Any]) -> Settings:
    return {name: value for name, value in group.items() if name != "params"}


class Taken:
    """What a save takes of the optimizers. Unlike `get_state_dict`, this never steps one.

    Attributes:
        states: By the name of the parameter.
        flat_states: The same, for state that is bound to FSDP1's flat shards.
        extras: What belongs to no parameter and no group, by its key.
        keeps_dtypes: For each optimizer that is no wrapper, whether its state dict has the dtypes
            that its live state has.
    """

    def __init__(
        self,
        named: list[NamedOptimizer],
        model: Model,
        marked: dict[int, list[Settings]] | None = None,
    ) -> None:
        """The `marked` settings, from `settings_now`, are taken in place of the present ones."""
        self.states: dict[str, Tree] = {}
        self.flat_states: dict[str, Tree] = {}
        self.groups: list[dict[str, Any]] = []
        self.extras: dict[str, Any] = {}
        self.keeps_dtypes: list[bool] = []
        self._by_holder: dict[torch.Tensor, Any] = {}
        for it in named:
            settings = marked and marked.get(id(it.optimizer))
            if it.inner:
                self._take_wrapper(it, settings or None)
            else:
                self._take(it, settings or None)
        states = list(self._by_holder.values())
        is_flat = model.has_flat_parameters and any(
            low_bit.quantizes_its_state(it.keeper, states) for it in named
        )
        for holder, state in self._by_holder.items():
            present = [p for p in model.held_by(holder) if not p.is_elsewhere]
            if is_flat and present and present[0].member is not None:
                whole = {"members": extent_of(present), "state": state}
                self.flat_states[present[0].names[0]] = trees.split(whole)
                continue
            for parameter in present:
                describe = functools.partial(_describe, parameter)
                self.states[parameter.names[0]] = trees.split(state, describe)

    def _take(self, named: NamedOptimizer, marked: list[Settings] | None) -> None:
        keeper = named.keeper
        packed = keeper.state_dict()
        if not isinstance(packed, Mapping) or not {"state", "param_groups"} <= packed.keys():
            raise CheckpointError(
                f"the state dict of a {type(keeper).__name__} has no 'state' and 'param_groups', "
                "and it holds no other optimizer. Pass it as an entry of `state` or `per_rank`"
            )
        holders = dict(zip(_members(packed), wrapping.holders_of(keeper), strict=True))
        states = {holders[n]: it for n, it in packed["state"].items() if it and n in holders}
        self._by_holder |= {
            holder: states[holder] for holder in holders.values() if holder in states
        }
        live = getattr(keeper, "state", {})
        self.keeps_dtypes.append(all(_keeps_dtypes(live.get(h), it) for h, it in states.items()))
        groups = packed["param_groups"] if keeper is named.optimizer else named.param_groups
        self._add_groups(named, groups if marked is None else marked)
        if extras := extras_of(packed):
            self.extras[named.extras_key] = extras

    def _take_wrapper(self, named: NamedOptimizer, marked: list[Settings] | None) -> None:
        table, own = named.own_table() or {}, set(_holders([named]))
        for holder in [holder for holder in table if isinstance(holder, torch.Tensor)]:
            inner = (getattr(it, "state", {}).get(holder) for it in named.inner)
            if (state := table[holder]) is None or any(state is other for other in inner):
                continue
            if holder not in own:
                self._by_holder[holder] = self._by_holder.get(holder, {}) | {named.field: state}
            elif state:
                self._by_holder[holder] = state
        groups = marked or wrapping.groups_of(named.optimizer)
        self._add_groups(named, groups)
        extras = {
            "groups": {
                n: settings_in(groups[n]) for n in named.unshared_groups() if n < len(groups)
            },
            "numbers": wrapping.numbers_of(named.optimizer),
            "state_dict": wrapping.own_state_dict(named.optimizer),
        }
        extras = {
            name: it for name, it in extras.items() if it is not wrapping.NOTHING and it != {}
        }
        if extras:
            self.extras[named.extras_key] = extras

    def _add_groups(self, named: NamedOptimizer, settings: list[Settings]) -> None:
        for position, parameters in zip(named.holders, named.groups, strict=True):
            # A group that was added after the mark is left out.
            if position < len(settings):
                names = [parameter.names[0] for parameter in parameters]
                self.groups.append(settings[position] | {"params": names})


def settings_in(group: dict[str, Any]) -> Settings:
    return {name: value for name, value in group.items() if name not in MEMBERSHIP}


def as_float(setting: Any) -> Any:
    """A weight decay of 0 is one of 0.0."""
    return float(setting) if type(setting) is int else setting


def extent_of(members: list[Parameter]) -> list[list[Any]]:
    """Returns which elements of which parameters a flat tensor of state has, and where."""
    return [
        [p.names[0], p.member.elements.start, p.member.elements.stop, p.member.position, p.is_flat]
        for p in members
        if p.member is not None
    ]


def extras_of(packed: Mapping[str, Any]) -> dict[str, Any]:
    """What a state dict has that belongs to no parameter and no group."""
    members = set(_members(packed))
    extras = {key: value for key, value in packed.items() if key not in ("state", "param_groups")}
    loose = {key: value for key, value in packed["state"].items() if key not in members}
    return extras | {"state": loose} if loose else extras


def _members(packed: Mapping[str, Any]) -> list[Any]:
    return [member for group in packed["param_groups"] for member in group["params"]]


def _keeps_dtypes(live: Any, packed: Any) -> bool:
    if live is packed or not isinstance(live, Mapping) or not isinstance(packed, Mapping):
        return True
    return all(
        getattr(live[field], "dtype", None) == getattr(packed[field], "dtype", None)
        for field in live.keys() & packed.keys()
    )


def _describe(parameter: Parameter, state: torch.Tensor) -> tuple[torch.Tensor, str | None]:
    """A load takes a scalar for plain and all else for distributed, unless a note says not."""
    if state.layout is not torch.strided:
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
