"""The rules for the program's own named tuples and enums.

A class is looked for only in modules that are already imported, and only in their dicts, since a
lazy module imports on `getattr`. An instance is made without the class's own constructor.
"""

import enum
import sys
import types
from collections.abc import Callable
from typing import Any

from dcpfast._pickles.calls import Call, Make

_TUPLE_HOOKS = ("__reduce__", "__reduce_ex__", "__getnewargs_ex__", "__getstate__", "__setstate__")


def is_class(thing: object) -> bool:
    # `isinstance` would ask a lazy proxy for its `__class__`.
    return issubclass(type(thing), type)


def imported(module: str, name: str) -> Any:
    """Returns what an imported module has under a name, which may be dotted, or None."""
    found: Any = sys.modules.get(module)
    if not issubclass(type(found), types.ModuleType):
        return None
    first, *rest = name.split(".")
    found = object.__getattribute__(found, "__dict__").get(first)
    for part in rest:
        found = vars(found).get(part) if is_class(found) else None
    return found


def leads_to(thing: Any, is_wanted: Callable[[Any], bool]) -> bool:
    """Whether it is a wanted class, or has one defined inside it."""
    return is_class(thing) and (
        is_wanted(thing)
        or any(
            is_class(inner)
            and inner.__qualname__ == f"{thing.__qualname__}.{name}"
            and leads_to(inner, is_wanted)
            for name, inner in vars(thing).items()
        )
    )


def _inherited(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__[:-1] if name in vars(base)), None)


def is_enum(kind: Any) -> bool:
    # A member that can be called could be passed where torch expects a function.
    return is_class(kind) and issubclass(kind, enum.Enum) and not _inherited(kind, "__call__")


def is_named_tuple(kind: Any) -> bool:
    """Whether it is a named tuple whose pickle holds its fields, as they are."""
    return (
        type(kind) is type
        and issubclass(kind, tuple)
        and type(_inherited(kind, "_fields")) is tuple
        and getattr(_inherited(kind, "__getnewargs__"), "__module__", None) == "collections"
        and not any(_inherited(kind, name) for name in (*_TUPLE_HOOKS, "__call__", "__del__"))
    )


def named_tuple(call: Call) -> Make | None:
    fits = call.is_new and len(call.args) == len(call.callee._fields)
    return (lambda: tuple.__new__(call.callee, call.args)) if fits else None


def member(call: Call) -> Make | None:
    kind, (value,) = call.callee, call.args
    for known in kind._member_map_.values():
        if known._value_ is value or known._value_ == value:
            return lambda: known
    is_plain_flag = (
        issubclass(kind, enum.Flag)
        and kind._member_type_ in (int, object)
        and kind._missing_.__module__ == "enum"
    )
    # A combination of flags is made on demand, by the standard library's code alone.
    return (
        (lambda: enum.Enum.__new__(kind, value)) if is_plain_flag and type(value) is int else None
    )
