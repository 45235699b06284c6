"""Fits `_io` to `torch.distributed.checkpoint`: a storage writer, a reader and two planners."""
