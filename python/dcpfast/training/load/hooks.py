"""Asks a model's load hooks what they make of a checkpoint that does not fit, and changes nothing.

The hooks run on shallow copies of the modules, whose tensors are on the meta device. A key that a
hook only renames is then read in place. A key that a hook computes with is read whole, and the
hooks run again on its values. A hook that looks at its module's own tensors gets copies of those.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from dcpfast._compat import modules as compat
from dcpfast._tensors import kinds
from dcpfast.training.state import schema
from dcpfast.training.state.digests import digest_of
from dcpfast.training.state.model.mapping import Model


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
    used: set[str] = dataclasses.field(default_factory=set)
    """The offered keys whose tensors a hook computed with."""
    unanswered: set[str] = dataclasses.field(default_factory=set)
    """The names whose values a hook made from tensors on the meta device."""
    attributes: list[tuple[dict[str, Any], str, Any]] = dataclasses.field(default_factory=list)
    """What the hooks assigned to modules: the table, the name and the value."""
    refusals: dict[str, str] = dataclasses.field(default_factory=dict)
    """By a module's prefix, the error that its hook reported."""
    failed: list[str] = dataclasses.field(default_factory=list)
    """The prefixes of the modules whose hooks raised."""


def has_hooks(model: Model) -> bool:
    return any(compat.has_custom_loading(it) for found in model.modules.values() for it in found)


def with_other_versions(model: Model, saved: dict[str, int]) -> list[str]:
    """Returns the modules that were saved at another version, and may convert what that saved."""
    now = model.module_versions()
    changed = (name for name, version in saved.items() if now.get(name, version) != version)
    return [name for name in changed if any(map(compat.has_custom_loading, model.modules[name]))]


class Hooks:
    def __init__(
        self, model: Model, tensors: dict[str, torch.Tensor], versions: dict[str, int]
    ) -> None:
        """`versions` are the saved ones. A module that is not among them counts as unchanged."""
        self._model, self._tensors = model, tensors
        self._versions = model.module_versions() | versions

    def ask(
        self, offered: dict[str, Any], unfit: set[str], read: Callable[[str], torch.Tensor]
    ) -> Answer:
        """`offered` has the saved tensors on the meta device, and `read` reads one of them."""
        needed: set[str] = set()
        copied: set[str] = set()
        while True:
            # Each run gets new tensors, since a hook may write to them.
            values = {key: read(key) if key in needed else _twin(it) for key, it in offered.items()}
            own = {name: self._stand_in(name, name in copied) for name in self._tensors}
            answer, touched = self._run(values, own)
            unplaced = unfit - set(answer.renames.values())
            kept = (k for k in unplaced if k in answer.taken or k.startswith((*answer.failed,)))
            if wanted := {key for key in (*answer.used, *kept) if _is_meta(values[key])}:
                needed |= wanted
                continue
            # To ask a tensor for its device is no operator, so all of that module's are copied.
            stuck = {_parent(name) for name in answer.unanswered} | set(answer.failed)
            wanted = touched | {name for name in own if _parent(name) in stuck}
            if wanted <= copied:
                return answer
            copied |= wanted

    def _stand_in(self, name: str, with_values: bool) -> torch.Tensor:
        """A sharded tensor's values could be had only by a collective."""
        if with_values and type(tensor := self._tensors[name]) in kinds.PLAIN_TYPES:
            return tensor.detach().to("cpu", copy=True)
        return _on_meta(self._tensors[name])

    def _run(
        self, offered: dict[str, Any], own: dict[str, torch.Tensor]
    ) -> tuple[Answer, set[str]]:
        """Also returns the names of the stand-ins in `own` that a hook computed with."""
        sources, stand_ins = _Sources(offered), _Sources(own)
        answer = Answer(taken=set(offered), used=sources.used)
        with compat.Operands(sources.note_use, stand_ins.note_use):
            given = self._load(offered, own, answer)
        takers: dict[str, torch.Tensor] = {}
        for name, value in given.items():
            if value.shape != own[name].shape:
                continue
            key, live = sources.key_if_unchanged(value), self._tensors[name]
            if key is not None and takers.setdefault(key, live) is live:
                answer.renames[name] = key
            elif key is not None and value.is_meta:
                # A key can be read in place into one tensor only.
                answer.used.add(key)
            elif stand_ins.key_if_unchanged(value) == name and not (
                value.is_meta and name in stand_ins.used
            ):
                answer.excused.add(name)
            elif value.is_meta:
                answer.unanswered.add(name)
            else:
                answer.computed[name] = value.detach()
        return answer, stand_ins.used

    def _load(
        self, offered: dict[str, Any], own: dict[str, torch.Tensor], answer: Answer
    ) -> dict[str, torch.Tensor]:
        """Loads copies of the modules as torch would. Returns the tensors that they end up with."""
        modules, states, given = self._model.modules, {"": dict(offered)}, {}
        by_module: dict[str, dict[str, torch.Tensor]] = {prefix: {} for prefix in modules}
        for name, stand_in in own.items():
            prefix, _, leaf = name.rpartition(".")
            by_module.get(prefix, {})[leaf] = stand_in
        by_child: dict[str, dict[str, dict[str, Any]]] = {}
        twins = compat.Twins({id(it): by_module[at] for at in modules for it in modules[at]})
        for prefix, found in modules.items():
            start = schema.joined(prefix, "")
            if prefix:
                parent, _, name = prefix.rpartition(".")
                if parent not in by_child:
                    above = states.get(parent, offered)
                    by_child[parent] = compat.split_by_child(above, schema.joined(parent, ""))
                states[prefix] = by_child[parent][name]
            for twin in map(twins.of, found):
                outcome, version = None, self._versions[prefix]
                # A hook may need values, which the first run does not have.
                with contextlib.suppress(Exception):
                    outcome = compat.load_own_state(twin, states[prefix], start, version)
                if outcome is None:
                    answer.failed.append(start)
                    answer.taken -= {key for key in offered if key.startswith(start)}
                    continue
                answer.taken -= set(outcome.unexpected)
                if outcome.errors:
                    answer.refusals[start] = outcome.errors[0]
                for leaf in by_module[prefix]:
                    value = getattr(twin, leaf, None)
                    if start + leaf not in outcome.missing and isinstance(value, torch.Tensor):
                        given[start + leaf] = value
        answer.attributes = [it for it in twins.assignments() if not _is_meta(it[2])]
        return given


def _parent(name: str) -> str:
    return schema.joined(name.rpartition(".")[0], "")


class _Sources:
    """Knows tensors by their storages, which their views share."""

    def __init__(self, offered: dict[str, Any]) -> None:
        tensors = {key: it for key, it in offered.items() if isinstance(it, torch.Tensor)}
        self._keys = {_storage(it): key for key, it in tensors.items()}
        self._forms = {key: _form(it) for key, it in tensors.items()}
        self.used: set[str] = set()

    def note_use(self, tensor: torch.Tensor) -> None:
        if (key := self._keys.get(_storage(tensor))) is not None:
            self.used.add(key)

    def key_if_unchanged(self, tensor: torch.Tensor) -> str | None:
        key = self._keys.get(_storage(tensor))
        return key if key is not None and _form(tensor) == self._forms[key] else None


def _storage(tensor: torch.Tensor) -> int:
    has_one = type(tensor) in kinds.PLAIN_TYPES and tensor.layout is torch.strided
    return id(tensor.untyped_storage() if has_one else tensor)


def _form(tensor: torch.Tensor) -> object:
    return (tensor.shape, tensor.stride()) if tensor.is_meta else digest_of(tensor.detach())


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _twin(value: Any) -> Any:
    return _on_meta(value) if _is_meta(value) else value


def _is_meta(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_meta
