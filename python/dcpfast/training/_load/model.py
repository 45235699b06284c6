"""Matches a model with the saved one, and loads it."""

import collections
from typing import Any

import torch

from dcpfast import _names
from dcpfast._compat import training as compat
from dcpfast.errors import CheckpointError
from dcpfast.training._load.context import LoadContext
from dcpfast.training._state import schema, trees
from dcpfast.training._state.digests import digest_of
from dcpfast.training._state.model import EXTRA_STATE, Model


class ModelLoad:
    """Attributes:

    keys: The key that each of the model's names is loaded from.
    spare: The saved keys that this rank has no use for.
    """

    def __init__(self, context: LoadContext, model: Model, prefix: str, others: list[str]) -> None:
        self._context, self._model = context, model
        self._tensors = model.tensors()
        self._extras: dict[str, Any] = {}
        self._twins: list[tuple[str, str]] = []
        self.keys: dict[str, str] = {}
        self.prefix = self._find_prefix(prefix)
        saved = self._saved_names(others)
        wanted = dict.fromkeys([*self._tensors, *model.extras])
        context.report.renamed = _names.renames(wanted, saved)
        spelled = {name: context.report.renamed.get(name, name) for name in wanted}
        self._plan_tensors(spelled)
        self._plan_extras(spelled)
        self.spare = [self._key(name) for name in saved.keys() - spelled.values()]
        context.report.weights = len(self.keys)
        saved_apart = context.saved.under(schema.of_rank(0, schema.MODEL))
        if saved_apart and not context.is_same_world:
            context.report.notes.append("buffers were saved by rank; each rank took one rank's")

    def _key(self, name: str) -> str:
        return schema.joined(self.prefix, name)

    def _find_prefix(self, given: str) -> str:
        """A checkpoint of a model's state dict alone has none."""
        entries = self._context.saved.entries
        if given != schema.MODEL or any(f"{given}.{name}" in entries for name in self._tensors):
            return given
        bare = {_names.bare(key) for key in entries}
        names = [_names.bare(name) for name in self._tensors]
        is_top_level = any(name in bare for name in names)
        return "" if is_top_level and not any(f"{given}.{n}" in bare for n in names) else given

    def _saved_names(self, others: list[str]) -> dict[str, None]:
        """Extra state is one name, however many keys it has."""
        saved, start = self._context.saved, len(self._key(""))
        outside = {key for other in others if not self.prefix for key in saved.leaves(other)}
        inside_extras = {
            key: name for name in self._model.extras for key in saved.under(self._key(name))
        }
        names = []
        for key in saved.under(self.prefix):
            if key not in outside:
                head, extra, _ = key[start:].partition(f"{EXTRA_STATE}.")
                names.append(inside_extras.get(key) or head + extra[:-1])
        return dict.fromkeys(names)

    def _plan_tensors(self, spelled: dict[str, str]) -> None:
        context, report = self._context, self._context.report
        ties = collections.defaultdict(list)
        for name, tensor in self._tensors.items():
            ties[id(tensor)].append(name)
        for names in ties.values():
            tensor, first = self._tensors[names[0]], None
            present = [name for name in names if context.saved.has(self._key(spelled[name]))]
            if not present:
                report.missing += map(self._key, names)
            for name in present:
                key = self._key(spelled[name])
                source = context.own_key(key) if name in self._model.buffers else key
                entry = context.saved.tensor_entry(source)
                if entry is None or entry.shape != tensor.shape:
                    found = "no tensor" if entry is None else list(entry.shape)
                    report.mismatched[key] = f"saved as {found}, but {list(tensor.shape)} here"
                    continue
                self.keys[name] = source
                if first is None:
                    first, context.targets[source] = source, tensor
                else:
                    context.targets[source] = compat.empty_like(tensor, tensor.dtype)
                    self._twins.append((first, source))

    def _plan_extras(self, spelled: dict[str, str]) -> None:
        context = self._context
        keys = {name: context.own_key(self._key(spelled[name])) for name in self._model.extras}
        context.saved.prefetch(keys.values())
        for name, live in self._model.extras.items():
            if context.saved.has(keys[name]):
                self.keys[name], self._extras[name] = keys[name], context.tree(keys[name], live)
            elif trees.split(live).leaves:
                context.report.missing.append(keys[name])

    def check_ties(self, strict: bool) -> None:
        """After the reads. A tensor that has two names cannot take two values."""
        for first, second in self._twins:
            both = (compat.local_tensors(self._context.targets[key]) for key in (first, second))
            if all(map(_are_equal, *both)):
                continue
            problem = f"{first!r} and {second!r} are tied in the model, but were saved unequal"
            if strict:
                raise CheckpointError(
                    f"{self._context.saved.path}: {problem}. Untie them, or pass strict=False to "
                    "take the first",
                    str(self._context.saved.path),
                    second,
                )
            self._context.warn(f"{problem}; the first was taken")

    def finish(self) -> None:
        self._model.finish_load(self._extras)


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    # NaN is not equal to itself.
    return torch.equal(first, second) or digest_of(first) == digest_of(second)
