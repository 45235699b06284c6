"""One parameter of a model, also where FSDP1 has made it a member of a flat one."""

import dataclasses

import torch

from dcpfast._compat import fsdp
from dcpfast._tensors import kinds
from dcpfast.training.state.model.flat import boxed


@dataclasses.dataclass(eq=False)
class Parameter:
    names: list[str]
    """Several if it is tied."""
    holder: torch.Tensor
    """What an optimizer is given: the parameter, or the flat one that it is a member of."""
    unit: fsdp.Unit | None = None
    member: fsdp.Member | None = None

    @property
    def shape(self) -> torch.Size:
        return self.holder.shape if self.member is None else self.member.shape

    @property
    def is_flat(self) -> bool:
        return self.member is not None and self.member.original is None

    @property
    def may_have_replicas(self) -> bool:
        placements = getattr(self.holder, "placements", ())
        return not self.is_sharded or any(placement.is_replicate() for placement in placements)

    @property
    def is_sharded(self) -> bool:
        return self.member is not None or kinds.is_distributed(self.holder)

    @property
    def is_elsewhere(self) -> bool:
        """Whether FSDP1 has put all of it on other ranks."""
        return self.member is not None and not self.member.elements and self.shape.numel() > 0

    def tensor(self) -> torch.Tensor:
        if self.unit is None or self.member is None:
            return self.holder
        return boxed(self.member, self.unit.shard(), self.member.position)

    def fits(self, state: torch.Tensor) -> bool:
        """Whether a tensor of optimizer state has an element for each of the holder's."""
        if self.unit is None or self.member is None:
            return state.shape == self.holder.shape
        if self.is_flat:
            return state.shape == self.unit.shard().shape
        count = len(self.member.elements)
        is_whole = state.shape == self.shape and state.numel() == count
        return state.dim() > 0 and (state.shape == (count,) or is_whole)

    def new_state(self, dtype: torch.dtype) -> torch.Tensor:
        """A tensor that fits."""
        if self.unit is not None and self.is_flat:
            # The padding between and after the members is in no checkpoint.
            return torch.zeros_like(self.unit.shard(), dtype=dtype)
        return kinds.empty_like(self.holder, dtype)

    def view_of(self, state: torch.Tensor) -> torch.Tensor:
        """This parameter's part of a tensor that fits, in the parameter's own shape."""
        if self.member is None or state.dim() > 1:
            return state
        position = self.member.position if self.is_flat else 0
        return boxed(self.member, state.detach(), position)
