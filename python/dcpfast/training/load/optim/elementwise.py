"""Memory for a tensor that has an element for each of a parameter's: a moment, or a gradient."""

import functools

import torch

from dcpfast._compat import DTensor
from dcpfast._tensors import kinds
from dcpfast._tensors.shards import sole_shard
from dcpfast.training.load.allocation import Wanted, has_order, in_order, order_of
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
        return {
            leaf.data_ptr()
            for holder in holders
            for leaf in kinds.leaves(holder)
            if kinds.is_array(leaf)
        }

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
        if live is None or type(live) is not (
            DTensor if isinstance(holder, DTensor) else torch.Tensor
        ):
            return False
        local = sole_shard(live)
        if local is None or not kinds.is_array(local) or not parameter.fits(live):
            return False
        if (local.dtype, local.device) != (dtype, holder.device) or not is_cut_like(live, holder):
            return False
        if parameter.member is None and not has_order(local, wanted.order or order_of(holder)):
            return False
        if (address := local.data_ptr()) in self._claimed and (local.numel() or live is holder):
            return False
        self._claimed.add(address)
        return True


def is_cut_like(tensor: torch.Tensor, holder: torch.Tensor) -> bool:
    if not isinstance(tensor, DTensor) or not isinstance(holder, DTensor):
        return isinstance(tensor, DTensor) == isinstance(holder, DTensor)
    mesh, own = tensor.device_mesh, holder.device_mesh
    return (mesh is own or mesh == own) and tensor.placements == holder.placements
