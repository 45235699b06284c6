"""Matches an optimizer's parameter groups with the saved ones, by the names of their members."""

import itertools
from typing import Any

from dcpfast import _names
from dcpfast._tensors.digest import digest_of
from dcpfast.errors import CheckpointError
from dcpfast.training.load.context import LoadContext
from dcpfast.training.load.model import ModelLoad
from dcpfast.training.state import schema
from dcpfast.training.state.model.parameters import Parameter
from dcpfast.training.state.optimizers import NamedOptimizer, Settings, as_float, settings_in

# What torch's schedulers keep for each group.
_SCHEDULER_LISTS = (
    "base_lrs",
    "_last_lr",
    "lr_lambdas",
    "min_lrs",
    "max_lrs",
    "base_momentums",
    "max_momentums",
)


class SavedGroups:
    """Attributes:

    members: What each of the model's parameters is called in the saved optimizer, if it is there.
    is_by_index: Whether that is a number, which only its position ties to a parameter.
    """

    def __init__(
        self,
        context: LoadContext,
        prefix: str,
        weights: ModelLoad,
        optimizers: list[NamedOptimizer],
    ) -> None:
        self._context, self._key = context, f"{prefix}.param_groups"
        self.groups = self._read_nested()
        self._numbers = {str(m): n for n, g in enumerate(self.groups) for m in g["params"]}
        self.is_by_index = False
        if not self.groups:
            start = len(self._key) + 1
            saved = (key[start:].rpartition(".")[0] for key in context.saved.under(self._key))
            self.names = {name: name for name in saved}
        elif all(isinstance(m, str) for group in self.groups for m in group["params"]):
            self.names = {name: name for name in self._numbers}
        elif all("param_names" in group for group in self.groups):
            pairs = (zip(g["param_names"], g["params"], strict=True) for g in self.groups)
            self.names = {name: str(m) for name, m in itertools.chain.from_iterable(pairs)}
        else:
            self.names, self.is_by_index = self._name_by_position(optimizers, weights.prefix), True
        aliases = {
            name: parameter for parameter in weights.model.parameters for name in parameter.names
        }
        spelled = {name: key for name, key in weights.spelled.items() if key in self.names}
        renames = spelled | _names.renames(aliases, self.names)
        self.members: dict[Parameter, str] = {}
        for name, parameter in aliases.items():
            if (member := self.names.get(renames.get(name, name))) is not None:
                self.members.setdefault(parameter, member)
        if not self.groups:
            context.saved.prefetch(f"{self._key}.{member}" for member in self.members.values())
        elif not self.is_by_index:
            self._add_ungrouped(prefix, aliases)

    def _add_ungrouped(self, prefix: str, aliases: dict[str, Parameter]) -> None:
        """Of the groups of pipeline stages, torch's nested form keeps only one rank's."""
        others = (name for name, parameter in aliases.items() if parameter not in self.members)
        names = [name for name in others if self._context.saved.under(f"{prefix}.state.{name}")]
        self.members |= {aliases[name]: name for name in names}
        if names:
            self._context.warn(
                f"{_names.listed(names, 3)} has optimizer state but is in no saved group, so its "
                "settings, such as the learning rate, were not restored"
            )

    def _read_nested(self) -> list[dict[str, Any]]:
        saved = self._context.saved
        if self._key in saved.entries:
            return list(saved.value(self._key))
        keys = (f"{self._key}.{n}" for n in itertools.count())
        present = list(itertools.takewhile(lambda key: f"{key}.params" in saved.entries, keys))
        saved.prefetch(present)
        return [self._context.tree_now(key) for key in present]

    def _name_by_position(
        self, optimizers: list[NamedOptimizer], model_prefix: str
    ) -> dict[str, str]:
        groups = [group for optimizer in optimizers for group in optimizer.groups]
        here, saved = [len(group) for group in groups], [len(g["params"]) for g in self.groups]
        if here != saved:
            raise CheckpointError(
                f"{self._context.saved.path}: its optimizer has no parameter names, and its groups "
                f"have {saved} parameters where these have {here}. Build the optimizer as the "
                "saved one was built"
            )
        # Flattening regroups the parameters by unit. The saved model has their first order.
        order = {_names.bare(key): n for n, key in enumerate(self._context.saved.entries)}

        def key_of(parameter: Parameter) -> str:
            return schema.joined(model_prefix, parameter.names[0])

        if self._context.saved.is_renamed:
            keys = (
                [_names.bare(key_of(p)) for p in members if not p.is_flat] for members in groups
            )
            if any(names != sorted(names, key=lambda key: order.get(key, -1)) for names in keys):
                self._context.warn(
                    "the optimizer has no parameter names, so its state was matched by position. "
                    "After the renaming the weights are not in their saved order, so some may have "
                    "another's state"
                )
        names = {}
        for group, saved_group in zip(groups, self.groups, strict=True):
            if any(parameter.is_flat for parameter in group):
                group = sorted(group, key=lambda p: order.get(_names.bare(key_of(p)), 0))
            for parameter, member in zip(group, saved_group["params"], strict=True):
                names[parameter.names[0]] = str(member)
        return names

    def number_of(self, group: list[Parameter]) -> int | None:
        """The first saved group that has one of these, if the saved groups have an order."""
        members = (self.members[parameter] for parameter in group if parameter in self.members)
        return next((self._numbers.get(member) for member in members), None)

    def settings_of(self, optimizer: NamedOptimizer) -> list[Settings | None]:
        """For each of its groups, the saved settings; None if it has no saved member."""
        empty = (settings_in(group) for group in self.groups if not group["params"])
        return [
            self._agreed(n, group) if group else next(empty, None)
            for n, group in enumerate(optimizer.groups)
        ]

    def _agreed(self, position: int, group: list[Parameter]) -> Settings | None:
        sources: dict[object, tuple[str, Settings]] = {}
        for parameter in group:
            if (member := self.members.get(parameter)) is None:
                continue
            if not self.groups:
                settings = self._context.tree_now(f"{self._key}.{member}")
                sources[member] = parameter.names[0], settings
            elif (number := self._numbers.get(member)) is not None and number not in sources:
                sources[number] = parameter.names[0], settings_in(self.groups[number])
        conflicts = []
        for setting in dict.fromkeys(key for _, settings in sources.values() for key in settings):
            values = [(name, saved.get(setting)) for name, saved in reversed(sources.values())]
            versions = {
                digest_of(as_float(value)): f"{value!r} for {name!r}" for name, value in values
            }
            if len(versions) > 1:
                conflicts.append(f"\n  {setting}: {', '.join(reversed(versions.values()))}")
        if conflicts:
            raise CheckpointError(
                f"{self._context.saved.path}: parameter group {position} has parameters that were "
                f"saved with different settings. Keep them in separate groups.{''.join(conflicts)}"
            )
        return next((settings for _, settings in sources.values()), None)


def regroup_scheduler(saved: Any, live: Any, numbers: list[int | None], saved_groups: int) -> None:
    """Order a scheduler's lists as the present groups, which have these saved numbers."""
    known = [number for number in numbers if number is not None]
    if not known or not isinstance(saved, dict) or not isinstance(live, dict):
        return
    for name in _SCHEDULER_LISTS:
        values, own = saved.get(name), live.get(name)
        if isinstance(values, list) and isinstance(own, list) and len(own) == len(numbers):
            # The groups of several optimizers are saved one after the other.
            first = 0 if len(values) == saved_groups else min(known)
            if max(known) - first < len(values):
                saved[name] = [
                    own[n] if m is None else values[m - first] for n, m in enumerate(numbers)
                ]
    for pair in zip(saved.get("_schedulers", ()), live.get("_schedulers", ()), strict=False):
        regroup_scheduler(*pair, numbers, saved_groups)
