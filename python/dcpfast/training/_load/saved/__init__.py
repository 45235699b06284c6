"""The checkpoint that a load reads: a DCP folder, or a `torch.save` file."""
