"""Gives optimizers the state that was saved, and no other. The checkpoint decides what exists."""

import dataclasses
import functools
from typing import Any

import torch
from torch.optim import Optimizer

from dcpfast import _names
from dcpfast._compat import DTensor
from dcpfast._compat import training as compat
from dcpfast.errors import CheckpointError
from dcpfast.training._load.context import LoadContext
from dcpfast.training._load.groups import SavedGroups, Settings, regroup_scheduler
from dcpfast.training._load.model import ModelLoad
from dcpfast.training._state import schema, trees, user_state
from dcpfast.training._state.digests import digest_of
from dcpfast.training._state.model import Model, Parameter
from dcpfast.training._state.optimizers import NamedOptimizer, extras_of

# Only their names tell these from the state of a parameter that is itself a scalar.
_SCALAR_FIELDS = frozenset({"step", "mu_product", "eta", "mu"})


@dataclasses.dataclass
class _Loaded:
    named: NamedOptimizer
    settings: list[Settings | None]
    states: dict[torch.Tensor, Any]
    extras: dict[str, Any]


class OptimizerLoad:
    def __init__(
        self,
        context: LoadContext,
        model: Model,
        weights: ModelLoad,
        optimizers: list[NamedOptimizer],
        key: str,
    ) -> None:
        self._context, self._model, self._weights, self._key = context, model, weights, key
        self._loaded: list[_Loaded] = []
        if not optimizers:
            return
        if not context.saved.has(f"{key}.param_groups"):
            context.report.missing.append(f"{key}.param_groups")
            return
        self._groups = SavedGroups(context, key, model, weights.prefix, optimizers)
        self._check_names()
        self._used = {_address(parameter.holder) for parameter in model.parameters}
        context.saved.prefetch(map(self._state_key, self._groups.members))
        for position, optimizer in enumerate(optimizers):
            if (loaded := self._plan(position, optimizer)) is not None:
                self._loaded.append(loaded)
        trained = {
            parameter for named in optimizers for group in named.groups for parameter in group
        }
        unread = [
            p.names[0] for p in self._groups.members if p not in trained and self._has_state(p)
        ]
        if unread:
            context.warn(
                f"the optimizer state of {_names.listed(unread, 3)} was left unread, since no "
                "optimizer here has the parameter. To keep it, give an optimizer frozen ones too"
            )

    def _check_names(self) -> None:
        """Otherwise every parameter would pass for one that was frozen."""
        if self._groups.members:
            return
        saved = {_names.bare(key) for key in self._context.saved.under(self._weights.prefix)}
        names = self._groups.names
        if not any(schema.joined(self._weights.prefix, _names.bare(n)) in saved for n in names):
            problem = f"saved for parameters that the model lacks: {_names.listed(names, 3)}"
            self._context.report.mismatched[self._key] = problem

    def _state_key(self, parameter: Parameter) -> str:
        return f"{self._key}.state.{self._groups.members[parameter]}"

    def _has_state(self, parameter: Parameter) -> bool:
        if parameter not in self._groups.members:
            return False
        return bool(self._context.saved.leaves(self._state_key(parameter)))

    def _plan(self, position: int, named: NamedOptimizer) -> _Loaded | None:
        """None if it does not fit, and is to be left as it is."""
        context, optimizer = self._context, named.optimizer
        loaded = _Loaded(named, self._groups.settings_of(named), {}, {})
        if named.holders and not any(loaded.settings):
            context.warn(f"optimizer {position} has no parameter that a saved optimizer had")
        # Newer versions of an optimizer add switches, but no hyperparameters.
        needed = [k for k, v in optimizer.defaults.items() if not isinstance(v, bool | None)]
        for saved in loaded.settings:
            if saved and (lacking := [setting for setting in needed if setting not in saved]):
                context.report.mismatched[f"{self._key}.param_groups"] = (
                    f"saved by another kind of optimizer than {type(optimizer).__name__}, with no "
                    f"{_names.listed(lacking)}"
                )
                return None
        for group, saved in zip(optimizer.param_groups, loaded.settings, strict=True):
            settings = group | (saved or {})
            on_device = bool(settings.get("fused") or settings.get("capturable"))
            for holder in group["params"]:
                if state := self._plan_state(holder, optimizer.state.get(holder), on_device):
                    loaded.states[holder] = state
        key = context.own_key(schema.optimizer_extras(position))
        if context.saved.has(key):
            loaded.extras = context.tree(key, None)
        elif context.report.saved_world_size is None and _is_customized(optimizer):
            loaded.extras = self._plan_foreign_extras(optimizer)
        return loaded

    def _plan_foreign_extras(self, optimizer: Optimizer) -> dict[str, Any]:
        extras = extras_of(optimizer.state_dict())
        for name, live in extras.items():
            if name != "state" and self._context.saved.has(f"{self._key}.{name}"):
                extras[name] = self._context.tree(f"{self._key}.{name}", live)
        return extras

    def _plan_state(self, holder: torch.Tensor, live: Any, step_on_device: bool) -> Any:
        parameters, report = self._model.held_by(holder), self._context.report
        stateful = [p for p in parameters if self._has_state(p) and self._is_loaded(p)]
        if not stateful:
            report.fresh += (parameter.names[0] for parameter in parameters)
            return None
        report.optimizer_states += len(parameters)
        if len(parameters) > 1:
            self._check_alike(parameters, stateful)
        elif parameters[0].is_elsewhere and not parameters[0].is_flat:
            return None
        # The members of a flat parameter fill their own parts of the same tensors.
        shared: dict[str, torch.Tensor] = {}
        states = [
            self._context.tree(
                self._state_key(parameter),
                live,
                functools.partial(self._allocate, parameter, shared, step_on_device),
            )
            for parameter in parameters
        ]
        return states[0]

    def _is_loaded(self, parameter: Parameter) -> bool:
        """A weight that was left as it was has no use for the saved one's state."""
        names = [name for name in parameter.names if name in self._model.weights]
        return not names or any(name in self._weights.keys for name in names)

    def _allocate(
        self,
        parameter: Parameter,
        shared: dict[str, torch.Tensor],
        step_on_device: bool,
        key: str,
        shape: torch.Size,
        dtype: torch.dtype,
        note: str | None,
        live: Any,
    ) -> torch.Tensor:
        field, holder = key[len(self._state_key(parameter)) + 1 :], parameter.holder
        if _is_elementwise(parameter, field, shape) and note != "plain":
            if field not in shared:
                shared[field] = self._elementwise(parameter, self._dtype(parameter, dtype), live)
            self._context.targets[key] = parameter.view_of(shared[field])
            return shared[field]
        if self._groups.is_by_index and not _could_be_of(parameter, shape):
            self._context.report.mismatched[key] = (
                f"saved as {list(shape)}, but by its position it is the state of "
                f"{parameter.names[0]!r}, which is {list(parameter.shape)}"
            )
        if isinstance(holder, DTensor) and (note == "distributed" or (shape and note != "plain")):
            is_alike = isinstance(live, DTensor) and live.shape == shape
            return (
                torch.empty_like(live, dtype=dtype)
                if is_alike
                else holder.new_zeros(shape, dtype=dtype)
            )
        on_host = field == "step" and not step_on_device
        return torch.empty(shape, dtype=dtype, device="cpu" if on_host else holder.device)

    def _dtype(self, parameter: Parameter, saved: torch.dtype) -> torch.dtype:
        """State that had its parameter's dtype follows it. Any other keeps its own."""
        keys = (self._weights.keys.get(name, "") for name in parameter.names)
        weights = filter(None, map(self._context.saved.tensor_entry, keys))
        return parameter.holder.dtype if any(w.dtype == saved for w in weights) else saved

    def _elementwise(self, parameter: Parameter, dtype: torch.dtype, live: Any) -> torch.Tensor:
        """The optimizer's own tensor if it will do, so that its state is never held twice."""
        is_alike = (
            type(live) is (DTensor if isinstance(parameter.holder, DTensor) else torch.Tensor)
            and (live.dtype, live.device) == (dtype, parameter.holder.device)
            and parameter.fits(live)
        )
        if not is_alike or _address(live) in self._used:
            return parameter.new_state(dtype)
        self._used.add(_address(live))
        return live  # type: ignore[no-any-return]

    def _check_alike(self, members: list[Parameter], stateful: list[Parameter]) -> None:
        """FSDP1's flat parameter has one state, so its members must have the same fields."""
        odd = [member for member in members if member not in stateful]
        if not odd:
            outlines = [self._outline(member) for member in members]
            odd = [
                m for m, outline in zip(members, outlines, strict=True) if outline != outlines[0]
            ]
        if odd:
            raise CheckpointError(
                f"{self._context.saved.path}: {odd[0].names[0]!r} and {stateful[0].names[0]!r} are "
                "in one flat parameter, but their optimizer states are at different steps, or one "
                "has none. Wrap the model with use_orig_params=True",
                str(self._context.saved.path),
            )

    def _outline(self, parameter: Parameter) -> dict[str, bytes | None]:
        """By field, a digest of what is not elementwise."""
        saved, prefix = self._context.saved, self._state_key(parameter)
        outline: dict[str, bytes | None] = {}
        for key in saved.leaves(prefix):
            field, entry = key[len(prefix) + 1 :], saved.tensor_entry(key)
            if entry is None or not _is_elementwise(parameter, field, entry.shape):
                outline[field] = digest_of(self._context.tree_now(key))
            else:
                outline[field] = None
        return outline

    def regroup(self, scheduler: Any, saved: Any) -> None:
        """A scheduler knows groups only by their positions."""
        for loaded in self._loaded:
            if getattr(scheduler, "optimizer", None) is loaded.named.optimizer:
                numbers = [self._groups.number_of(group) for group in loaded.named.groups]
                live = scheduler.state_dict()
                regroup_scheduler(saved, live, numbers, len(self._groups.groups))
                self._check_base_rates(saved, loaded)

    def _check_base_rates(self, scheduler: Any, loaded: _Loaded) -> None:
        """Groups that were saved by parameter have no positions to go by."""
        rates = [settings.get("initial_lr") for settings in loaded.settings if settings]
        saved = trees.child(scheduler, "base_lrs")
        is_comparable = saved and all(type(rate) is float for rate in (*rates, *saved))
        if not self._groups.groups and is_comparable and saved != rates:
            self._context.warn(
                f"the scheduler's base_lrs, {saved}, are not the groups' initial_lr, {rates}. "
                "If the groups have been reordered, put them back in their saved order"
            )

    def finish(self) -> None:
        for loaded in self._loaded:
            if _is_customized(loaded.named.optimizer):
                _install_by_state_dict(loaded)
            else:
                _install(loaded)


def _is_elementwise(parameter: Parameter, field: str, shape: torch.Size) -> bool:
    return shape == parameter.shape and (bool(shape) or field not in _SCALAR_FIELDS)


def _could_be_of(parameter: Parameter, shape: torch.Size) -> bool:
    """Whether it is a scalar, or a statistic of the parameter's rows or columns."""
    whole = parameter.shape
    if len(shape) == len(whole):
        return all(size in (1, full) for size, full in zip(shape, whole, strict=True))
    return not shape or shape in (whole[:-1], whole[:-2] + whole[-1:]) or shape.numel() == 1


def _address(tensor: torch.Tensor) -> int:
    return compat.local_tensors(tensor)[0].untyped_storage().data_ptr()


def _is_customized(optimizer: Optimizer) -> bool:
    return compat.has_state_dict_hooks(optimizer) or any(
        getattr(getattr(optimizer, method), "__func__", None) is not getattr(Optimizer, method)
        for method in ("state_dict", "load_state_dict")
    )


def _install(loaded: _Loaded) -> None:
    """Not by `load_state_dict`, which casts every tensor to its parameter's dtype, garbles
    strings, and replaces the groups that others refer to."""
    optimizer = loaded.named.optimizer
    for group, settings in zip(optimizer.param_groups, loaded.settings, strict=True):
        _apply(group, settings)
    optimizer.state.clear()
    optimizer.state.update(loaded.states | loaded.extras.get("state", {}))
    # This is where an optimizer upgrades the state of its older versions.
    optimizer.__setstate__({"state": optimizer.state, "param_groups": optimizer.param_groups})


def _install_by_state_dict(loaded: _Loaded) -> None:
    optimizer = loaded.named.optimizer
    numbers = {holder: n for n, holder in enumerate(loaded.named.holders)}
    groups = [g | {"params": [numbers[p] for p in g["params"]]} for g in optimizer.param_groups]
    for group, settings in zip(groups, loaded.settings, strict=True):
        _apply(group, settings)
    states = {numbers[holder]: state for holder, state in loaded.states.items()}
    states |= loaded.extras.get("state", {})
    optimizer.load_state_dict(loaded.extras | {"state": states, "param_groups": groups})


def _apply(group: dict[str, Any], settings: Settings | None) -> None:
    before = dict(group)
    for name, value in (settings or {}).items():
        group[name] = user_state.copied(value, name)
        # A learning rate may be a tensor on the device, for a step that is compiled or captured.
        if isinstance(own := before.get(name), torch.Tensor) and isinstance(value, torch.Tensor):
            group[name] = group[name].to(own.device)
