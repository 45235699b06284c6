"""The rules for the standard library's values. Each allows the calls that `pickle` writes."""

import argparse
import array
import codecs
import collections
import datetime
import decimal
import pathlib
import re
import types
import uuid
import zoneinfo
from typing import Any

from torch.torch_version import TorchVersion

from dcpfast._pickles.calls import Call, Make, Rule, as_asked, name_of, taking

FACTORIES: tuple[type, ...] = (
    *(bool, int, float, complex, str, bytes, bytearray, tuple, list, dict, set, frozenset),
    *(collections.Counter, collections.OrderedDict, collections.deque, decimal.Decimal),
)
"""The classes that may be values themselves, as a defaultdict's factory is."""
WITH_ATTRIBUTES = (
    argparse.Namespace,
    collections.Counter,
    collections.OrderedDict,
    types.SimpleNamespace,
)
_PATHS = (pathlib.PurePosixPath, pathlib.PureWindowsPath, pathlib.PosixPath)
_ZONE_KEY = re.compile(r"[\w+-]+(/[\w+-]+)*", re.ASCII)
_array_from_bytes = array.array("b").__reduce_ex__(3)[0]


def zone(key: str, is_cached: bool) -> zoneinfo.ZoneInfo:
    """Stands for `ZoneInfo._unpickle`, which as a bound method has no identity to go by."""
    return zoneinfo.ZoneInfo(key) if is_cached else zoneinfo.ZoneInfo.no_cache(key)


def _zone(call: Call) -> Make | None:
    return as_asked(call) if _ZONE_KEY.fullmatch(call.args[0]) else None


def _latin1(call: Call) -> Make | None:
    # Looking up any other codec imports a module.
    text, codec = call.args
    return as_asked(call) if type(text) is str and codec in ("latin1", "latin-1") else None


def _bytearray(call: Call) -> Make | None:
    return _latin1(call) if len(call.args) == 2 else taking((), (bytes,))(call)


def _path(call: Call) -> Make | None:
    return as_asked(call) if all(type(part) is str for part in call.args) else None


def _moment(call: Call) -> Make | None:
    packed, *zones = call.args
    is_plain = type(packed) is bytes and all(isinstance(info, datetime.tzinfo) for info in zones)
    return as_asked(call) if is_plain else None


def _defaultdict(call: Call) -> Make | None:
    # Whatever reached the arguments as a value has been allowed as one.
    return as_asked(call) if len(call.args) <= 1 else None


def _uuid(call: Call) -> Make | None:
    number, safety = call.state["int"], uuid.SafeUUID(call.state.get("is_safe"))
    return (lambda: uuid.UUID(int=number, is_safe=safety)) if type(number) is int else None


def _array(call: Call) -> Make | None:
    is_plain = call.args[0] is array.array and [*map(type, call.args[1:])] == [str, int, bytes]
    return as_asked(call) if is_plain else None


RULES: dict[Any, Rule] = {
    bytes: taking(()),
    bytearray: _bytearray,
    codecs.encode: _latin1,
    complex: taking((float, float)),
    set: taking((list,)),
    frozenset: taking((list,)),
    range: taking((int, int, int)),
    slice: as_asked,
    argparse.Namespace: taking(()),
    array.array: taking((str,), (str, list)),
    _array_from_bytes: _array,
    collections.Counter: taking((dict,)),
    collections.OrderedDict: taking((), (list,)),
    collections.defaultdict: _defaultdict,
    collections.deque: taking((), (tuple, int)),
    datetime.date: _moment,
    datetime.time: _moment,
    datetime.datetime: _moment,
    datetime.timedelta: taking((int, int, int)),
    datetime.timezone: taking((datetime.timedelta,), (datetime.timedelta, str)),
    decimal.Decimal: taking((str,)),
    TorchVersion: taking((str,)),
    types.SimpleNamespace: taking(()),
    uuid.UUID: _uuid,
    zone: _zone,
    **dict.fromkeys(_PATHS, _path),
}
NEED_STATE = (uuid.UUID,)
TAKE_A_GLOBAL = (_array_from_bytes,)
GLOBALS: dict[str, Any] = {
    **{name_of(one): one for one in (*FACTORIES, *RULES, zoneinfo.ZoneInfo) if one is not zone},
    # Python 3.13 has the paths in a module of their own.
    **{f"{at}.{kind.__name__}": kind for at in ("pathlib", "pathlib._local") for kind in _PATHS},
    "builtins.Ellipsis": ...,
}
