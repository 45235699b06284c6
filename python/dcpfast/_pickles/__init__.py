"""Unpickles the `torch.save` archives of values and of tensors that are not plain.

`policy` says what a pickle may do, from the rules for `stdlib`, `classes`, `ndarrays` and
`tensors`. `unpickler` holds a load to the policy, and `trial` runs it on what is being saved.
"""

from dcpfast._pickles.loading import unpickled, unpickled_chunk
from dcpfast._pickles.trial import refused_name

__all__ = ["refused_name", "unpickled", "unpickled_chunk"]
