"""The checkpoint that a load reads, in any format that the core opens."""
