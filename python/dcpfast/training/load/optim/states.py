"""Allocates each parameter's optimizer state, as it was saved and as the parameter is sharded."""

import functools
from typing import Any

import torch

from dcpfast._compat import DTensor
from dcpfast._tensors.digest import digest_of
from dcpfast.errors import CheckpointError
from dcpfast.training.adapters import low_bit
from dcpfast.training.load.allocation import Wanted, in_order, new_tensor
from dcpfast.training.load.context import LoadContext
from dcpfast.training.load.optim.elementwise import Elementwise, is_cut_like
from dcpfast.training.load.optim.groups import SavedGroups
from dcpfast.training.state import schema
from dcpfast.training.state.model.mapping import Model
from dcpfast.training.state.model.parameters import Parameter
from dcpfast.training.state.optimizers import extent_of

# torch's own `load_state_dict` sets this field apart: it is never cast, and may stay on the host.
_STEP = "step"


class StatePlanner:
    def __init__(
        self,
        context: LoadContext,
        model: Model,
        elementwise: Elementwise,
        groups: SavedGroups,
        key: str,
    ) -> None:
        self._context, self._model, self._elementwise = context, model, elementwise
        self._groups, self._key = groups, key
        saved, copies = context.saved, context.copies
        self._keys: dict[Parameter, str] = {}
        for parameter, member in groups.members.items():
            source = copies.of_item(f"{key}.state.{member}", parameter.is_sharded)
            if saved.leaves(source) and not copies.is_only_others(source):
                self._keys[parameter] = source
        usual = f"{key}.state"
        own = (source for source in self._keys.values() if not source.startswith(usual))
        saved.prefetch([usual, schema.layout(usual), *own])
        saved.examine((source, parameter.holder) for parameter, source in self._keys.items())

    def plan(self, holder: torch.Tensor, live: Any, step_on_device: bool) -> Any:
        """Returns the state of one of an optimizer's parameters, or None if it has none."""
        context, parameters = self._context, self._model.held_by(holder)
        stateful = [p for p in parameters if p in self._keys and self._elementwise.is_loaded(p)]
        if not stateful and schema.HAS_FLAT_STATES in context.saved.entries:
            return self._plan_flat_state(parameters)
        if not stateful:
            context.report.fresh += (parameter.names[0] for parameter in parameters)
            return None
        key = self._keys[stateful[0]]
        if not context.copies.has_own and context.copies.was_divided(key):
            context.misfits.mismatched[key] = (
                "divided among the ranks by the optimizer itself, and cannot be resharded. Load "
                "it with the world size that saved it"
            )
            return None
        context.report.optimizer_states += len(parameters)
        if len(parameters) > 1:
            self._check_alike(parameters, stateful)
        elif parameters[0].is_elsewhere and not parameters[0].is_flat:
            return None
        made: dict[str, torch.Tensor] = {}
        for parameter in parameters:
            allocate = functools.partial(self._allocate, parameter, made, step_on_device)
            state = context.tree(self._keys[parameter], live, allocate)
        return state

    def _plan_flat_state(self, parameters: list[Parameter]) -> Any:
        """Under FSDP1, quantized state was saved as each rank's flat shard."""
        context = self._context
        if not (present := [parameter for parameter in parameters if not parameter.is_elsewhere]):
            return None
        name = present[0].names[0]
        if (key := context.copies.private(f"{schema.FLAT_STATES}.{name}")) is not None:
            if (whole := context.tree(key, None))["members"] == extent_of(present):
                context.report.optimizer_states += len(parameters)
                return whole["state"]
        elif self._flat_names.isdisjoint(parameter.names[0] for parameter in parameters):
            context.report.fresh += (parameter.names[0] for parameter in parameters)
            return None
        context.misfits.mismatched[f"{self._key}.state.{name}"] = (
            "saved quantized, on FSDP1's flat shards, and cannot be resharded. Load "
            "it with the world size and the wrapping that saved it"
        )
        return None

    @functools.cached_property
    def _flat_names(self) -> set[str]:
        saved, roots = self._context.saved, self._context.copies.of_each_rank(schema.FLAT_STATES)
        keys = [key for root in roots for key in saved.under(root) if key.endswith(".members")]
        saved.prefetch(keys)
        return {member[0] for key in keys for member in saved.value(key)}

    def _allocate(
        self,
        parameter: Parameter,
        made: dict[str, torch.Tensor],
        step_on_device: bool,
        wanted: Wanted,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        key, shape, dtype, live, note, order = wanted
        field, holder = key[len(self._keys[parameter]) + 1 :], parameter.holder
        if isinstance(live, DTensor) and not is_cut_like(live, holder) and live.shape == shape:
            # The optimizer has chosen a mesh or placements of its own.
            return (tensor := new_tensor(wanted)), tensor
        if note != "plain" and self._is_elementwise(parameter, field, shape):
            return self._elementwise.allocate(parameter, made, field, wanted)
        if self._groups.is_by_index and not _could_be_of(parameter, field, shape):
            self._context.misfits.mismatched[key] = (
                f"saved as {list(shape)}, but by its position it is the state of "
                f"{parameter.names[0]!r}, which is {list(parameter.shape)}"
            )
        if isinstance(holder, DTensor) and (note == "distributed" or (shape and note != "plain")):
            is_alike = isinstance(live, DTensor) and live.shape == shape
            tensor = new_tensor(wanted) if is_alike else holder.new_zeros(shape, dtype=dtype)
        else:
            device = "cpu" if field == _STEP and not step_on_device else holder.device
            tensor = torch.empty(shape, dtype=dtype, device=device)
        return (tensor := in_order(tensor, order) if order else tensor), tensor

    def _is_elementwise(self, parameter: Parameter, field: str, shape: torch.Size) -> bool:
        return shape == parameter.shape and (bool(shape) or field not in self._scalar_fields)

    @functools.cached_property
    def _scalar_fields(self) -> set[str]:
        """Every field of a scalar parameter is a scalar. The other parameters show which count."""
        saved, fields = self._context.saved, {_STEP}
        for parameter, root in self._keys.items():
            for key in saved.under(root) if parameter.shape else ():
                if (entry := saved.entries[key]) is not None and not entry.shape:
                    fields.add(key[len(root) + 1 :])
        return fields

    def _check_alike(self, members: list[Parameter], stateful: list[Parameter]) -> None:
        """FSDP1's flat parameter has one state, so its members must have the same fields."""
        odd = [member for member in members if member not in stateful]
        if not odd:
            first = self._outline(members[0])
            odd = [member for member in members[1:] if self._outline(member) != first]
        if odd:
            raise CheckpointError(
                f"{self._context.saved.path}: {odd[0].names[0]!r} and {stateful[0].names[0]!r} are "
                "in one flat parameter, but their optimizer states are at different steps, or one "
                "has none. Wrap the model with use_orig_params=True",
                str(self._context.saved.path),
            )

    def _outline(self, parameter: Parameter) -> dict[str, bytes | None]:
        """By field, a digest of what is not elementwise."""
        saved, root = self._context.saved, self._keys[parameter]
        outline: dict[str, bytes | None] = {}
        for key in saved.leaves(root):
            field, entry = key[len(root) + 1 :], saved.tensor_entry(key)
            is_elementwise = entry and self._is_elementwise(parameter, field, entry.shape)
            outline[field] = None if is_elementwise else digest_of(self._context.tree_now(key))
        return outline


def _could_be_of(parameter: Parameter, field: str, shape: torch.Size) -> bool:
    """Whether it is a scalar, a statistic of the parameter's rows or columns, or a quantizer's."""
    whole = parameter.shape
    if low_bit.is_quantizer_field(field) or shape.numel() == 1:
        return True
    if len(shape) == len(whole):
        return all(size in (1, full) for size, full in zip(shape, whole, strict=True))
    return shape in (whole[:-1], whole[:-2] + whole[-1:])
