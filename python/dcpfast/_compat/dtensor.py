"""The private parts of DTensor."""

import torch
from torch.distributed.tensor import DTensor


def local_tensor(tensor: DTensor) -> torch.Tensor:
    """Returns the local tensor as `to_local()` does, but bypasses autograd."""
    return tensor._local_tensor


def split_factor(placement: object) -> int:
    """Returns how many groups a `_StridedShard` first cuts its dimension into; 1 for a `Shard`."""
    return int(getattr(placement, "split_factor", 1))


def layout_of(tensor: DTensor) -> object:
    """Returns a key that is equal for DTensors with the same sharding, while both are alive."""
    spec = tensor._spec
    return id(spec.mesh), spec.placements, tensor.shape, getattr(spec, "shard_order", None)
