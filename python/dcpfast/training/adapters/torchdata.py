"""Saves and resumes torchdata's `StatefulDataLoader` with no effect on the random generators.

A loader draws a seed whenever it makes an iterator. Its `state_dict` makes one if there is none,
and a resumed loader makes one in the middle of an epoch. The uninterrupted run does neither.
"""

import contextlib
import functools
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from dcpfast.training.state.user_state import is_stateful, statefuls

_MOST_LOADERS = 256
_DRAW_ANEW = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


def loaders_in(*tables: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the loaders among the Stateful objects of `state` or `per_rank`, or held by one."""
    module = sys.modules.get("torchdata.stateful_dataloader")
    if module is None:
        return {}
    found = {}
    for path, stateful in (pair for table in tables for pair in statefuls(dict(table))):
        is_holder = not isinstance(stateful, torch.nn.Module | module.StatefulDataLoader)
        for names, candidate in [((), stateful), *(_attributes(stateful) if is_holder else ())]:
            if isinstance(candidate, module.StatefulDataLoader):
                found[".".join(map(str, [*path, *names]))] = candidate
    return found


def _attributes(holder: object) -> Iterator[tuple[tuple[object, ...], Any]]:
    """Also yields the items of one that is a short list or dict, such as one loader per split."""
    for name, attribute in getattr(holder, "__dict__", {}).items():
        yield (name,), attribute
        if isinstance(attribute, dict | list | tuple) and len(attribute) <= _MOST_LOADERS:
            items = attribute.items() if isinstance(attribute, dict) else enumerate(attribute)
            yield from (((name, key), inner) for key, inner in items)


@contextlib.contextmanager
def left_unstarted(loaders: dict[str, Any]) -> Iterator[None]:
    """In the block, a loader with no iterator gives the state that it was loaded with, if any."""
    idle = [loader for loader in loaders.values() if loader._iterator is None]
    for loader in idle:
        loader._iterator = types.SimpleNamespace(state_dict=(loader.next_iter_state or {}).copy)
    try:
        yield
    finally:
        for loader in idle:
            loader._iterator = None


def _sampler_of(loader: Any) -> Any:
    return getattr(loader.batch_sampler, "sampler", loader.sampler)


def _generators(loaders: dict[str, Any]) -> dict[str, torch.Generator]:
    found = {name: loader.generator for name, loader in loaders.items()}
    for name, loader in loaders.items():
        found[f"{name}.sampler"] = getattr(_sampler_of(loader), "generator", None)
    return {
        name: generator
        for name, generator in found.items()
        if isinstance(generator, torch.Generator)
    }


def generator_states(loaders: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Returns the states of the loaders' own generators, which their state dicts may leave out."""
    return {name: generator.get_state() for name, generator in _generators(loaders).items()}


def resume(loaders: dict[str, Any], states: dict[str, torch.Tensor]) -> list[str]:
    """Call it after their `load_state_dict`. Returns a warning for each that cannot be exact."""
    for name, generator in _generators(loaders).items():
        if name in states:
            generator.set_state(states[name])
    pending = {
        name: loader for name, loader in loaders.items() if loader.next_iter_state is not None
    }
    for loader in pending.values():
        vars(loader)["_get_iterator"] = functools.partial(_first_iterator, loader)
    return [
        f"the {type(sampler).__name__} of {name!r} saves no state, so the rest of this epoch is a "
        "new draw. Use shuffle=True, or a sampler that is Stateful or is seeded by set_epoch"
        for name, loader in pending.items()
        if isinstance(sampler := _sampler_of(loader), _DRAW_ANEW)
        and not is_stateful(sampler)
        and not loader.next_iter_state.get("_iterator_finished")
    ]


def _first_iterator(loader: Any) -> Any:
    """It cannot be made at the load, since the job may still call `set_epoch` on the sampler."""
    del vars(loader)["_get_iterator"]
    states = [
        (generator, generator.get_state())
        for generator in (torch.default_generator, loader.generator)
        if generator
    ]
    iterator = loader._get_iterator()
    for generator, state in states:
        generator.set_state(state)
    return iterator
