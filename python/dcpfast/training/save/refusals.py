"""Finds what a save writes and a load with the default options would refuse."""

import collections
from typing import Any

import torch

from dcpfast import _names
from dcpfast._pickles import refused_name
from dcpfast._tensors import kinds
from dcpfast._tensors.shards import sole_shard


def refusals_in(values: dict[str, Any]) -> list[str]:
    """Returns a warning for each class, which names the keys and the remedy."""
    keys = collections.defaultdict(list)
    of_subclasses: dict[type, str | None] = {}
    for key, value in values.items():
        names = []
        if not isinstance(value, torch.Tensor):
            names = [refused_name(value)]
        elif type(sole_shard(value)) not in kinds.PLAIN_TYPES:
            for local in kinds.local_tensors(value):
                if type(local) not in of_subclasses:
                    of_subclasses[type(local)] = refused_name(
                        kinds.with_leaves(local, lambda it: it)
                    )
                names.append(of_subclasses[type(local)])
        for name in filter(None, set(names)):
            keys[name].append(key)
    return [
        f"{_names.listed(holders, 3)} was saved, but holds a {name}, which a load refuses by "
        "default because it could run code. Save plain values or a Stateful in its place, or allow "
        "the class with torch.serialization.add_safe_globals, or load with weights_only=False"
        for name, holders in keys.items()
    ]
