"""What a pickle may name, call and fill: torch's list, the user's, and our rules."""

import collections
import functools
import types
import zoneinfo
from collections.abc import Iterable
from typing import Any, NamedTuple

from dcpfast._compat import serialization
from dcpfast._pickles import classes, ndarrays, stdlib, tensors
from dcpfast._pickles.calls import (
    Call,
    Make,
    Refused,
    Rule,
    are_attributes,
    as_asked,
    name_of,
)

_CONTAINERS = (
    *(list, dict, set, collections.OrderedDict, collections.Counter),
    *(collections.deque, collections.defaultdict),
)
_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class _Tables(NamedTuple):
    """Objects are known by `id`, so that looking one up runs no `__hash__` or `__eq__`."""

    globals: dict[str, Any]
    of_torch: set[int]
    rules: dict[int, Rule]
    values: set[int]
    need_state: set[int]
    take_a_global: set[int]


def _ids(things: Iterable[object]) -> set[int]:
    return set(map(id, things))


@functools.cache
def _tables() -> _Tables:
    of_torch = serialization.torch_globals()
    numpy = ndarrays.tables()
    rules = stdlib.RULES | numpy.rules
    rules[serialization.rebuild_sparse] = tensors.sparse
    rules[serialization.rebuild_parameter_with_state] = tensors.parameter_with_state
    constants = (one for one in of_torch.values() if classes.is_class(one) or not callable(one))
    return _Tables(
        stdlib.GLOBALS | numpy.globals | of_torch | {name_of(getattr): getattr},
        _ids(of_torch.values()),
        {id(callee): rule for callee, rule in rules.items()},
        _ids([*constants, *stdlib.FACTORIES, *numpy.scalar_types]),
        _ids([*stdlib.NEED_STATE, *numpy.need_state]),
        _ids(
            [*stdlib.TAKE_A_GLOBAL, *numpy.take_a_global, serialization.rebuild_subclass, getattr]
        ),
    )


class Policy:
    """As of one moment, since the user's list can change. Each check raises `Refused`."""

    def __init__(self) -> None:
        self._tables = _tables()
        self._user_globals = serialization.user_globals()
        self._of_user = _ids(self._user_globals.values())

    def find(self, module: str, name: str) -> Any:
        dotted = f"{module}.{name}"
        for table in (self._tables.globals, self._user_globals):
            if dotted in table:
                return table[dotted]
        found = classes.imported(module, name)
        if not self._is_reachable(found):
            raise Refused(dotted)
        return found

    def _is_reachable(self, thing: object) -> bool:
        return classes.is_enum(type(thing)) or classes.leads_to(thing, self._has_instances)

    def _has_instances(self, kind: type) -> bool:
        return id(kind) in self._of_user or classes.is_enum(kind) or classes.is_named_tuple(kind)

    def is_value(self, found: object) -> bool:
        """Whether a global may be held or passed on, which lets torch's functions call it."""
        if id(found) in self._of_user or id(found) in self._tables.values:
            return True
        is_ruled = id(found) in self._tables.rules or id(found) in self._tables.of_torch
        return not (is_ruled or self.takes_a_global(found) or classes.is_class(found))

    def takes_a_global(self, callee: object) -> bool:
        """Whether its first argument is a class or a function, which its rule checks."""
        return id(callee) in self._tables.take_a_global

    def needs_state(self, call: Call) -> bool:
        """Whether the object may not be seen before it has its state."""
        if id(call.callee) in self._tables.need_state:
            return True
        # Until then, an object of a C++ class is uninitialized memory.
        return call.is_new and any(
            base.__name__ == "pybind11_type" for base in type(call.callee).__mro__
        )

    def maker(self, call: Call) -> Make:
        """Checks a call, and returns what makes its result."""
        # The user's trust comes first, but does not extend to a global that the callee is given.
        if id(call.callee) in self._of_user and not self.takes_a_global(call.callee):
            return self.trusted_maker(call)
        return self.ruled_maker(call) or self.trusted_maker(call)

    def trusted_maker(self, call: Call) -> Make:
        """For a callee on the user's list."""
        return as_asked(call)

    def ruled_maker(self, call: Call) -> Make | None:
        """Returns None for a call that only the user allows. Its state is then still to be set."""
        try:
            if (make := self._by_rule(call)) is not None:
                return make
            name = name_of(call.callee)
        except _MALFORMED:
            name = name_of(call.callee)
        except Refused as refused:
            name = refused.name
        if id(call.callee) not in self._of_user:
            raise Refused(name)
        return None

    def _by_rule(self, call: Call) -> Make | None:
        callee = call.callee
        if rule := self._tables.rules.get(id(callee)):
            return rule(call)
        if self.takes_a_global(callee):
            return (
                self._attribute(call) if callee is getattr else tensors.subclass(call, self.maker)
            )
        if id(callee) in self._tables.of_torch:
            return tensors.any_other(call)
        if classes.is_named_tuple(callee):
            return classes.named_tuple(call)
        return classes.member(call) if classes.is_enum(callee) else None

    def _attribute(self, call: Call) -> Make | None:
        """Protocol 2 spells a nested class or a class's method as a call of `getattr`."""
        owner, name = call.args
        if type(name) is not str or not classes.is_class(owner):
            return None
        if owner is zoneinfo.ZoneInfo and name == "_unpickle":
            return lambda: stdlib.zone
        members = owner._member_map_ if classes.is_enum(owner) else {}
        found = members.get(name, vars(owner).get(name))
        if not self._is_reachable(found):
            raise Refused(f"{name_of(owner)}.{name}")
        return lambda: found

    def check_state(self, kind: type, state: object) -> None:
        if issubclass(kind, type | types.FunctionType | types.ModuleType):
            is_allowed = False
        elif id(kind) in self._of_user:
            is_allowed = True
        elif kind in stdlib.WITH_ATTRIBUTES or classes.is_named_tuple(kind):
            is_allowed = are_attributes(state)
        else:
            is_allowed = id(kind) in self._tables.of_torch
        if not is_allowed:
            raise Refused(name_of(kind))

    def check_items(self, kind: type) -> None:
        if kind not in _CONTAINERS and id(kind) not in self._of_user:
            raise Refused(name_of(kind))
