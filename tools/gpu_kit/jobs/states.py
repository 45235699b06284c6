"""Reads a rank's part of a run, with no help from dcpfast."""

import hashlib

import torch
from torch.distributed.tensor import DTensor


def digest(model, optimizer):
    """Of the weights and the optimizer's state. A run that has diverged would prove nothing."""
    tensors = list(model.parameters())
    for param in (param for group in optimizer.param_groups for param in group["params"]):
        # FSDP1 keeps state for an empty shard or not, depending on how it was loaded.
        state = optimizer.state.get(param, {}) if param.numel() else {}
        tensors += [state[field] for field in sorted(state)]
    total = hashlib.sha256()
    for tensor in tensors:
        local = (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach().cpu()
        assert local.isfinite().all(), "the run has diverged"
        total.update(bytes(local.flatten().view(torch.uint8).tolist()))
    return total.hexdigest()
