"""Adapts `_io` to the plans, the metadata and the results of `torch.distributed.checkpoint`."""
