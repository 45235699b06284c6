"""What a pickle asks to have called, and the form of a rule about it."""

import functools
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple


class Refused(pickle.UnpicklingError):
    """The pickle needs the class or the function of this dotted name."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.name = name


class Invalid(Exception):
    """A value is of an allowed type, but is not safe to use."""


class Call(NamedTuple):
    callee: Any
    args: tuple[Any, ...]
    is_new: bool = False
    """Whether the pickle asks for `callee.__new__`."""
    state: Any = None
    """Only for an object that cannot be made without its state."""


Make = Callable[[], Any]
Rule = Callable[[Call], Make | None]
"""Returns what makes the object, or None to refuse. A rule itself changes nothing."""


def name_of(thing: Any) -> str:
    named = thing if hasattr(thing, "__qualname__") else type(thing)
    return f"{named.__module__}.{named.__qualname__}"


def as_asked(call: Call) -> Make:
    if call.is_new:
        return functools.partial(call.callee.__new__, call.callee, *call.args)
    return functools.partial(call.callee, *call.args)


def taking(*signatures: tuple[type, ...]) -> Rule:
    """The rule that allows a call whose arguments have exactly the types of one signature."""
    return lambda call: as_asked(call) if tuple(map(type, call.args)) in signatures else None


def are_attributes(state: object) -> bool:
    """Whether it is a dict of attributes that no library takes for a protocol.

    `copy` would call an object's `__deepcopy__`, and NumPy follow the address in its
    `__array_interface__`.
    """
    return isinstance(state, dict) and all(
        type(name) is str and not (name.startswith("__") and name.endswith("__")) for name in state
    )
