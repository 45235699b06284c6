"""Makes torchdata's `StatefulDataLoader` resume with no effect on the random generators.

A loader draws a seed whenever it makes an iterator. A resumed one makes its iterator in the middle
of an epoch, where the run that saved it drew nothing.
"""

import sys
from collections.abc import Mapping
from typing import Any

import torch

from dcpfast.training._state.user_state import statefuls


def loaders_in(*tables: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the loaders among the Stateful objects of `state` or `per_rank`, or held by one."""
    module = sys.modules.get("torchdata.stateful_dataloader")
    if module is None:
        return {}
    found = {}
    for path, stateful in (it for table in tables for it in statefuls(dict(table))):
        for name, candidate in [("", stateful), *getattr(stateful, "__dict__", {}).items()]:
            if isinstance(candidate, module.StatefulDataLoader):
                found[".".join(map(str, [*path, name]))] = candidate
    return found


def generator_states(loaders: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Returns the states of the loaders' own generators, which their state dicts leave out."""
    return {name: it.generator.get_state() for name, it in loaders.items() if it.generator}


def resume_without_drawing(loader: Any, generator_state: torch.Tensor | None) -> None:
    """Has the loader put the generators back once it has made its first iterator.

    The iterator cannot be made now, since the job may still call `set_epoch` on the sampler.
    """

    def first_iterator() -> Any:
        del vars(loader)["_get_iterator"]
        state = torch.get_rng_state()
        iterator = loader._get_iterator()
        torch.set_rng_state(state)
        if generator_state is not None and loader.generator is not None:
            loader.generator.set_state(generator_state)
        return iterator

    if getattr(loader, "next_iter_state", None) is not None:
        vars(loader)["_get_iterator"] = first_iterator
