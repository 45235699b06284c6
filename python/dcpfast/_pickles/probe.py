"""Finds what the default load would refuse in a live value, without saving or loading it."""

import copyreg
import functools
import io
import pickle
import types
from collections.abc import Callable
from typing import Any

import torch

from dcpfast._compat import serialization
from dcpfast._pickles import classes, ndarrays
from dcpfast._pickles.calls import Call, Refused, name_of
from dcpfast._pickles.policy import Policy
from dcpfast._pickles.unpickler import Unpickler

_PROTOCOL = torch.serialization.DEFAULT_PROTOCOL
_SCALARS = frozenset({type(None), bool, int, float, str})
_SINK = types.SimpleNamespace(write=len)
_NOTHING = set, ()


def refused_name(value: object) -> str | None:
    """The dotted name of the first thing in `value` that the default load would refuse, if any.

    It is None for a value that cannot be pickled, which the save itself reports.
    """
    if type(value) in _SCALARS:
        return None
    try:
        probe = _Probe(serialization.is_weights_only_forced())
        probe.dump(value)
    except Exception:
        return None
    return probe.refused


class _Check:
    """Is run when the pickler reaches it, which is when a load would make the same check."""

    def __init__(self, run: Callable[..., object], *args: object) -> None:
        self.run = functools.partial(run, *args)


class _Probe(pickle.Pickler):
    """Walks a value as `torch.save` does. What it writes is not a pickle of the value."""

    def __init__(self, torch_only: bool) -> None:
        # Protocol 5 has opcodes for bytes and sets, all of which our rules allow. torch's do not.
        super().__init__(_SINK, _PROTOCOL if torch_only else 5)
        self._torch_only = torch_only
        self._callees: dict[Any, Any] = {}
        self.refused: str | None = None

    @functools.cached_property
    def _policy(self) -> Policy:
        return Policy(self._torch_only)

    def reducer_override(self, obj: Any) -> Any:
        if obj is set:
            return NotImplemented
        if type(obj) is _Check:
            self._noting(obj.run)
            return _NOTHING
        if isinstance(obj, torch.TypedStorage | torch.UntypedStorage):
            return _NOTHING
        if not _is_global(obj):
            reduce = copyreg.dispatch_table.get(type(obj))
            parts = reduce(obj) if reduce else ndarrays.without_data(obj).__reduce_ex__(_PROTOCOL)
            if not isinstance(parts, str):
                return self._checked(type(obj), *parts)
        self._noting(self._unpickler_of(obj).load)
        return _NOTHING

    def _checked(
        self,
        kind: type,
        callee: Any,
        args: tuple[Any, ...],
        state: Any = None,
        items: Any = None,
        pairs: Any = None,
        setter: Any = None,
    ) -> tuple[Any, ...]:
        """Returns a reduction that has the same parts, with checks between them."""
        policy, name = self._policy, getattr(callee, "__name__", "")
        if is_new := name == "__newobj__":
            callee, args = args[0], args[1:]
        elif name == "__newobj_ex__":
            # As protocol 2 spells it.
            callee, args = functools.partial(args[0].__new__, args[0], *args[1], **args[2]), ()
        parts = args
        if _is_global(callee):
            callee = self._found(callee)
        else:
            parts = callee, *args
        if args and policy.takes_a_global(callee) and _is_global(args[0]):
            args, parts = (self._found(args[0]), *args[1:]), args[1:]
        call = Call(callee, args, is_new)
        if policy.needs_state(call):
            last = _Check(self._check_whole, kind, call._replace(state=state))
        else:
            parts = *parts, _Check(policy.maker, call)
            last = _Check(policy.check_state, kind, state)
        items, pairs = list(items or ()), list(pairs or ())
        filled = _Check(policy.check_items, kind) if items or pairs else None
        rest = (setter, state, last) if state is not None or policy.needs_state(call) else None
        return set, parts, (filled, rest), iter(items), iter(pairs)

    def _check_whole(self, kind: type, call: Call) -> None:
        if call.state is None:
            raise Refused(name_of(call.callee))
        if self._policy.ruled_maker(call) is None:
            self._policy.check_state(kind, call.state)

    def _found(self, callee: Any) -> Any:
        """What a load finds under the callee's name. None if it is refused."""
        if callee not in self._callees:
            self._callees[callee] = self._noting(self._unpickler_of(callee).load_global_itself)
        return self._callees[callee]

    def _unpickler_of(self, named: Any) -> Unpickler:
        return Unpickler(io.BytesIO(pickle.dumps(named, _PROTOCOL)), self._policy)

    def _noting(self, check: Callable[[], Any]) -> Any:
        # The walk goes on after a refusal, since a later part may not be picklable at all.
        try:
            return check() if self.refused is None else None
        except Refused as refused:
            self.refused = refused.name
            return None


def _is_global(thing: Any) -> bool:
    """Whether its pickle is only names."""
    if isinstance(thing, types.BuiltinFunctionType | types.MethodType):
        owner = thing.__self__
        return owner is None or isinstance(owner, type | types.ModuleType)
    return classes.is_class(thing) or isinstance(thing, types.FunctionType)
