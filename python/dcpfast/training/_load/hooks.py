"""Asks a model's load hooks what they make of saved keys that do not fit, and changes nothing.

The hooks run on shallow copies of the modules, whose tensors are on the meta device. A key that a
hook only renames is then read in place. Any other key that a hook takes is read whole, and the
hooks run again on its values.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from dcpfast._compat import modules as compat
from dcpfast.training._state import schema
from dcpfast.training._state.model import Model


@dataclasses.dataclass
class Answer:
    renames: dict[str, str] = dataclasses.field(default_factory=dict)
    """For each of the model's names, the offered key whose tensor it gets."""
    computed: dict[str, torch.Tensor] = dataclasses.field(default_factory=dict)
    """By the model's name, the values that a hook made."""
    excused: set[str] = dataclasses.field(default_factory=set)
    """The names that a hook leaves as they are."""
    taken: set[str] = dataclasses.field(default_factory=set)
    """The offered keys that were not unexpected."""
    attributes: list[tuple[nn.Module, str, Any]] = dataclasses.field(default_factory=list)
    """What the hooks assigned to their modules."""
    failed: list[str] = dataclasses.field(default_factory=list)
    """The prefixes of the modules whose hooks raised."""


def has_hooks(model: Model) -> bool:
    return any(compat.has_custom_loading(it) for found in model.modules.values() for it in found)


def ask_hooks(
    model: Model,
    tensors: dict[str, torch.Tensor],
    offered: dict[str, Any],
    unfit: set[str],
    read: Callable[[str], torch.Tensor],
) -> Answer:
    """`offered` has the saved tensors on the meta device. `read` reads one of the `unfit` keys."""
    answer = _run_hooks(model, tensors, offered)
    renamed, failed = set(answer.renames.values()), tuple(answer.failed)
    wanted = [
        key
        for key in unfit - renamed
        if isinstance(offered[key], torch.Tensor)
        and (key in answer.taken or key.startswith(failed))
    ]
    return _run_hooks(model, tensors, offered | {k: read(k) for k in wanted}) if wanted else answer


def _run_hooks(model: Model, tensors: dict[str, torch.Tensor], offered: dict[str, Any]) -> Answer:
    stand_ins: dict[str, dict[str, torch.Tensor]] = {prefix: {} for prefix in model.modules}
    for name, tensor in tensors.items():
        prefix, _, leaf = name.rpartition(".")
        stand_in = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        stand_ins.get(prefix, {})[leaf] = stand_in
    own = {id(it): stand_ins[prefix] for prefix, found in model.modules.items() for it in found}
    twins = compat.Twins(own)
    sources = {
        id(it.untyped_storage()): key
        for key, it in offered.items()
        if isinstance(it, torch.Tensor) and it.is_meta
    }
    answer, states = Answer(taken=set(offered)), {"": dict(offered)}
    for prefix, modules in model.modules.items():
        start = schema.joined(prefix, "")
        if prefix:
            above = states.get(prefix.rpartition(".")[0], offered)
            states[prefix] = {key: it for key, it in above.items() if key.startswith(start)}
        for module in modules:
            twin, outcome = twins.of(module), None
            before = dict(vars(twin))
            # A hook may need values, which the first run does not have.
            with contextlib.suppress(Exception):
                outcome = compat.load_own_state(twin, states[prefix], start)
            if outcome is None:
                answer.failed.append(start)
                answer.taken -= {key for key in offered if key.startswith(start)}
                continue
            answer.taken -= set(outcome.unexpected)
            changed = (it for it in vars(twin).items() if before.get(it[0], ...) is not it[1])
            answer.attributes += ((module, *it) for it in changed if not _is_meta(it[1]))
            for leaf, stand_in in stand_ins[prefix].items():
                given, name = getattr(twin, leaf, None), start + leaf
                if name not in outcome.missing and isinstance(given, torch.Tensor):
                    _note(answer, name, stand_in, given, sources, offered)
    return answer


def _note(
    answer: Answer,
    name: str,
    stand_in: torch.Tensor,
    given: torch.Tensor,
    sources: dict[int, str],
    offered: dict[str, Any],
) -> None:
    storage = given.untyped_storage()
    if given.shape != stand_in.shape:
        return
    if not given.is_meta:
        answer.computed[name] = given.detach()
    elif storage is stand_in.untyped_storage():
        answer.excused.add(name)
    elif (key := sources.get(id(storage))) is not None:
        source = offered[key]
        if (source.shape, source.stride()) == (given.shape, given.stride()):
            answer.renames[name] = key


def _is_meta(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_meta
