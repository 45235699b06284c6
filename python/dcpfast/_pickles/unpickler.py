"""Python's unpickler, held to the policy.

Checking each call is not enough, because torch's functions call what they find on their arguments.
So a global that is not safe with any arguments never reaches the stack. A `_Handle` stands for it,
which only the opcodes here can open.
"""

import _compat_pickle
import collections
import pickle
from collections.abc import Callable
from typing import IO, Any, ClassVar

from dcpfast._pickles.calls import Call, Refused, name_of
from dcpfast._pickles.policy import Policy

_Step = Callable[[Any], None]
_STOCK: dict[int, _Step] = pickle._Unpickler.dispatch
_DATA = (
    "PROTO FRAME STOP MARK POP POP_MARK MEMOIZE BINPUT LONG_BINPUT BINPERSID GLOBAL STACK_GLOBAL "
    "NONE NEWTRUE NEWFALSE BININT BININT1 BININT2 LONG1 LONG4 BINFLOAT SHORT_BINSTRING BINSTRING "
    "SHORT_BINUNICODE BINUNICODE BINUNICODE8 SHORT_BINBYTES BINBYTES BINBYTES8 BYTEARRAY8 "
    "EMPTY_TUPLE TUPLE TUPLE1 TUPLE2 TUPLE3 EMPTY_LIST EMPTY_DICT EMPTY_SET FROZENSET"
)


class _Handle:
    """Stands for a global, or for an object that waits for its state."""

    __slots__ = ("call", "name", "target")

    def __init__(self, name: str, target: Any = None, call: Call | None = None) -> None:
        self.name, self.target, self.call = name, target, call


class _Steps(dict[int, _Step]):
    def __missing__(self, opcode: int) -> _Step:
        raise pickle.UnpicklingError(f"opcode {opcode} is not allowed")


class Unpickler(pickle._Unpickler):
    dispatch: ClassVar[Any] = _Steps()
    stack: list[Any]
    metastack: list[list[Any]]
    proto: int

    def __init__(self, file: IO[bytes], policy: Policy | None = None, **options: Any) -> None:
        super().__init__(file, **options)
        self._policy = policy or Policy()
        self._unopened = collections.Counter[_Handle]()
        self._finished: dict[_Handle, Any] = {}

    def load(self) -> Any:
        value = super().load()
        # One that was never opened is somewhere in the value.
        for handle in +self._unopened:
            raise Refused(handle.name)
        return value

    def find_class(self, module: str, name: str) -> Any:
        if self.proto < 3:
            renamed = _compat_pickle.IMPORT_MAPPING.get(module, module), name
            module, name = _compat_pickle.NAME_MAPPING.get((module, name), renamed)
        return self._guarded(self._policy.find(module, name))

    def _guarded(self, found: Any) -> Any:
        return found if self._policy.is_value(found) else self._new(_Handle(name_of(found), found))

    def _new(self, handle: _Handle) -> _Handle:
        self._unopened[handle] += 1
        return handle

    def _opened(self, thing: Any) -> Any:
        if type(thing) is not _Handle:
            return thing
        if thing.call is not None:
            raise Refused(thing.name)
        self._unopened[thing] -= 1
        return thing.target

    def _recalled(self) -> None:
        if type(handle := self.stack[-1]) is _Handle:
            is_finished = handle in self._finished
            self.stack[-1] = self._finished[handle] if is_finished else self._new(handle)

    def _call(self, is_new: bool) -> None:
        args, policy = self.stack.pop(), self._policy
        callee = self._opened(self.stack[-1])
        if type(args) is not tuple:
            raise Refused(name_of(callee))
        if args and policy.takes_a_global(callee):
            args = self._opened(args[0]), *args[1:]
        for arg in args:
            if type(arg) is _Handle:
                raise Refused(arg.name)
        call = Call(callee, args, is_new)
        if policy.needs_state(call):
            self.stack[-1] = self._new(_Handle(name_of(callee), call=call))
        else:
            made = policy.maker(call)()
            self.stack[-1] = self._guarded(made) if callee is getattr else made

    def _build(self) -> None:
        target, state = self.stack[-2:]
        if type(target) is not _Handle:
            self._set_state()
        elif target.call is None:
            raise Refused(target.name)
        else:
            if make := self._policy.ruled_maker(target.call._replace(state=state)):
                self.stack[-2:] = [make()]
            else:
                self.stack[-2] = self._policy.trusted_maker(target.call)()
                self._set_state()
            self._unopened[target] -= 1
            self._finished[target] = self.stack[-1]

    def _set_state(self) -> None:
        self._policy.check_state(type(self.stack[-2]), self.stack[-1])
        _STOCK[pickle.BUILD[0]](self)

    def _check_items(self, count: int | None) -> None:
        """The container is under `count` items, or else under the last mark."""
        target = self.metastack[-1][-1] if count is None else self.stack[-1 - count]
        self._policy.check_items(type(target))


def _recalling(stock: _Step) -> _Step:
    def step(self: Unpickler) -> None:
        stock(self)
        self._recalled()

    return step


def _filling(stock: _Step, count: int | None) -> _Step:
    def step(self: Unpickler) -> None:
        self._check_items(count)
        stock(self)

    return step


def _steps() -> dict[int, _Step]:
    def stock(name: str) -> _Step:
        return _STOCK[getattr(pickle, name)[0]]

    fillers = {"APPEND": 1, "SETITEM": 2, "APPENDS": None, "SETITEMS": None, "ADDITEMS": None}
    steps: dict[str, _Step] = {
        **{name: stock(name) for name in _DATA.split()},
        **{name: _recalling(stock(name)) for name in ("BINGET", "LONG_BINGET")},
        **{name: _filling(stock(name), count) for name, count in fillers.items()},
        "REDUCE": lambda self: self._call(is_new=False),
        "NEWOBJ": lambda self: self._call(is_new=True),
        "BUILD": Unpickler._build,
    }
    return {getattr(pickle, name)[0]: step for name, step in steps.items()}


Unpickler.dispatch.update(_steps())
