"""Memory for a tensor that has an element for each of a parameter's: a moment, or a gradient."""

import functools

import torch

from dcpfast._compat import DTensor
from dcpfast._compat.dtensor import local_or_same, local_tensor, sharding_of
from dcpfast._tensors import kinds
from dcpfast._tensors.shards import sole_shard
from dcpfast.training.load.allocation import Wanted, has_order, in_order
from dcpfast.training.load.context import LoadContext
from dcpfast.training.load.model import ModelLoad
from dcpfast.training.state.model.parameters import Parameter


class Elementwise:
    def __init__(self, context: LoadContext, weights: ModelLoad) -> None:
        self._entries, self._weights = context.saved.entries, weights

    @functools.cached_property
    def _claimed(self) -> set[int]:
        """Where the tensors start that are filled already."""
        holders = (parameter.holder for parameter in self._weights.model.parameters)
        return {*map(_address, local_or_same(holders))}

    def is_claimed(self, tensor: torch.Tensor) -> bool:
        address = _address(*local_or_same([tensor]))
        return bool(address) and address in self._claimed

    def is_loaded(self, parameter: Parameter) -> bool:
        """A weight that was left as it was has no use for what belonged to the saved one."""
        model, keys = self._weights.model, self._weights.keys
        if not keys.keys().isdisjoint(parameter.names):
            return True
        return not any(name in model.weights or name in model.masters for name in parameter.names)

    def allocate(
        self, parameter: Parameter, made: dict[str, torch.Tensor], field: str, wanted: Wanted
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The members of a flat parameter share what has been `made`. Each gets a view."""
        if (tensor := made.get(field)) is None:
            dtype = self._dtype(parameter, wanted.dtype)
            if not self._claim(parameter, tensor := wanted.live, dtype, wanted):
                tensor = parameter.new_state(dtype)
                if wanted.order and parameter.member is None:
                    tensor = in_order(tensor, wanted.order)
            made[field] = tensor
        assert tensor is not None
        return tensor, parameter.view_of(tensor)

    def _dtype(self, parameter: Parameter, saved: torch.dtype) -> torch.dtype:
        """What had its parameter's dtype follows it. Anything else keeps its own."""
        if saved is (dtype := parameter.holder.dtype):
            return saved
        weights = (self._entries.get(self._weights.keys.get(name, "")) for name in parameter.names)
        return dtype if any(weight and weight.dtype == saved for weight in weights) else saved

    def _claim(
        self, parameter: Parameter, live: torch.Tensor | None, dtype: torch.dtype, wanted: Wanted
    ) -> bool:
        """Takes the live tensor if it will do, so that nothing is ever held twice."""
        holder = parameter.holder
        if live is None or live is holder or type(local := sole_shard(live)) is not torch.Tensor:
            return False
        own = local_tensor(holder) if isinstance(holder, DTensor) else holder
        if (local.dtype, local.layout, local.device) != (dtype, torch.strided, own.device):
            return False
        if not parameter.fits(live) or not is_cut_like(live, holder):
            return False
        if wanted.order:
            if not has_order(local, wanted.order):
                return False
        elif parameter.member is None and local.stride() != own.stride():
            return False
        if (address := local.data_ptr()) in self._claimed and local.numel():
            return False
        self._claimed.add(address)
        return True


def _address(tensor: torch.Tensor) -> int:
    is_plain = type(tensor) in kinds.PLAIN_TYPES and tensor.layout is torch.strided
    return tensor.data_ptr() if is_plain and tensor.numel() else 0


def is_cut_like(tensor: torch.Tensor, holder: torch.Tensor) -> bool:
    if not isinstance(tensor, DTensor) or not isinstance(holder, DTensor):
        return isinstance(tensor, DTensor) == isinstance(holder, DTensor)
    if sharding_of(tensor) == sharding_of(holder):
        return True
    return (tensor.device_mesh, tensor.placements) == (holder.device_mesh, holder.placements)
