"""Allocates each parameter's optimizer state, as it was saved and as the parameter is sharded."""

import functools
from typing import Any

import torch

from dcpfast._compat import DTensor
from dcpfast._tensors import kinds
from dcpfast._tensors.shards import sole_shard
from dcpfast.errors import CheckpointError
from dcpfast.training.adapters import low_bit
from dcpfast.training.load.context import LoadContext
from dcpfast.training.load.model import ModelLoad
from dcpfast.training.load.optim.groups import SavedGroups
from dcpfast.training.state import schema
from dcpfast.training.state.digests import digest_of
from dcpfast.training.state.model.mapping import Model
from dcpfast.training.state.model.parameters import Parameter
from dcpfast.training.state.optimizers import extent_of

# Only their names tell these from the state of a parameter that is itself a scalar.
_SCALAR_FIELDS = frozenset({"step", "mu_product", "eta", "mu"})


class StatePlanner:
    def __init__(
        self, context: LoadContext, model: Model, weights: ModelLoad, groups: SavedGroups, key: str
    ) -> None:
        self._context, self._model, self._weights = context, model, weights
        self._groups, self._key = groups, key
        self._loadable = model.weights.keys() | model.masters.keys()
        self._used = {it for p in model.parameters for it in kinds.addresses(p.holder)}
        self._keys = {p: self._source(p, f"{key}.state.{it}") for p, it in groups.members.items()}
        context.saved.prefetch(self._keys.values())
        context.saved.examine(
            (leaf, parameter.holder)
            for parameter, prefix in self._keys.items()
            for leaf in context.saved.leaves(prefix)
        )

    def _source(self, parameter: Parameter, key: str) -> str:
        """A rank's own whole state is of no use for a shard, whose weight is another rank's."""
        own = schema.of_rank(self._context.ranks.rank, key)
        is_sharded = parameter.member is not None or kinds.is_distributed(parameter.holder)
        return key if is_sharded and self._context.saved.leaves(own) else self._context.own_key(key)

    def _has_state(self, parameter: Parameter) -> bool:
        return parameter in self._keys and bool(self._context.saved.leaves(self._keys[parameter]))

    def _plan_flat_state(self, parameters: list[Parameter]) -> Any:
        """Under FSDP1, quantized state was saved as each rank's flat shard."""
        context = self._context
        if not (present := [parameter for parameter in parameters if not parameter.is_elsewhere]):
            return None
        name = present[0].names[0]
        key = schema.flat_state(context.ranks.rank, name)
        if context.is_same_world and context.saved.has(key):
            if (whole := context.tree(key, None))["members"] == extent_of(present):
                context.report.optimizer_states += len(parameters)
                return whole["state"]
        elif self._flat_names.isdisjoint(parameter.names[0] for parameter in parameters):
            context.report.fresh += (parameter.names[0] for parameter in parameters)
            return None
        context.report.mismatched[f"{self._key}.state.{name}"] = (
            "saved quantized, on FSDP1's flat shards, and cannot be resharded. Load "
            "it with the world size and the wrapping that saved it"
        )
        return None

    @functools.cached_property
    def _flat_names(self) -> set[str]:
        saved, marker = self._context.saved, f".{schema.FLAT_STATES}."
        ranks = saved.under(f"{schema.OWN}.ranks")
        keys = [key for key in ranks if marker in key and key.endswith(".members")]
        saved.prefetch(keys)
        return {member[0] for key in keys for member in saved.value(key)}

    def plan(self, holder: torch.Tensor, live: Any, step_on_device: bool) -> Any:
        """Returns the state of one of an optimizer's parameters, or None if it has none."""
        parameters, report = self._model.held_by(holder), self._context.report
        stateful = [p for p in parameters if self._has_state(p) and self._is_loaded(p)]
        if not stateful and schema.HAS_FLAT_STATES in self._context.saved.entries:
            return self._plan_flat_state(parameters)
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
                self._keys[parameter],
                live,
                functools.partial(self._allocate, parameter, shared, step_on_device),
            )
            for parameter in parameters
        ]
        return states[0]

    def _is_loaded(self, parameter: Parameter) -> bool:
        """A weight that was left as it was has no use for the saved one's state."""
        names = [name for name in parameter.names if name in self._loadable]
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
        field, holder = key[len(self._keys[parameter]) + 1 :], parameter.holder
        if _is_elementwise(parameter, field, shape) and note != "plain":
            if field not in shared:
                shared[field] = self._elementwise(parameter, self._dtype(parameter, dtype), live)
            self._context.targets[key] = parameter.view_of(shared[field])
            return shared[field]
        is_plausible = _could_be_of(parameter, shape) or low_bit.is_quantizer_field(field)
        if self._groups.is_by_index and not is_plausible:
            self._context.report.mismatched[key] = (
                f"saved as {list(shape)}, but by its position it is the state of "
                f"{parameter.names[0]!r}, which is {list(parameter.shape)}"
            )
        if isinstance(holder, DTensor) and (note == "distributed" or (shape and note != "plain")):
            is_alike = isinstance(live, DTensor) and live.shape == shape
            return (
                kinds.empty_like(live, dtype) if is_alike else holder.new_zeros(shape, dtype=dtype)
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
            and type(sole_shard(live)) is torch.Tensor
            and (live.dtype, live.device) == (dtype, parameter.holder.device)
            and parameter.fits(live)
        )
        if not is_alike or not self._used.isdisjoint(kinds.addresses(live)):
            return parameter.new_state(dtype)
        self._used.update(kinds.addresses(live))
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
        saved, prefix = self._context.saved, self._keys[parameter]
        outline: dict[str, bytes | None] = {}
        for key in saved.leaves(prefix):
            field, entry = key[len(prefix) + 1 :], saved.tensor_entry(key)
            if entry is None or not _is_elementwise(parameter, field, entry.shape):
                outline[field] = digest_of(self._context.tree_now(key))
            else:
                outline[field] = None
        return outline


def _is_elementwise(parameter: Parameter, field: str, shape: torch.Size) -> bool:
    return shape == parameter.shape and (bool(shape) or field not in _SCALAR_FIELDS)


def _could_be_of(parameter: Parameter, shape: torch.Size) -> bool:
    """Whether it is a scalar, or a statistic of the parameter's rows or columns."""
    whole = parameter.shape
    if len(shape) == len(whole):
        return all(size in (1, full) for size, full in zip(shape, whole, strict=True))
    return not shape or shape in (whole[:-1], whole[:-2] + whole[-1:]) or shape.numel() == 1
